#include "worker/train/leader.h"

#include <cmath>
#include <cstring>
#include <iostream>

#include "worker/base/error.h"

namespace pplaunch {
namespace {

constexpr std::chrono::minutes kBetweenCheckpoints{10};
// PyTorch's, for both optimizers.
constexpr double kDefaultLearningRate = 1e-3;
// As in torch.nn.utils.clip_grad_norm_.
constexpr double kClipEpsilon = 1e-6;

}  // namespace

Leader::Leader(const Options& options, std::string model, Batches batches, bool is_restart)
    : options_(options), batches_(std::move(batches)) {
  const TrainingOptions& asked = options.training;
  state_ = {.model = std::move(model),
            .optimizer = asked.optimizer == Optimizer::kSgd ? "sgd" : "adamw",
            .seed = options.seed.value_or(0),
            .rows = batches_.all_rows,
            .batch_size = batches_.step.rows,
            .learning_rate = asked.learning_rate.value_or(kDefaultLearningRate)};
  settings_ = {.schedule = asked.schedule,
               .optimizer = asked.optimizer,
               .batch_size = batches_.step.rows,
               .micro_batches = batches_.step.count,
               .steps = asked.steps.value_or(batches_.steps_in_one_pass()),
               .checkpoint_dir = asked.checkpoint_dir.value_or("")};
  if (asked.checkpoint_dir) {
    settings_.token = dir_.emplace(*asked.checkpoint_dir, is_restart).token();
    if (const auto newest = dir_->newest(notes_)) resume(*newest);
  } else if (!options.output) {
    notes_.emplace_back("the weights will not be kept: add --output FILE or --checkpoint-dir DIR");
  }
  settings_.learning_rate = state_.learning_rate;
  settings_.seed = state_.seed;
  settings_.done = state_.step;
}

void Leader::resume(const Checkpoint& from) {
  const std::string path = checkpoint_path(settings_.checkpoint_dir, from.step);
  constexpr std::string_view kAfresh = "start afresh with another --checkpoint-dir.";
  if (from.model != state_.model) {
    throw InputError(path, " is from another model than ", options_.model,
                     ". Pass the file that it was trained from, or ", kAfresh);
  }
  if (from.optimizer != state_.optimizer) {
    throw InputError(path, " was trained with ", from.optimizer, ", not ", state_.optimizer,
                     ". Pass --optimizer ", from.optimizer, ", or ", kAfresh);
  }
  if (from.step > settings_.steps) {
    throw InputError(path, " is already past step ", settings_.steps, ". Pass --steps ", from.step,
                     " or more, or ", kAfresh);
  }
  state_.step = from.step;
  state_.learning_rate = options_.training.learning_rate.value_or(from.learning_rate);
  state_.seed = options_.seed.value_or(from.seed);
  state_.next_row = from.rows == state_.rows ? from.next_row : 0;
  const auto compare = [&](std::string_view what, auto before, auto now, std::string_view so = "") {
    if (before != now) notes_.push_back(cat(what, " was ", before, ", and is now ", now, so));
  };
  compare("--lr", from.learning_rate, state_.learning_rate);
  compare("--batch-size", from.batch_size, state_.batch_size);
  compare("--seed", from.seed, state_.seed);
  compare("the number of rows", from.rows, state_.rows, ", so the next step starts at the first");
}

MicroBatch Leader::rows_of(int64_t micro_batch) const {
  return batches_.at(state_.next_row, micro_batch);
}

void Leader::start() {
  if (state_.step > 0) {
    std::cout << "resumed from " << checkpoint_path(settings_.checkpoint_dir, state_.step).string()
              << '\n'
              << std::flush;
  }
  log_.emplace(state_.step, settings_.steps, settings_.batch_size, options_.training.log_every);
  saved_at_ = Clock::now();
}

Verdict Leader::judge(int64_t step, double loss, const Tally& tally) {
  const double norm = std::sqrt(tally.squares);
  if (!std::isfinite(loss) || !std::isfinite(norm)) {
    const double culprit = std::isfinite(loss) ? norm : loss;
    throw Error("the ", std::isfinite(loss) ? "gradient" : "loss", " is ",
                std::isnan(culprit) ? "NaN" : "infinite", " at step ", step,
                ", whose batch starts at row ", state_.next_row,
                ". Lower --lr, add --clip-grad-norm, or check those rows: a micro-batch with no "
                "label that counts has no mean.",
                what_is_kept());
  }
  log_->add(step, loss, norm);
  state_.step = step;
  state_.next_row = batches_.row_after(state_.next_row);

  const TrainingOptions& asked = options_.training;
  const bool is_last = step == settings_.steps;
  const bool is_due = asked.checkpoint_every ? step % *asked.checkpoint_every == 0
                                             : Clock::now() - saved_at_ >= kBetweenCheckpoints;
  Verdict verdict{.save = dir_ && (is_due || is_last || tally.save || tally.stop_signal != 0),
                  .stop_signal = is_last ? 0 : tally.stop_signal};
  if (asked.clip_norm)
    verdict.gradient_scale = std::min(1.0, *asked.clip_norm / (norm + kClipEpsilon));
  if (tally.save && !dir_) {
    std::cerr << "pplaunch: note: SIGUSR1 saves nothing without --checkpoint-dir.\n";
  }
  try {
    if (verdict.save) dir_->begin(step);
  } catch (const Error& error) {
    record({.failure = error.what()});
  }
  return verdict;
}

void Leader::record(Receipts receipts) {
  try {
    if (!receipts.failure.empty()) throw Error(receipts.failure);
    state_.parts = std::move(receipts.parts);
    dir_->commit(state_);
  } catch (const Error& error) {
    if (dir_->saved() != state_.step) dir_->remove(state_.step);
    throw Error("step ", state_.step, " was not saved: ", error.what(), what_is_kept());
  }
  saved_at_ = Clock::now();
  std::cout << "saved " << checkpoint_path(settings_.checkpoint_dir, state_.step).string() << '\n'
            << std::flush;
}

std::string Leader::what_is_kept() const {
  if (!dir_ || !dir_->saved()) return "";
  return cat(" The checkpoint of step ", *dir_->saved(), " is kept.");
}

void Leader::print_summary(int stop_signal) const {
  const int64_t steps = state_.step - settings_.done;
  if (stop_signal != 0) {
    std::cout << "stopped at step " << state_.step << " of " << settings_.steps
              << ": the same command resumes\n";
    return;
  }
  if (steps > 0) {
    std::cout << counted(steps, "step") << " in " << format_number(log_->seconds()) << " s, "
              << format_number(static_cast<double>(steps * settings_.batch_size) / log_->seconds())
              << " rows/s\n";
  } else {
    std::cout << "nothing is left to do: raise --steps to go on\n";
  }
}

}  // namespace pplaunch
