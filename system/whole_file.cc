#include "system/whole_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "system/fd.h"
#include "system/random.h"
#include "system/text.h"

namespace pplaunch {

int write_whole_file(const std::string& path, std::string_view text, WholeFileOptions options) {
  const std::string draft = concat(path, '.', random_number(), ".tmp");
  // Never more open than is wanted, since a descriptor that another has got stays good.
  const Fd file(
      ::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, options.mode.value_or(0666)));
  if (!file) return errno;
  const auto fill_and_name = [&] {
    if (options.mode && ::fchmod(file.get(), *options.mode) != 0) return errno;
    if (const int error = write_all(file.get(), text)) return error;
    const auto name = options.replace ? ::rename : ::link;  // link refuses to replace.
    return ::fsync(file.get()) == 0 && name(draft.c_str(), path.c_str()) == 0 ? 0 : errno;
  };
  const int error = fill_and_name();
  ::unlink(draft.c_str());
  return error;
}

}  // namespace pplaunch
