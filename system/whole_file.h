// Writes a small file so that a reader, or a crash, finds the old one or the new one, whole.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <string_view>

namespace pplaunch {

struct WholeFileOptions {
  std::optional<mode_t> mode;  // Otherwise the umask decides.
  bool replace = true;         // Otherwise a file of that name is the error EEXIST.
};

// Returns 0 or the error number. Leaves no draft behind.
int write_whole_file(const std::string& path, std::string_view text, WholeFileOptions options);

}  // namespace pplaunch
