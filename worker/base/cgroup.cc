#include "worker/base/cgroup.h"

#include <algorithm>
#include <fstream>

#include "worker/base/text.h"

namespace pplaunch {

std::vector<std::filesystem::path> cgroups(const std::filesystem::path& root,
                                           std::string_view controller) {
  std::vector<std::filesystem::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const auto fields = split(line, ':');
    if (fields.size() != 3) continue;
    if (!fields[1].empty() && std::ranges::count(split(fields[1], ','), controller) == 0) continue;
    std::filesystem::path group = root / "sys/fs/cgroup" / fields[1];
    for (const std::string& part : split(fields[2], '/')) folders.push_back(group /= part);
  }
  return folders;
}

}  // namespace pplaunch
