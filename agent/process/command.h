// What a process is started with, and the one form in which that reaches the guardian and the fork
// server.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "system/cpus.h"

namespace pplaunch {

struct Command {
  std::string executable;
  std::vector<std::string> argv;
  std::vector<std::string> environment;  // As "NAME=value".
  CpuSet cpus;                           // Empty inherits.
};

// With a zero byte between each two: the executable, the CPUs' numbers with spaces between them,
// the number of arguments, the arguments, and the variables.
std::string pack(const Command& command);

// What the fork server takes, which runs only its own executable.
std::string_view without_executable(std::string_view packed);

// Points into the packed bytes. Copies would lie all over the guardian's heap, where each page that
// is written after a fork costs a fault.
struct UnpackedCommand {
  explicit UnpackedCommand(std::string& packed);

  const char* executable;
  std::vector<char*> argv;  // Both end with a null pointer.
  std::vector<char*> environment;
  CpuSet cpus;
};

}  // namespace pplaunch
