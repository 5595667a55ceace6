// Finds the control groups whose limits apply to this process, in either version of cgroups.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace pplaunch {

// The folders of this process's group for the controller ("cpu", "memory"), and of its ancestors.
// `root` is where /proc and /sys are found.
std::vector<std::filesystem::path> cgroups(const std::filesystem::path& root,
                                           std::string_view controller);

}  // namespace pplaunch
