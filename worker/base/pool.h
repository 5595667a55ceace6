// Recycles large blocks of memory. A stage asks for the same sizes in every micro-batch, and glibc
// either returns each to the kernel, to fault it in again, or strands it in a fragmented heap.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <unordered_map>

#include "worker/base/buffer.h"

namespace pplaunch {

// Safe to use from any thread.
class Pool {
 public:
  // malloc serves smaller sizes well.
  static constexpr size_t kSmallest = 256 << 10;

  // The process's own, which is never destroyed.
  static Pool& shared();

  // Uninitialised and page-aligned. Throws std::bad_alloc.
  void* take(size_t size);
  // False if the block is not one of this pool's.
  bool give_back(void* block);

  // Of any size. The pool must outlive it.
  Buffer buffer(size_t size);

  // In use or idle. Idle blocks add at most 32 MB, or an eighth, to the most that was ever in use.
  size_t held() const;

 private:
  void release_idle(size_t until_held);

  mutable std::mutex mutex_;
  std::unordered_map<void*, Buffer> in_use_;
  // By size, and then by when they were given back.
  std::map<std::pair<size_t, uint64_t>, Buffer> idle_;
  uint64_t returns_ = 0;
  size_t held_ = 0;
  size_t used_ = 0;
  size_t most_used_ = 0;
};

}  // namespace pplaunch
