#include "cli/worker/model_job.h"

#include "agent/agent.h"
#include "agent/identity.h"
#include "cli/job/executables.h"
#include "cli/worker/cache.h"
#include "rendezvous/outcome.h"
#include "system/log.h"
#include "system/text.h"

namespace pplaunch {

// A node builds before it joins. So nodes that build together lose none of their join timeout, but
// one that has the worker already cannot know why another is late.
int run_model_job(const Job& job, std::span<char> command_line) {
  constexpr std::string_view kRemedy = "Run `pplaunch build-worker` on each node before the job.";
  const std::filesystem::path executable = job.program.executable;
  if (!is_executable(executable)) {
    if (job.cluster) {
      log(LogLevel::kWarning,
          concat("this node joins the job only once its worker is built, and nodes that have "
                 "theirs wait ",
                 format_duration(job.cluster->join_timeout), " for it. ", kRemedy));
    }
    try {
      ensure_built(find_worker(job.environment), job.environment);
    } catch (const Error& error) {
      return excuse_node(job, error);
    }
  }
  const TimePoint started = Clock::now();
  const int status = run_job(job, command_line).exit_status;
  const bool is_cached = executable.parent_path() != own_folder();
  if (status == kExitUnavailable && is_cached && job.cluster &&
      Clock::now() - started >= std::min(job.cluster->join_timeout, job.cluster->reach_timeout)) {
    log(LogLevel::kWarning,
        concat("if a node never joined, it may still be building its worker. ", kRemedy));
  }
  return status;
}

}  // namespace pplaunch
