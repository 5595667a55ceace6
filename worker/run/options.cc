#include "worker/run/options.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <filesystem>
#include <iomanip>

#include "worker/base/error.h"

namespace pplaunch {
namespace {

// What followed an option.
struct Given {
  std::string_view option;
  std::string text;

  int64_t whole(int64_t least) const {
    const auto number = parse_integer(text);
    if (number >= least) return *number;
    throw InputError(option, " must be a whole number of ", least, " or more, not ", text, ".");
  }

  // Finite. `fits` says whether it is in the `range`, which is for the message.
  double real(bool (*fits)(double), std::string_view range) const {
    double number = 0;
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data(), end, number);
    if (stop == end && error == std::errc() && std::isfinite(number) && fits(number)) return number;
    throw InputError(option, " must be a number ", range, ", not ", text, ".");
  }

  template <typename Choice>
  Choice either(std::pair<std::string_view, Choice> one,
                std::pair<std::string_view, Choice> other) const {
    if (text == one.first) return one.second;
    if (text == other.first) return other.second;
    throw InputError(option, " must be ", one.first, " or ", other.first, ", not ", text, ".");
  }
};

// Sets of tasks, with a bit for each.
constexpr unsigned bit(Task task) {
  return 1U << static_cast<unsigned>(task);
}
constexpr unsigned kInference = bit(Task::kInference);
constexpr unsigned kGeneration = bit(Task::kGeneration);
constexpr unsigned kTraining = bit(Task::kTraining);
constexpr unsigned kAll = kInference | kGeneration | kTraining;

struct Option {
  std::string_view name;
  std::string_view placeholder;  // empty for a switch
  unsigned tasks;                // in which it means something
  std::string_view help;
  void (*apply)(Options&, const Given&);
};

void add_split_points(Options& options, const Given& given) {
  for (std::string module : split(given.text, ',')) {
    std::erase(module, ' ');
    if (module.empty()) {
      throw InputError("--split-at ", given.text, " has an empty name. Write A,B,C.");
    }
    options.split_at.push_back(std::move(module));
  }
}

constexpr Option kOptions[] = {
    {"--input", "FILE", kInference | kTraining,
     "safetensors or torch.save file (default: the model's stored example)",
     [](Options& options, const Given& given) { options.input = given.text; }},
    {"--output", "FILE", kAll, "write outputs or weights as safetensors, or texts as JSON Lines",
     [](Options& options, const Given& given) { options.output = given.text; }},
    {"--micro-batches", "N", kAll, "divide the rows into N pieces (default: automatic)",
     [](Options& options, const Given& given) { options.micro_batches = given.whole(1); }},
    {"--split-at", "MODULE,...", kAll, "start a new stage at each of these (default: automatic)",
     add_split_points},
    {"--seed", "N", kGeneration | kTraining, "for sampling, or for dropout in training",
     [](Options& options, const Given& given) { options.seed = given.whole(0); }},
    {"--trace", "FILE", kAll, "write a timeline of the stages, which Perfetto opens",
     [](Options& options, const Given& given) { options.trace = given.text; }},
    {"--plan", "", kAll, "print the stages, and run nothing",
     [](Options& options, const Given&) { options.plan_only = true; }},
    {"--help", "", kAll, "print this", [](Options& options, const Given&) { options.help = true; }},

    {"--prompt", "TEXT", kGeneration, "continue this text; may be repeated",
     [](Options& options, const Given& given) {
       options.task = Task::kGeneration;
       options.generation.prompts.push_back(given.text);
     }},
    {"--prompts", "FILE", kGeneration, "continue each line of this text or JSON Lines file",
     [](Options& options, const Given& given) {
       if (options.generation.prompts_file) {
         throw InputError("--prompts is given twice. Join the files into one.");
       }
       options.task = Task::kGeneration;
       options.generation.prompts_file = given.text;
     }},
    {"--max-new-tokens", "N", kGeneration, "the most for each prompt (default: 128)",
     [](Options& options, const Given& given) {
       options.generation.max_new_tokens = given.whole(1);
     }},
    {"--temperature", "T", kGeneration, "sample (default: 0, the likeliest token)",
     [](Options& options, const Given& given) {
       options.generation.temperature = given.real([](double x) { return x >= 0; }, "of 0 or more");
     }},
    {"--top-p", "P", kGeneration, "sample from the likeliest tokens that add up to P",
     [](Options& options, const Given& given) {
       options.generation.top_p =
           given.real([](double x) { return x > 0 && x <= 1; }, "above 0 and at most 1");
     }},
    {"--chat", "", kGeneration, "put each prompt through the model's chat template",
     [](Options& options, const Given&) { options.generation.chat = true; }},
    {"--token-ids", "", kGeneration, "take and give token ids, and start no Python",
     [](Options& options, const Given&) { options.generation.token_ids = true; }},

    {"--train", "", kTraining, "train on the rows of --input, in order",
     [](Options& options, const Given&) { options.task = Task::kTraining; }},
    {"--batch-size", "N", kTraining, "rows in each step (default: 32)",
     [](Options& options, const Given& given) { options.training.batch_size = given.whole(1); }},
    {"--steps", "N", kTraining, "train up to this step (default: one pass over the rows)",
     [](Options& options, const Given& given) { options.training.steps = given.whole(1); }},
    {"--optimizer", "sgd|adamw", kTraining, "with PyTorch's defaults (default: adamw)",
     [](Options& options, const Given& given) {
       options.training.optimizer =
           given.either<Optimizer>({"sgd", Optimizer::kSgd}, {"adamw", Optimizer::kAdamW});
     }},
    {"--lr", "RATE", kTraining, "the learning rate (default: the checkpoint's, or 0.001)",
     [](Options& options, const Given& given) {
       options.training.learning_rate = given.real([](double x) { return x >= 0; }, "of 0 or more");
     }},
    {"--clip-grad-norm", "NORM", kTraining, "limit the whole model's gradient norm (default: off)",
     [](Options& options, const Given& given) {
       options.training.clip_norm = given.real([](double x) { return x > 0; }, "above 0");
     }},
    {"--schedule", "gpipe|1f1b", kTraining, "the order of the passes (default: 1f1b)",
     [](Options& options, const Given& given) {
       options.training.schedule =
           given.either<Order>({"gpipe", Order::kGpipe}, {"1f1b", Order::kOneForwardOneBack});
     }},
    {"--checkpoint-dir", "DIR", kTraining, "save checkpoints here, and resume from the newest",
     [](Options& options, const Given& given) { options.training.checkpoint_dir = given.text; }},
    {"--checkpoint-every", "N", kTraining, "save every N steps (default: every 10 minutes)",
     [](Options& options, const Given& given) {
       options.training.checkpoint_every = given.whole(1);
     }},
    {"--log-every", "N", kTraining, "print every Nth step (default: about one a second)",
     [](Options& options, const Given& given) { options.training.log_every = given.whole(1); }},
};

const Option& find_option(const std::string& typed) {
  std::string name = typed == "-h" ? "--help" : typed;
  std::ranges::replace(name, '_', '-');
  const auto* found = std::ranges::find(kOptions, name, &Option::name);
  if (found != std::end(kOptions)) return *found;
  std::vector<std::string> names;
  for (const Option& option : kOptions) names.emplace_back(option.name);
  throw InputError(typed,
                   " is not a model option. The launcher's options, such as --nproc-per-node, go "
                   "before the model. A model takes ",
                   join(names), ".");
}

void refuse_idle(const Option& option, Task task) {
  if ((option.tasks & bit(task)) != 0) return;
  if (task != Task::kInference) {
    throw InputError(option.name, " does not apply to ", task_name(task), ". Leave it out.");
  }
  throw InputError(option.name, " applies only with ",
                   option.tasks == kTraining     ? "--train"
                   : option.tasks == kGeneration ? "--prompt or --prompts"
                                                 : "--prompt or --train",
                   ". Add that, or leave ", option.name, " out.");
}

void check_generation(const GenerationOptions& options) {
  if (options.prompts_file && !options.prompts.empty()) {
    throw InputError("--prompt and --prompts do not go together. Put every prompt in the file.");
  }
  if (options.chat && options.token_ids) {
    throw InputError("--chat works on text, and --token-ids takes none. Leave one of them out.");
  }
}

// No file that a run writes may be one that it reads, or the other one that it writes.
void refuse_overwriting(const Options& options) {
  namespace fs = std::filesystem;
  const std::pair<std::string_view, std::optional<std::string>> files[] = {
      {"trace", options.trace},
      {"output", options.output},
      {"model", options.model},
      {"input", options.input},
      {"prompts", options.generation.prompts_file}};
  constexpr size_t kWritten = 2;
  std::error_code ignored;
  const auto place = [&](const std::string& path) {
    return fs::weakly_canonical(fs::absolute(path, ignored), ignored);
  };
  for (size_t i = 0; i < kWritten; ++i) {
    const auto& [option, written] = files[i];
    for (size_t j = i + 1; written && j < std::size(files); ++j) {
      const auto& [role, path] = files[j];
      if (path && (fs::equivalent(*written, *path, ignored) ||
                   (j < kWritten && place(*written) == place(*path)))) {
        throw InputError("--", option, " ", *written, " is the ", role,
                         " file. Choose another name.");
      }
    }
  }
}

}  // namespace

