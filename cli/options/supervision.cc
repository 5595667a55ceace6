#include "cli/options/settings.h"

namespace pplaunch {
namespace {

constexpr std::string_view kGroup = "Supervision";

constexpr Option kOptions[] = {
    {.group = kGroup,
     .name = "max-restarts",
     .value_name = "N",
     .default_value = "0",
     .help = "Restarts allowed after a failure or stall",
     .details = "See [restarts](supervision.md#restarts).",
     .apply = [](Settings& s, Value v) { s.job.max_restarts = parse_count(v); }},
    {.group = kGroup,
     .name = "stall-timeout",
     .value_name = "S",
     .help = "Show stacks and fail after this long with no output",
     .details = "A heartbeat counts as output. See [stalls](failures.md#stalls).",
     .apply =
         [](Settings& s, Value v) {
           if (const Duration limit = parse_seconds(v); limit.count() > 0) {
             s.job.timeouts.stall = limit;
           }
         }},
    {.group = kGroup,
     .name = "shutdown-timeout",
     .value_name = "S",
     .default_value = "30",
     .torch_variable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
     .help = "Workers' time to stop after a signal; 600 for a model with --checkpoint-dir",
     .apply = [](Settings& s, Value v) { s.job.timeouts.shutdown = parse_seconds(v); }},
    {.group = kGroup,
     .name = "teardown-timeout",
     .value_name = "S",
     .default_value = "5",
     .help = "Workers' time to stop after one has failed",
     .apply = [](Settings& s, Value v) { s.job.timeouts.teardown = parse_seconds(v); }},
    {.group = kGroup,
     .name = "kill-timeout",
     .value_name = "S",
     .default_value = "20",
     .help = "How long to wait for what outlasts SIGKILL",
     .apply = [](Settings& s, Value v) { s.job.timeouts.kill = parse_seconds(v); }},
    {.group = kGroup,
     .name = "signals-to-handle",
     .value_name = "LIST",
     .default_value = "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
     .help = "Signals that stop the job",
     .details = "May also name `SIGUSR1`, `SIGUSR2`, `SIGALRM` and `SIGXCPU`. See "
                "[signals](supervision.md#signals).",
     .apply = [](Settings& s, Value v) { s.job.stop_signals = parse_signals(v); }},
};

}  // namespace

std::span<const Option> supervision_options() {
  return kOptions;
}

}  // namespace pplaunch
