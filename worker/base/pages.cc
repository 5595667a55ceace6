#include "worker/base/pages.h"

#include <sys/mman.h>

#include <algorithm>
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
  double limit = 0;
  if (!(std::ifstream(group / "memory.max") >> limit) &&
      !(std::ifstream(group / "memory.limit_in_bytes") >> limit)) {
    return true;
  }
  const fs::path usage = group / "memory.stat";
  return entry(usage, "anon") + entry(usage, "total_rss") + bytes <= limit / 2;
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
  return 1024 * (entry(node, "MemAvailable:") - entry(node, "MemTotal:") / 2) >= wanted &&
         std::ranges::all_of(cgroups(root, "memory"),
                             [&](const fs::path& group) { return group_can_spare(group, wanted); });
}

}  // namespace pplaunch