std::string task_name(Task task) {
  if (task == Task::kInference) return "inference";
  return task == Task::kGeneration ? "generation" : "training";
}

Options parse_options(const std::vector<std::string>& arguments) {
  Options options;
  const bool has_model = !arguments.empty() && arguments[0] != "--help" && arguments[0] != "-h";
  if (has_model) options.model = arguments[0];
  std::vector<const Option*> used;
  for (size_t i = has_model ? 1 : 0; i < arguments.size(); ++i) {
    const size_t equals = arguments[i].find('=');
    const Option& option = find_option(arguments[i].substr(0, equals));
    std::string value;
    if (equals != std::string::npos) {
      if (option.placeholder.empty()) throw InputError(option.name, " takes no value.");
      value = arguments[i].substr(equals + 1);
    } else if (!option.placeholder.empty() && i + 1 < arguments.size() &&
               !arguments[i + 1].starts_with("--")) {
      value = arguments[++i];
    }
    if (value.empty() && !option.placeholder.empty()) {
      throw InputError(option.name, " needs a value: ", option.name, " ", option.placeholder, ".");
    }
    option.apply(options, {option.name, value});
    used.push_back(&option);
  }
  if (options.help) return options;
  if (!has_model) throw InputError("name a model file: pplaunch-worker MODEL [options].");
  for (const Option* option : used) refuse_idle(*option, options.task);
  if (options.training.checkpoint_every && !options.training.checkpoint_dir) {
    throw InputError("--checkpoint-every needs a place to save: add --checkpoint-dir DIR.");
  }
  check_generation(options.generation);
  refuse_overwriting(options);
  return options;
}

std::string options_help() {
  std::ostringstream text;
  text << "Usage: pplaunch --nproc-per-node N MODEL [model options]\n\n"
          "Runs a torch.export or TorchScript file as a pipeline of N stages.\n";
  std::optional<std::string_view> heading;
  for (const Option& option : kOptions) {
    const std::string_view own = option.tasks == kTraining     ? "Training:\n"
                                 : option.tasks == kGeneration ? "Generation:\n"
                                                               : "";
    if (heading != own) text << '\n' << heading.emplace(own);
    text << "  " << std::left << std::setw(24) << cat(option.name, " ", option.placeholder)
         << option.help << '\n';
  }
  return text.str();
}

}  // namespace pplaunch
