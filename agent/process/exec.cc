#include "agent/process/exec.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "agent/process/command.h"
#include "rendezvous/outcome.h"

namespace pplaunch {

pid_t fork_and_exec(std::string& packed, std::span<const int> descriptors,
                    const std::function<int(int)>& on_error) {
  const UnpackedCommand command(packed);
  const Affinity affinity(command.cpus);
  const pid_t parent = ::getpid();
  const pid_t pid = ::fork();
  if (pid < 0) on_error(errno);
  if (pid != 0) return pid;

  ::setsid();
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != parent) ::_exit(kExitFailure);  // It died before the line above.
  for (int fd = 0; fd < std::ssize(descriptors); ++fd) {
    ::dup2(descriptors[fd], fd);
    ::fcntl(fd, F_SETFD, 0);  // dup2 leaves the flag where the number stays.
  }
  sigset_t blocked;
  sigemptyset(&blocked);
  if (command.blocked_signal != 0) sigaddset(&blocked, command.blocked_signal);
  ::sigprocmask(SIG_SETMASK, &blocked, nullptr);
  if (affinity.apply()) {
    ::execve(command.executable, command.argv.data(), command.environment.data());
  }
  ::_exit(on_error(errno));
}

}  // namespace pplaunch
