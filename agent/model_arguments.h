// What the launcher must know of a model's options. Only the worker checks them.
#pragma once

#include <cstddef>

#include "agent/job.h"

namespace pplaunch {

// Whether argv[index] holds a text to continue.
bool is_prompt(const Program& program, std::size_t index);

// Whether the job's result is text that goes nowhere but to stdout.
bool generates_to_stdout(const Program& program);

// Whether the worker saves a checkpoint when it is told to stop.
bool saves_checkpoints(const Program& program);

}  // namespace pplaunch
