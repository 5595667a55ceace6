// Large runs of private memory, straight from the kernel, and whether there is room for more.
#pragma once

#include <cstddef>
#include <string>

#include "worker/base/buffer.h"

namespace pplaunch {

// Page-aligned, and resident only where touched. Huge pages are asked for where the caller will
// fill them: `filled` bytes, from the first boundary after the start. Throws std::bad_alloc.
Buffer allocate_pages(size_t size, size_t filled);

// Whether half of the node's memory, and half of every cgroup's limit, would be left after taking
// this much. Cached files count as free. Under a limit on addresses, nothing is spare. `root` is
// where /proc and /sys are found.
bool can_spare(size_t bytes, const std::string& root = "/");

}  // namespace pplaunch
