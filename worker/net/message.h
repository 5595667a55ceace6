// What one stage sends to the next, and its framing.
//
// On the wire: the kind, the number of parts, each part's size (all 64-bit, little-endian), then
// the parts. The first part is the header, and the others are the buffers. Those on a GPU have the
// top bit of their size set, and come last, by the connection's carrier.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "worker/base/buffer.h"
#include "worker/base/fd.h"
#include "worker/net/carrier.h"

namespace pplaunch {

// Part of the greeting, so that workers of different versions never exchange a message.
inline constexpr int kProtocolVersion = 3;

struct Message {
  enum class Kind : uint8_t { kGpus = 1, kPlan, kTransport, kLoaded, kValues, kControl, kEnd };

  Kind kind = Kind::kValues;
  std::string header;
  std::vector<Buffer> buffers;
  // Whether the GPU has finished writing the buffers. Null if that needs no waiting for.
  std::function<bool()> is_ready;
};

// Both block, and throw PeerError where the connection fails. A reader without a carrier gets every
// buffer in host memory.
void write_message(const Fd& socket, const Message& message, Carrier* carrier = nullptr);
Message read_message(const Fd& socket, Carrier* carrier = nullptr);

}  // namespace pplaunch
