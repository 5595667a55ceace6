#include "cli/job/resolve.h"

#include <unistd.h>

#include "agent/model_arguments.h"
#include "cli/job/cluster.h"
#include "cli/job/executables.h"
#include "cli/job/program.h"
#include "cli/job/sources.h"
#include "cli/options/torchrun.h"
#include "system/error.h"
#include "system/random.h"
#include "system/text.h"

namespace pplaunch {
namespace {

// What the config file adds beside options.
void take_from_config(Settings& settings, const Config& config) {
  if (!config.file.empty() && !settings.origins.given("config")) {
    log(LogLevel::kInfo, concat("using the config file ", config.file));
    settings.origins.record("config", {config.file, {SourceKind::kDetected, "found"}});
  }
  for (const std::string& warning : config.warnings) log(LogLevel::kWarning, warning);
  settings.config_environment = config.environment;
  for (const auto& [name, value] : config.environment) settings.job.environment[name] = value;
  if (settings.program.empty()) settings.program = config.program;
  settings.accelerate.stands_in |= config.is_accelerates;
  for (const Choice& choice : config.choices) {
    settings.accelerate.file_options.push_back(choice.option);
  }
}

ProgramKind program_kind(const Settings& settings) {
  if (settings.module && settings.no_python) {
    throw Error("-m runs a Python module and --no-python runs without Python. Drop one of them.");
  }
  if (settings.module) return ProgramKind::kModule;
  return settings.no_python ? ProgramKind::kExecutable : ProgramKind::kScriptOrModel;
}

std::string random_run_id() {
  constexpr std::string_view kDigits = "0123456789abcdef";
  const std::uint64_t number = random_number();
  std::string id;
  for (unsigned shift = 0; shift < 64; shift += 4) id += kDigits[(number >> shift) % 16];
  return id;
}

void warn(std::string_view message) {
  log(LogLevel::kWarning, message);
}

// Only a warning, since a script that is shared between machines may name more ranks than this has.
void check_ranks(const Job& job) {
  const auto check = [&](std::string_view option, int highest) {
    if (highest < job.workers) return;
    warn(concat(option, " names local rank ", highest, ", but the highest is ", job.workers - 1,
                '.'));
  };
  const LogOptions& logs = job.logs;
  if (!logs.shown_ranks.empty()) check("--local-ranks-filter", *logs.shown_ranks.rbegin());
  if (!logs.redirects.by_rank.empty()) check("--redirects", logs.redirects.by_rank.rbegin()->first);
  if (!logs.tee.by_rank.empty()) check("--tee", logs.tee.by_rank.rbegin()->first);
}

void check_preload(Settings& settings) {
  Job& job = settings.job;
  if (job.preload.empty()) return;
  // The guardian holds a worker's three streams until it is forked, under the user's own limit.
  const long needed = 3L * job.workers + 100;
  if (settings.no_python || job.program.is_model) {
    warn(
        concat(settings.origins.name("preload"), " has no effect, since this job runs no Python."));
    job.preload.clear();
  } else if (::sysconf(_SC_OPEN_MAX) < needed) {
    throw Error(concat("preloading for ", job.workers, " workers takes ", needed,
                       " open files. Raise `ulimit -n`, or drop --preload."));
  }
}

void check_logs(LogOptions& logs, const Origins& origins) {
  for (const std::string_view name :
       {"log-line-prefix-template", "duplicate-stdout-filters", "duplicate-stderr-filters"}) {
    if (origins.given(name) && !logs.tee.any()) {
      warn(concat("--", name, " applies to teed output only. Add --tee 3."));
    }
  }
  if (logs.files_off() && logs.redirects.any()) {
    warn("--redirects has no effect with --log-dir /dev/null.");
    logs.redirects = {};
  }
}

// torchrun's rule. The pipeline worker divides the cores among its ranks by itself.
void limit_threads(Job& job) {
  if (job.workers > 1 && !job.program.is_model &&
      job.environment.emplace("OMP_NUM_THREADS", "1").second) {
    log(LogLevel::kInfo,
        "setting OMP_NUM_THREADS=1, so that workers do not compete for cores. Set it to choose.");
  }
}

// The pipeline worker may lie far from pplaunch, in a cache. It needs a Python only to tokenize, so
// it is for the worker to complain of there being none.
void name_python_for_model(Job& job) {
  if (!job.program.is_model || !variable(job.environment, "PYTHON_EXEC").empty()) return;
  if (const auto python = default_python(job.environment)) job.environment["PYTHON_EXEC"] = *python;
}

// OpenMP's threads spin for milliseconds before they sleep. Where another program wants the cores,
// that starves the thread they wait for. It reads this as it is loaded, too early for the worker.
void limit_spinning_for_model(Job& job) {
  if (job.program.is_model && !job.environment.contains("OMP_WAIT_POLICY")) {
    job.environment.emplace("GOMP_SPINCOUNT", "2000");
  }
}

// After a signal the worker finishes its step and saves, which on CPUs can take minutes.
void allow_time_to_save(Settings& settings) {
  if (saves_checkpoints(settings.job.program) && !settings.origins.given("shutdown-timeout")) {
    set_option(settings, "shutdown-timeout", {"600", {SourceKind::kDetected, "--checkpoint-dir"}});
  }
}

}  // namespace

Settings read_settings(const CommandLine& line, const Environment& environment,
                       bool as_accelerate_launch) {
  Choices choices = flag_choices(line);
  choices.fall_back_on(variable_choices(environment));
  Config config = choose_config(choices, environment, as_accelerate_launch);
  if (!line.program.empty() && !config.program.empty()) {
    // They describe the file's program, which is not the one to run.
    config.choices.remove("module");
    config.choices.remove("no-python");
  }
  choices.fall_back_on(config.choices);

  Settings settings;
  for (const Option& option : all_options()) {
    if (const Choice* choice = choices.find(option.name)) {
      set_option(settings, option.name, choice->given);
    } else if (!option.default_value.empty()) {
      set_option(settings, option.name, {std::string(option.default_value), {}});
    }
  }
  set_log_level(settings.log_level);
  settings.job.environment = environment;
  settings.program = line.program;
  settings.accelerate.stands_in = as_accelerate_launch;
  const Choice* master = choices.find("master-addr");
  settings.accelerate.names_main_process =
      master != nullptr && master->spelling == "main-process-ip";
  take_from_config(settings, config);
  return settings;
}

void resolve_settings(Settings& settings) {
  Job& job = settings.job;
  note_torchrun_options(settings);
  resolve_cluster(settings);  // First, so that the other nodes can be told of any error below.
  if (!settings.program.empty()) {
    job.program = resolve_program(program_kind(settings), settings.program, job.environment);
  }
  shape_accelerate_job(settings);
  resolve_devices(settings);
  export_accelerate_variables(settings);
  if (job.stdin_rank >= job.workers) {
    throw Error(concat("--stdin-rank: expected a local rank from 0 to ", job.workers - 1,
                       ", or 'none', but found '", *job.stdin_rank, "'."));
  }
  if (job.run_id.empty()) job.run_id = random_run_id();
  check_preload(settings);
  check_ranks(job);
  check_logs(job.logs, settings.origins);
  limit_threads(job);
  name_python_for_model(job);
  limit_spinning_for_model(job);
  allow_time_to_save(settings);
}

}  // namespace pplaunch
