// A file that appears whole or not at all.
//
// It has no name until commit(), so nothing is left behind however the process ends. On a file
// system that cannot do that (NFS), it has a hidden one, which only SIGKILL or a crash leaves.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "worker/base/fd.h"

namespace pplaunch {

class AtomicFile {
 public:
  // Throws InputError where the path cannot be written. A symbolic link is followed. `role` words
  // the errors.
  explicit AtomicFile(std::string path, std::string_view role = "output");
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  int fd() const { return fd_.get(); }

  // Nameless space on the same file system.
  Fd scratch() const;

  // These take this file's descriptor, or a scratch file's.
  void write(int fd, uint64_t offset, const char* bytes, uint64_t size) const;
  void read(int fd, uint64_t offset, char* bytes, uint64_t size) const;
  // Writes after what earlier calls of this have written.
  void append(std::string_view bytes);

  // Makes the content durable, and puts it in the path's place.
  void commit();

 private:
  std::string hidden_name() const;
  [[noreturn]] void fail(int code) const;

  std::string path_;  // as the user gave it
  std::string role_;
  std::filesystem::path target_;
  std::string temporary_;  // empty while the file has no name
  Fd fd_;
  uint64_t appended_ = 0;
};

// Makes the folder's entries durable, on a file system that lets a folder be synchronised.
void sync_folder(const std::filesystem::path& folder);

}  // namespace pplaunch
