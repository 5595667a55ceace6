#include "worker/gpu/cuda/communicator.h"

#include "worker/base/error.h"
#include "worker/net/socket.h"

namespace pplaunch {
namespace {

using namespace std::chrono_literals;

// Both ends are ready before either calls NCCL, so this covers only the peer's turn and the work.
constexpr auto kStuckAfter = 300s;
// A peer's death can reach NCCL before it reaches the socket.
constexpr auto kNewsOfDeath = 1s;

constexpr std::string_view kAdvice =
    "NCCL_DEBUG=INFO shows more. NCCL_SOCKET_IFNAME chooses its network interface, and "
    "NCCL_P2P_DISABLE=1 avoids a faulty path between GPUs.";

std::string describe(ncclResult_t result, std::string_view doing) {
  std::string text = cat("NCCL could not ", doing, ": ", ncclGetErrorString(result));
  const std::string_view detail = ncclGetLastError(nullptr);
  return detail.empty() ? text : cat(text, " (", detail, ")");
}

}  // namespace

ncclUniqueId Communicator::make_id() {
  ncclUniqueId id;
  const ncclResult_t result = ncclGetUniqueId(&id);
  if (result != ncclSuccess) throw Error(describe(result, "start"), ". ", kAdvice);
  return id;
}

// Unlike ncclCommDestroy, this waits for no peer. After a clean run there is nothing to cut short.
Communicator::~Communicator() {
  if (handle_ == nullptr) return;
  if (!turn_) turn_.lock();
  ncclCommAbort(handle_);
}

void Communicator::join(const ncclUniqueId& id, int rank, int ranks) {
  take_turn();
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  check(ncclCommInitRankConfig(&handle_, ranks, id, rank, &config), "connect");
  wait("connect");
  turn_.unlock();
}

void Communicator::exchange(int peer, const std::vector<Buffer>& to_send,
                            const std::vector<Buffer>& to_receive) {
  take_turn();
  check(ncclGroupStart(), "transfer");
  // The group has to end even after a failure.
  std::vector<ncclResult_t> results;
  for (const Buffer& buffer : to_send) {
    if (buffer.size == 0) continue;
    results.push_back(
        ncclSend(buffer.data.get(), buffer.size, ncclUint8, peer, handle_, lane_.stream()));
  }
  for (const Buffer& buffer : to_receive) {
    if (buffer.size == 0) continue;
    results.push_back(
        ncclRecv(buffer.data.get(), buffer.size, ncclUint8, peer, handle_, lane_.stream()));
  }
  results.push_back(ncclGroupEnd());
  for (const ncclResult_t result : results) check(result, "transfer");
  wait("transfer");
  turn_.unlock();
}

void Communicator::take_turn() {
  char word = 0;
  if (place_ == Place::kLater) receive_all(socket_, &word, 1);
  turn_.lock();
  if (place_ == Place::kEarlier) send_all(socket_, &word, 1);
}

void Communicator::check(ncclResult_t result, std::string_view doing) const {
  if (result == ncclSuccess || result == ncclInProgress) return;
  const std::string failure = describe(result, doing);
  if (result == ncclRemoteError) throw PeerError(failure);
  poll_while_connected(socket_, [] { return false; }, kNewsOfDeath);
  throw Error(failure, ". ", kAdvice);
}

void Communicator::wait(std::string_view doing) const {
  const auto is_done = [&] {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(handle_, &state), doing);
    check(state, doing);
    // Until the state is success, the kernels may not even be in the stream.
    return state == ncclSuccess && lane_.is_idle();
  };
  if (!poll_while_connected(socket_, is_done, kStuckAfter)) {
    throw Error("NCCL could not ", doing, " in ", kStuckAfter.count(), " s. ", kAdvice);
  }
}

}  // namespace pplaunch
