#include "worker/net/connect.h"

#include <iostream>
#include <random>

#include "worker/base/error.h"
#include "worker/net/socket.h"
#include "worker/net/store.h"

namespace pplaunch {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Ranks connect before they load the model, so this covers only their start: on a cold network
// file system, loading LibTorch can take minutes.
constexpr auto kConnectTimeout = 600s;
constexpr auto kSayWaitingAfter = 20s;

std::string_view suffix(Direction direction) {
  return direction == Direction::kForward ? "" : "-back";
}

std::string unix_name(const Environment& job, int rank, Direction direction) {
  return cat("pplaunch-", ::geteuid(), '-', std::hex, std::hash<std::string>()(job.attempt),
             std::dec, '-', rank, suffix(direction));
}

std::string greeting(std::string_view token) {
  return cat("pplaunch-worker ", kProtocolVersion, ' ', token, '\n');
}

std::string address_key(int rank, Direction direction) {
  return cat("the address of rank ", rank, suffix(direction));
}

std::string node_key(int rank) {
  return cat("the node of rank ", rank);
}

template <typename Attempt>
Fd wait_for(const Environment& job, int peer, std::string_view where, Attempt attempt) {
  const auto start = Clock::now();
  if (Fd socket = attempt(start + kSayWaitingAfter)) return socket;
  std::cerr << cat("pplaunch: rank ", job.rank, " is waiting for rank ", peer, where, '\n');
  if (Fd socket = attempt(start + kConnectTimeout)) return socket;
  throw Error("no connection with rank ", peer, where, " after ", kConnectTimeout.count(),
              " s. Check that it started, and that no firewall lies between the nodes.");
}

Fd connect_next(const Environment& job, Store* store, Direction direction) {
  std::string token = unix_name(job, job.next_rank(), direction);
  Fd socket;
  if (store == nullptr) {
    socket = wait_for(job, job.next_rank(), "",
                      [&](Deadline limit) { return connect_unix(token, limit); });
  } else {
    // "PROTOCOL HOST PORT TOKEN". A listener on the master's machine leaves the host empty.
    const auto fields = split(store->get(address_key(job.next_rank(), direction)), ' ');
    if (fields.size() != 4 || fields[0] != cat(kProtocolVersion)) {
      throw InputError("rank ", job.next_rank(), " speaks protocol ", fields[0], ", and rank ",
                       job.rank, " protocol ", kProtocolVersion,
                       ". Install the same pplaunch on every node.");
    }
    const std::string host = fields[1].empty() ? job.master_addr : fields[1];
    const auto port = static_cast<uint16_t>(parse_integer(fields[2]).value_or(0));
    token = fields[3];
    socket = wait_for(job, job.next_rank(), cat(" at ", host, " port ", port),
                      [&](Deadline limit) { return connect_tcp(host, port, limit); });
  }
  const std::string hello = greeting(token);
  send_all(socket, hello.data(), hello.size());
  return socket;
}

}  // namespace

Connector::Connector(Environment job) : job_(std::move(job)) {
  if (job_.is_single_node()) return;
  store_ = std::make_shared<Store>(job_, kConnectTimeout);
  store_->set(node_key(job_.rank), cat(job_.node));
}

bool Connector::is_remote(int rank) const {
  return store_ && store_->get(node_key(rank)) != cat(job_.node);
}

// In either direction it is the earlier rank that connects, so firewalls see the same.
Neighbours Connector::connect(Direction direction) const {
  const bool remote_previous = is_remote(job_.previous_rank());
  const bool remote_next = is_remote(job_.next_rank());

  std::string token = unix_name(job_, job_.rank, direction);
  const Fd listener = remote_previous ? listen_tcp() : listen_unix(token);
  if (remote_previous) {
    std::random_device random;
    token = cat(std::hex, random(), random(), random(), random());
    const std::string host = job_.rank == 0 ? "" : local_address_towards(job_.master_addr);
    store_->set(address_key(job_.rank, direction),
                cat(kProtocolVersion, ' ', host, ' ', port_of(listener), ' ', token));
  }

  // Connecting needs only the peer's listener, not its accept, so every rank can do it first.
  Fd later = connect_next(job_, remote_next ? store_.get() : nullptr, direction);
  Fd earlier = wait_for(job_, job_.previous_rank(), "", [&](Deadline limit) {
    return accept_greeting(listener, greeting(token), limit);
  });
  if (direction == Direction::kForward) {
    return {std::move(earlier), std::move(later), job_.previous_rank(), job_.next_rank()};
  }
  return {std::move(later), std::move(earlier), job_.next_rank(), job_.previous_rank()};
}

}  // namespace pplaunch
