#include "worker/base/pages.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <fstream>
#include <limits>

#include "worker/base/cgroup.h"

namespace pplaunch {
namespace {

namespace fs = std::filesystem;

constexpr size_t kHugePage = 2 << 20;

// The number on the line that starts with the name, or zero.
double entry(const fs::path& path, std::string_view name) {
  std::ifstream file(path);
  std::string key;
  for (double value = 0; file >> key >> value;) {
    if (key == name) return value;
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return 0;
}

// The two versions of cgroups name their files differently. No limit reads "max", or is huge.
bool group_can_spare(const fs::path& group, double bytes) {
  const auto used = [&](const char* version_2, const char* version_1) {
    const fs::path usage = group / "memory.stat";
    return std::max(entry(usage, version_2), entry(usage, version_1));
  };
  // Files in /dev/shm count, since the kernel cannot drop them.
  bytes += used("anon", "total_rss") + used("shmem", "total_shmem");
  return std::ranges::all_of(std::array{"memory.max", "memory.high", "memory.limit_in_bytes"},
                             [&](const char* name) {
                               double limit = 0;
                               return !(std::ifstream(group / name) >> limit) || bytes <= limit / 2;
                             });
}

// Such a limit counts what is reserved, and the mapped files too.
bool addresses_are_limited(const fs::path& root) {
  const auto is_set = [](auto resource) {
    rlimit limit{};
    return ::getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  };
  int overcommit = 0;
  std::ifstream(root / "proc/sys/vm/overcommit_memory") >> overcommit;
  return is_set(RLIMIT_AS) || is_set(RLIMIT_DATA) || overcommit == 2;
}

}  // namespace

Buffer allocate_pages(size_t size, size_t filled) {
  void* start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  auto* bytes = static_cast<char*>(start);
  // Where the kernel gives huge pages unasked, one touch would make 2 MB resident.
  ::madvise(bytes, size, MADV_NOHUGEPAGE);
  const size_t lead = kHugePage - reinterpret_cast<uintptr_t>(start) % kHugePage;
  if (lead < size) {
    ::madvise(bytes + lead, std::min(filled, size - lead) / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  return {{bytes, [size](char* owned) { ::munmap(owned, size); }}, size};
}

bool can_spare(size_t bytes, const std::string& root) {
  const auto wanted = static_cast<double>(bytes);
  const fs::path node = fs::path(root) / "proc/meminfo";
  return !addresses_are_limited(root) &&
         1024 * (entry(node, "MemAvailable:") - entry(node, "MemTotal:") / 2) >= wanted &&
         std::ranges::all_of(cgroups(root, "memory"),
                             [&](const fs::path& group) { return group_can_spare(group, wanted); });
}

}  // namespace pplaunch
