// Rank 0's decisions in a training run: where to start, when to save and stop, and what to say.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "worker/train/batches.h"
#include "worker/train/checkpoint_dir.h"
#include "worker/train/control.h"
#include "worker/train/step_log.h"

namespace pplaunch {

class Leader {
 public:
  // Takes the checkpoint folder, and finds where to resume. Throws InputError for a checkpoint that
  // is not this run's. `model` is the model's identity.
  Leader(const Options& options, std::string model, Batches batches, bool is_restart);

  const Settings& settings() const { return settings_; }
  const std::vector<std::string>& notes() const { return notes_; }
  const Batches& batches() const { return batches_; }
  // In the current step.
  MicroBatch rows_of(int64_t micro_batch) const;

  // When the stages are loaded.
  void start();
  // Throws Error if the loss or the gradient is not finite.
  Verdict judge(int64_t step, double loss, const Tally& tally);
  // Completes the checkpoint that the last verdict asked for, or clears it away and throws Error.
  void record(Receipts receipts);
  void print_summary(int stop_signal) const;

 private:
  using Clock = std::chrono::steady_clock;

  void resume(const Checkpoint& from);
  // Ends a message about a failure.
  std::string what_is_kept() const;

  const Options& options_;
  Batches batches_;
  Settings settings_;
  std::vector<std::string> notes_;
  Checkpoint state_;  // as it would be saved now, but for the parts
  std::optional<CheckpointDir> dir_;
  std::optional<StepLog> log_;
  Clock::time_point saved_at_;
};

}  // namespace pplaunch
