#include "worker/base/pool.h"

#include <algorithm>
#include <bit>

#include "worker/base/pages.h"

namespace pplaunch {
namespace {

// Steps need different sizes at different times, so a micro-batch uses more than its peak.
constexpr size_t kLeastSpare = 32 << 20;

// Sixteen sizes to each doubling, so that a tensor which grows a little keeps its block.
size_t rounded_up(size_t size) {
  const size_t step = std::max<size_t>(std::bit_floor(size) / 16, 1);
  if (size > SIZE_MAX - step) throw std::bad_alloc();
  return (size + step - 1) / step * step;
}

}  // namespace

Pool& Pool::shared() {
  static Pool& pool = *new Pool;
  return pool;
}

void* Pool::take(size_t size) {
  const size_t capacity = rounded_up(size);
  const std::scoped_lock lock(mutex_);
  const size_t most_used = std::max(most_used_, used_ + capacity);
  Buffer block;
  // The one given back last is the likeliest to be in a cache.
  const auto after = idle_.upper_bound({capacity, returns_});
  if (after != idle_.begin() && std::prev(after)->first.first == capacity) {
    block = std::move(idle_.extract(std::prev(after)).mapped());
  } else {
    release_idle(most_used - capacity + std::max(kLeastSpare, most_used / 8));
    try {
      block = allocate_pages(capacity, size);
    } catch (const std::bad_alloc&) {
      release_idle(0);
      block = allocate_pages(capacity, size);
    }
    held_ += capacity;
  }
  used_ += capacity;
  most_used_ = most_used;
  void* start = block.data.get();
  in_use_.emplace(start, std::move(block));
  return start;
}

bool Pool::give_back(void* block) {
  // Nearly all of malloc's blocks are told apart here, without the lock.
  if (reinterpret_cast<uintptr_t>(block) % 4096 != 0) return false;
  const std::scoped_lock lock(mutex_);
  auto entry = in_use_.extract(block);
  if (!entry) return false;
  const size_t capacity = entry.mapped().size;
  used_ -= capacity;
  idle_.emplace(std::pair(capacity, ++returns_), std::move(entry.mapped()));
  return true;
}

Buffer Pool::buffer(size_t size) {
  if (size < kSmallest) return Buffer::allocate(size);
  return {{static_cast<char*>(take(size)), [this](char* block) { give_back(block); }}, size};
}

size_t Pool::held() const {
  const std::scoped_lock lock(mutex_);
  return held_;
}

// Those that have been idle longest go first.
void Pool::release_idle(size_t until_held) {
  while (held_ > until_held && !idle_.empty()) {
    const auto oldest =
        std::ranges::min_element(idle_, {}, [](const auto& idle) { return idle.first.second; });
    held_ -= oldest->second.size;
    idle_.erase(oldest);
  }
}

}  // namespace pplaunch
