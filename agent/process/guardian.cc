#include "agent/process/guardian.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "agent/process/guardian_loop.h"
#include "agent/process/tree.h"
#include "system/sockets.h"

namespace pplaunch {

Guardian::Guardian(std::span<char> command_line, const std::filesystem::path& scratch)
    : Guardian(Channel::make_pair(), command_line, scratch) {}

Guardian::Guardian(std::pair<Channel, Channel> ends, std::span<char> command_line,
                   const std::filesystem::path& scratch)
    : channel_(std::move(ends.first)) {
  become_subreaper();
  pid_ = check(::fork(), "start the guardian process");
  if (pid_ == 0) {
    // The child must never unwind into the agent's half of the program.
    [&]() noexcept { ::_exit(run_guardian(std::move(ends.second), command_line, scratch)); }();
  }
}

Guardian::~Guardian() {
  channel_.close();
  wait_for_exit();
}

void Guardian::watch(Poller& poller) {
  poller.on_input(channel_.fd(), [this] { take_in_notices(); });
}

void Guardian::take_in_notices() {
  while (const auto notice = channel_.receive_notice()) notices_.push_back(*notice);
}

void Guardian::send(const Request& request) {
  // Emptying our side first keeps the two from ever blocking on each other's full buffers.
  take_in_notices();
  channel_.send(request);
}

std::optional<Notice> Guardian::next_notice() {
  if (notices_.empty()) return std::nullopt;
  const Notice notice = notices_.front();
  notices_.pop_front();
  return notice;
}

void Guardian::reap() {
  int status = 0;
  for (pid_t pid = 0; (pid = ::waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0;) {
    if (pid != pid_ || exit_status_) continue;
    if (WIFSTOPPED(status)) {
      ::kill(pid_, SIGCONT);  // While it is stopped, no worker's end would be noticed.
    } else {
      exit_status_ = decode_wait_status(status);
      take_in_notices();  // Its last may have come since the poll.
    }
  }
}

void Guardian::wait_for_exit() {
  while (!exit_status_) {
    int status = 0;
    ::kill(pid_, SIGCONT);
    ::waitpid(pid_, &status, WUNTRACED);
    if (!WIFSTOPPED(status)) exit_status_ = decode_wait_status(status);
  }
}

std::vector<StuckProcess> Guardian::take_over(Duration limit) {
  if (!exit_status_) ::kill(pid_, SIGKILL);
  wait_for_exit();
  sweep(Scope::kOtherSessions, limit);
  std::vector<StuckProcess> stuck;
  for (Process& process : descendants(Scope::kOtherSessions)) {
    stuck.push_back({process.pid, std::move(process.name), process.state, host_name()});
  }
  return stuck;
}

}  // namespace pplaunch
