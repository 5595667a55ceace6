// The two ways off a GPU and onto one.
#pragma once

#include <memory>
#include <mutex>

#include "worker/net/carrier.h"

namespace pplaunch {

// Writes the bytes to the socket, or reads them from it, by way of pinned host memory.
std::unique_ptr<Carrier> open_pinned(int device, const Fd& socket);

// Makes a communicator of the two ends alone. `turns` is shared by all those of the device.
std::unique_ptr<Carrier> open_nccl(int device, Direction direction, End end, const Fd& socket,
                                   std::mutex& turns);

}  // namespace pplaunch
