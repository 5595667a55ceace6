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
  int blocked_signal = 0;                // For a program that unblocks it once it can take it.
};

// With a zero byte between each two: the executable, the blocked signal, the CPUs' numbers with
// spaces between them, the number of arguments, the arguments, and the variables.
std::string pack(const Command& command);

// What the fork server takes, which makes no exec: the parts from the CPUs on.
std::string_view for_fork_server(std::string_view packed);

// Points into the packed bytes. Copies would lie all over the guardian's heap, where each page that
// is written after a fork costs a fault.
struct UnpackedCommand {
  explicit UnpackedCommand(std::string& packed);

  const char* executable;
  std::vector<char*> argv;  // Both end with a null pointer.
  std::vector<char*> environment;
  CpuSet cpus;
  int blocked_signal;
};

}  // namespace pplaunch
