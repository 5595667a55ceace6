#include "worker/data/atomic_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <random>

#include "worker/base/error.h"

namespace pplaunch {
namespace {

namespace fs = std::filesystem;

constexpr int kMostLinks = 40;

std::atomic<const char*> removed_on_signal = nullptr;

void remove_and_die(int signal) {
  if (const char* path = removed_on_signal.load()) ::unlink(path);
  ::raise(signal);
}

void remove_on_signal(const char* path) {
  removed_on_signal = path;
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM}) {
    struct sigaction action{};
    ::sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_DFL) continue;
    action.sa_handler = remove_and_die;
    action.sa_flags = static_cast<int>(SA_RESETHAND);
    ::sigaction(signal, &action, nullptr);
  }
}

// Unlike fs::canonical, this follows a link to a file that does not exist yet.
fs::path follow_links(fs::path path) {
  std::error_code ignored;
  for (int i = 0; i < kMostLinks && fs::is_symlink(path, ignored); ++i) {
    path = path.parent_path() / fs::read_symlink(path, ignored);
  }
  return path;
}

}  // namespace

AtomicFile::AtomicFile(std::string path, std::string_view role)
    : path_(std::move(path)), role_(role), target_(follow_links(fs::path(".") / path_)) {
  struct stat existing{};
  const bool exists = ::stat(path_.c_str(), &existing) == 0;
  if (exists && !S_ISREG(existing.st_mode)) {
    throw InputError("--", role_, " ", path_, " is ",
                     S_ISDIR(existing.st_mode) ? "a folder" : "not a regular file",
                     ". Name a file, or leave the option out.");
  }
  // Renaming needs no permission on the file, but a read-only one is meant to be kept.
  if (exists ? ::access(path_.c_str(), W_OK) == 0 : errno == ENOENT) {
    fd_ = Fd(::open(target_.parent_path().c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0666));
    if (!fd_ && (errno == EOPNOTSUPP || errno == EISDIR)) {
      temporary_ = hidden_name();
      remove_on_signal(temporary_.c_str());
      fd_ = Fd(::open(temporary_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666));
    }
  }
  if (!fd_) {
    const int code = errno;
    removed_on_signal = nullptr;
    throw InputError("cannot write the ", role_, " file ", path_, ": ", error_text(code), ". ",
                     code == ENOENT ? "Create its folder first." : "Choose another path.");
  }
  if (exists) ::fchmod(fd_.get(), existing.st_mode & 0777);
}

AtomicFile::~AtomicFile() {
  removed_on_signal = nullptr;
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

std::string AtomicFile::hidden_name() const {
  return target_.parent_path() / cat(".pplaunch-", std::hex, std::random_device()(), ".partial");
}

Fd AtomicFile::scratch() const {
  const std::string name = hidden_name();
  Fd fd(::open(name.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0600));
  if (!fd) fail(errno);
  ::unlink(name.c_str());
  return fd;
}

void AtomicFile::write(int fd, uint64_t offset, const char* bytes, uint64_t size) const {
  for (uint64_t done = 0; done < size;) {
    const ssize_t count =
        ::pwrite(fd, bytes + done, size - done, static_cast<off_t>(offset + done));
    if (count < 0 && errno != EINTR) fail(errno);
    if (count > 0) done += static_cast<uint64_t>(count);
  }
}

void AtomicFile::read(int fd, uint64_t offset, char* bytes, uint64_t size) const {
  for (uint64_t done = 0; done < size;) {
    const ssize_t count = ::pread(fd, bytes + done, size - done, static_cast<off_t>(offset + done));
    if (count == 0 || (count < 0 && errno != EINTR)) fail(count == 0 ? EIO : errno);
    if (count > 0) done += static_cast<uint64_t>(count);
  }
}

void AtomicFile::append(std::string_view bytes) {
  write(fd(), appended_, bytes.data(), bytes.size());
  appended_ += bytes.size();
}

void AtomicFile::commit() {
  if (::fsync(fd_.get()) != 0) fail(errno);
  if (temporary_.empty()) {
    // A link cannot replace a file, so it takes a hidden name first.
    temporary_ = hidden_name();
    remove_on_signal(temporary_.c_str());
    const std::string self = cat("/proc/self/fd/", fd_.get());
    if (::linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0)
      fail(errno);
  }
  if (::rename(temporary_.c_str(), target_.c_str()) != 0) fail(errno);
  removed_on_signal = nullptr;
  temporary_.clear();
  sync_folder(target_.parent_path());
}

void AtomicFile::fail(int code) const {
  const bool full = code == ENOSPC || code == EDQUOT || code == EFBIG;
  throw Error("cannot write the ", role_, " file ", path_, ": ", error_text(code),
              ". It is as it was before.", full ? " Free some space, or choose another disk." : "");
}

void sync_folder(const fs::path& folder) {
  const Fd fd(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!fd || ::fsync(fd.get()) == 0 || errno == EINVAL || errno == EOPNOTSUPP) return;
  const int code = errno;
  throw Error("cannot write the folder ", folder.string(), ": ", error_text(code), ".");
}

}  // namespace pplaunch
