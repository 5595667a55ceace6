// The worker's command line: pplaunch-worker [--errors-to-file] MODEL [model options].
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "worker/schedule/schedule.h"

namespace pplaunch {

enum class Task : uint8_t { kInference, kGeneration, kTraining };

std::string task_name(Task task);

struct GenerationOptions {
  std::vector<std::string> prompts;
  std::optional<std::string> prompts_file;
  int64_t max_new_tokens = 128;
  std::optional<double> temperature;
  std::optional<double> top_p;
  bool chat = false;
  bool token_ids = false;
};

enum class Optimizer : uint8_t { kSgd, kAdamW };

struct TrainingOptions {
  Order schedule = Order::kOneForwardOneBack;
  Optimizer optimizer = Optimizer::kAdamW;
  std::optional<double> learning_rate;
  std::optional<double> clip_norm;
  std::optional<int64_t> batch_size;
  std::optional<int64_t> steps;
  std::optional<int64_t> log_every;
  std::optional<std::string> checkpoint_dir;
  std::optional<int64_t> checkpoint_every;
};

struct Options {
  Task task = Task::kInference;
  std::string model;
  std::optional<std::string> input;
  std::optional<std::string> output;
  std::optional<std::string> trace;
  std::optional<int64_t> micro_batches;
  std::optional<int64_t> seed;
  std::vector<std::string> split_at;
  bool plan_only = false;
  bool help = false;
  GenerationOptions generation;
  TrainingOptions training;
};

// `arguments` starts at the model. Throws InputError.
Options parse_options(const std::vector<std::string>& arguments);

std::string options_help();

}  // namespace pplaunch
