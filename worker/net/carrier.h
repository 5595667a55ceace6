// How buffers in a GPU's memory cross one connection. The socket still carries each message's frame
// and its host buffers, and shows when the peer has died.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "worker/base/buffer.h"
#include "worker/base/fd.h"

namespace pplaunch {

enum class Transport : uint8_t {
  kNccl,    // from one GPU straight to another
  kPinned,  // from one GPU to another, through pinned host memory and the socket
  kToHost,  // the same way, but it stays in the receiver's host memory
};

// Of a ring: towards later stages, or towards earlier ones.
enum class Direction : uint8_t { kForward, kBackward };

enum class End : uint8_t { kSending, kReceiving };

// One end of a connection. One thread makes, uses and destroys it. A call returns when its transfer
// is complete, and throws PeerError where the connection fails.
class Carrier {
 public:
  virtual ~Carrier() = default;

  virtual void send(const std::vector<Buffer>& buffers) = 0;
  virtual std::vector<Buffer> receive(const std::vector<size_t>& sizes) = 0;
};

// Both ends call this at the same point in the socket's stream, and may talk over it. Null stands
// for a receiver that reads the bytes off the socket into host memory.
using OpenCarrier = std::function<std::unique_ptr<Carrier>(Transport, End, const Fd& socket)>;

}  // namespace pplaunch
