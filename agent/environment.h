// What each worker is started with: torchrun's variables, and its arguments.
#pragma once

#include <string>

#include "agent/job.h"
#include "agent/process/command.h"
#include "rendezvous/messages.h"

namespace pplaunch {

// `found_out` has the variables that only a running agent knows.
Command worker_command(const Job& job, const Placement& placement, int local_rank,
                       const std::string& error_file, const Environment& found_out = {});

// The variables that are the same for every worker in every attempt, as "NAME=value".
std::vector<std::string> common_environment(const Job& job);

// What precedes each teed line of a worker.
std::string line_prefix(const Job& job, const Placement& placement, int local_rank);

// The worker's GPU, or nothing.
std::string gpu_of(const Job& job, int local_rank);

}  // namespace pplaunch
