#include "cli/commands/commands.h"

#include <unistd.h>

#include <algorithm>

#include "cli/flags/completion.h"
#include "system/error.h"
#include "system/fd.h"
#include "system/text.h"

namespace pplaunch {
namespace {

constexpr Subcommand kSubcommands[] = {
    {"launch", "The same, in place of `accelerate launch`", run_accelerate_launch},
    {"config", "Ask a few questions, and write a config file", run_config},
    {"config default", "Write one without asking", run_config_default},
    {"config show", "Print each setting, and where it comes from", run_config_show},
    {"doctor", "Check this machine, or every node of a job", run_doctor},
    {"export", "Make a model file that runs as a pipeline", run_export},
    {"rendezvous", "Run a coordinator by itself, for elastic jobs", run_rendezvous},
    {"keygen", "Make the credentials that secure a job's nodes", run_keygen},
    {"build-worker", "Compile the pipeline worker for your torch", run_build_worker},
};

}  // namespace

std::span<const Subcommand> subcommands() {
  return kSubcommands;
}

int run_command(Invocation invocation) {
  std::vector<std::string> arguments(invocation.arguments.begin(), invocation.arguments.end());
  // A shell that asks for completions puts its flag first, and the unfinished word last.
  const int completing = arguments.size() > 1 && arguments.front() == kCompleteFlag ? 1 : 0;
  const auto first = arguments.begin() + completing;
  auto after_name = first;
  auto* run = run_launch;
  for (const Subcommand& command : kSubcommands) {
    const std::vector<std::string_view> name = split(command.name, ' ');
    const auto [unmatched, after] =
        std::mismatch(name.begin(), name.end(), first, arguments.end() - completing);
    if (unmatched != name.end() || after < after_name) continue;
    after_name = after;
    run = command.run;
  }
  arguments.erase(first, after_name);
  invocation.arguments = arguments;
  return run(invocation);
}

int print(std::string_view text) {
  return write_all(STDOUT_FILENO, text) == 0 ? 0 : kExitFailure;
}

}  // namespace pplaunch
