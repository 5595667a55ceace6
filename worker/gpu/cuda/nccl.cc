#include "worker/base/error.h"
#include "worker/gpu/cuda/carriers.h"
#include "worker/gpu/cuda/communicator.h"
#include "worker/net/socket.h"

namespace pplaunch {
namespace {

// The two ends' ranks in their communicator.
constexpr int kSender = 0;
constexpr int kReceiver = 1;

struct Invitation {
  int version = 0;
  ncclUniqueId id{};
};

int nccl_version() {
  int version = 0;
  ncclGetVersion(&version);
  return version;
}

std::string version_text(int code) {
  return cat(code / 10000, '.', code / 100 % 100, '.', code % 100);
}

class NcclCarrier final : public Carrier {
 public:
  NcclCarrier(int device, const Fd& socket, std::mutex& turns, Place place)
      : lane_(device), socket_(socket), communicator_(lane_, socket, turns, place) {}

  // NCCL connects two ranks at their first transfer, so each of these ends with one.
  void invite() {
    const Invitation invitation{nccl_version(), Communicator::make_id()};
    send_all(socket_, reinterpret_cast<const char*>(&invitation), sizeof invitation);
    communicator_.join(invitation.id, kSender, 2);
    send({lane_.allocate(1)});
  }

  void accept() {
    Invitation invitation;
    receive_all(socket_, reinterpret_cast<char*>(&invitation), sizeof invitation);
    if (invitation.version != nccl_version()) {
      throw InputError("one rank has NCCL ", version_text(invitation.version), " and the next ",
                       version_text(nccl_version()), ". Install the same torch on every node.");
    }
    communicator_.join(invitation.id, kReceiver, 2);
    receive({1});
  }

  void send(const std::vector<Buffer>& buffers) override {
    in_transit_ = buffers;
    communicator_.exchange(kReceiver, in_transit_, {});
    in_transit_.clear();
  }

  std::vector<Buffer> receive(const std::vector<size_t>& sizes) override {
    for (const size_t size : sizes) in_transit_.push_back(lane_.allocate(size));
    communicator_.exchange(kSender, {}, in_transit_);
    return std::exchange(in_transit_, {});
  }

 private:
  Lane lane_;
  const Fd& socket_;
  std::vector<Buffer> in_transit_;  // after a failure, NCCL's kernel may use them until the abort
  Communicator communicator_;
};

}  // namespace

std::unique_ptr<Carrier> open_nccl(int device, Direction direction, End end, const Fd& socket,
                                   std::mutex& turns) {
  const bool is_earlier = (direction == Direction::kForward) == (end == End::kSending);
  auto carrier = std::make_unique<NcclCarrier>(device, socket, turns,
                                               is_earlier ? Place::kEarlier : Place::kLater);
  end == End::kSending ? carrier->invite() : carrier->accept();
  return carrier;
}

}  // namespace pplaunch
