// An NCCL communicator that never blocks for good: every wait watches NCCL's asynchronous errors, a
// socket to the peer, and a deadline. After an exception it can only be destroyed.
//
// NCCL wants the operations of one device's communicators in a single order, and from one thread at
// a time. So they take turns, each from its start until it is complete. A transfer needs the turns
// of two ranks. Whichever way it goes, the earlier rank takes its turn first and then tells the
// later one, so that transfers along a chain of ranks never wait for each other in a circle.
#pragma once

#include <nccl.h>

#include <memory>
#include <mutex>
#include <vector>

#include "worker/base/fd.h"
#include "worker/gpu/cuda/lane.h"

namespace pplaunch {

// In the chain of ranks, as against the peer.
enum class Place { kEarlier, kLater, kAlone };

class Communicator {
 public:
  // A new one for each communicator. The rank that makes it listens for the others.
  static ncclUniqueId make_id();

  Communicator(const Lane& lane, const Fd& socket, std::mutex& turns, Place place)
      : lane_(lane), socket_(socket), place_(place), turn_(turns, std::defer_lock) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  void join(const ncclUniqueId& id, int rank, int ranks);

  // Returns when all is sent and received. The buffers must outlive the communicator if it throws.
  void exchange(int peer, const std::vector<Buffer>& to_send,
                const std::vector<Buffer>& to_receive);

 private:
  void take_turn();
  void check(ncclResult_t result, std::string_view doing) const;
  void wait(std::string_view doing) const;

  const Lane& lane_;
  const Fd& socket_;
  Place place_;
  std::unique_lock<std::mutex> turn_;  // kept after an exception, until the abort
  ncclComm_t handle_ = nullptr;
};

}  // namespace pplaunch
