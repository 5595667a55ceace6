// The subcommands. Each returns its exit status or throws Error, and has one line in commands.cc.
//
// One that examines a job without running it does:
//   const CommandLine line = parse_command_line(invocation.arguments,
//                                               {.usage = kUsage, .job_options = true});
//   if (!line.answer.empty()) return print(line.answer);
//   Settings settings = read_settings(line, invocation.environment);
//   resolve_settings(settings);
#pragma once

#include <span>
#include <string>

#include "agent/job.h"

namespace pplaunch {

struct Invocation {
  std::span<const std::string> arguments;  // Those after the command's name.
  Environment environment;
  std::span<char> memory;  // What argv points into, for run_job.
};

struct Subcommand {
  std::string_view name;
  std::string_view help;
  int (*run)(const Invocation& invocation);
};

std::span<const Subcommand> subcommands();

// Runs the subcommand that the first arguments name, or else launches a job.
int run_command(Invocation invocation);

// Writes to stdout, and returns an exit status.
int print(std::string_view text);

int run_launch(const Invocation& invocation);
int run_accelerate_launch(const Invocation& invocation);
int run_config(const Invocation& invocation);
int run_config_default(const Invocation& invocation);
int run_config_show(const Invocation& invocation);
int run_doctor(const Invocation& invocation);
int run_export(const Invocation& invocation);
int run_rendezvous(const Invocation& invocation);
int run_keygen(const Invocation& invocation);
int run_build_worker(const Invocation& invocation);

}  // namespace pplaunch
