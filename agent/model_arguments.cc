#include "agent/model_arguments.h"

#include <algorithm>

namespace pplaunch {
namespace {

// The worker takes no word that starts with "--" for the value of the option before it.
bool has_option(const Program& program, std::string_view name) {
  return std::ranges::any_of(
      program.argv, [&](std::string_view word) { return word.substr(0, word.find('=')) == name; });
}

}  // namespace

bool is_prompt(const Program& program, std::size_t index) {
  return program.is_model && (program.argv.at(index).starts_with("--prompt=") ||
                              (index > 0 && program.argv[index - 1] == "--prompt"));
}

bool generates_to_stdout(const Program& program) {
  return program.is_model && !has_option(program, "--output") &&
         (has_option(program, "--prompt") || has_option(program, "--prompts"));
}

bool saves_checkpoints(const Program& program) {
  return program.is_model &&
         (has_option(program, "--checkpoint-dir") || has_option(program, "--checkpoint_dir"));
}

}  // namespace pplaunch
