#include "agent/node.h"

#include <algorithm>
#include <csignal>

#include "agent/model_arguments.h"
#include "system/error.h"
#include "system/text.h"

namespace pplaunch {
namespace {

std::vector<int> signals_to_read(const Job& job) {
  std::vector<int> signals = job.stop_signals;
  signals.insert(signals.end(), {SIGCHLD, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT, SIGWINCH});
  return signals;
}

// Raises the agent's own limit. Workers keep the user's, which the guardian has inherited.
void reserve_descriptors(const Job& job) {
  constexpr std::size_t kBesidesWorkers = 24;
  const std::size_t per_worker = job.logs.tee.any() || job.logs.redirects.any() ? 4 : 2;
  const std::size_t needed = kBesidesWorkers + per_worker * job.workers;
  if (const std::size_t limit = raise_descriptor_limit(); limit < needed) {
    throw Error(concat("this job needs ", needed, " open files, but the limit is ", limit,
                       ". Raise `ulimit -n`, or start fewer workers."),
                kExitFailure);
  }
}

}  // namespace

Node::Node(const Job& description, std::span<char> command_line)
    : job(description),
      gloo(job),
      signals(signals_to_read(job)),
      folder(job),
      guardian(command_line, folder.scratch()),
      relay(job.logs, folder, generates_to_stdout(job.program)) {
  reserve_descriptors(job);
  if (job.timeouts.stall) heartbeats.emplace();
  if (!job.preload.empty()) preload.emplace(job, guardian);
}

bool Node::is_stop_signal(int signal) const {
  return std::ranges::count(job.stop_signals, signal) > 0;
}

}  // namespace pplaunch
