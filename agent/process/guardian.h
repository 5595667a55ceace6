// The agent's handle on the guardian, the single-threaded child that is the parent of all workers.
// Each of the two kills the job's processes if the other dies.
#pragma once

#include <sys/types.h>

#include <deque>
#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "agent/process/channel.h"
#include "rendezvous/outcome.h"
#include "system/poller.h"

namespace pplaunch {

class Guardian {
 public:
  // Forks, so no thread may exist yet. The arguments are run_guardian's.
  Guardian(std::span<char> command_line, const std::filesystem::path& scratch);
  Guardian(const Guardian&) = delete;
  Guardian& operator=(const Guardian&) = delete;
  // Has the guardian kill what is left, and waits for it.
  ~Guardian();

  void watch(Poller& poller);

  void send(const Request& request);

  // Does not wait. Call it until it is empty before each watch.
  std::optional<Notice> next_notice();

  // Call on SIGCHLD. Reaps the agent's children, of which it has others as a container's PID 1.
  void reap();

  // Set once the guardian has ended, which it should not do before it is destroyed.
  const std::optional<ExitStatus>& exit_status() const { return exit_status_; }

  // Kills the guardian, then the job's processes, without its help. Returns those that outlast
  // `limit`.
  std::vector<StuckProcess> take_over(Duration limit);

 private:
  Guardian(std::pair<Channel, Channel> ends, std::span<char> command_line,
           const std::filesystem::path& scratch);
  void take_in_notices();
  void wait_for_exit();

  Channel channel_;
  pid_t pid_ = 0;
  std::deque<Notice> notices_;
  std::optional<ExitStatus> exit_status_;
};

}  // namespace pplaunch
