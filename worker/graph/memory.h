// Estimates of how much of a GPU's memory a stage takes, in bytes.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "worker/graph/cuts.h"
#include "worker/graph/graph.h"

namespace pplaunch {

// What training adds to a stage.
struct TrainingLoad {
  int weight_copies = 1;   // the weights themselves, gradients, and the optimizer's state
  bool holds_all = false;  // whether every forward comes before the first backward
};

struct Room {
  // What each stage may take. Empty on CPUs, where weights stay in their file.
  std::vector<double> stages;
  // What a stage could take if it had the smallest of the GPUs to itself.
  double whole_gpu = std::numeric_limits<double>::infinity();
  int64_t micro_batches = 1;  // in the whole run, or in one step of training
  std::optional<TrainingLoad> training;
};

// Rank 0 lets no more micro-batches than this into the pipeline.
int64_t most_in_flight(size_t stages);

// The tensors of micro-batches, as opposed to the weights.
class Activations {
 public:
  Activations(const Graph& graph, const Cuts& cuts, const Shapes& shapes, size_t stages,
              int64_t micro_batches, std::optional<TrainingLoad> training = std::nullopt);

  bool is_training() const { return training_.has_value(); }
  // The memory that this many bytes of weights take, with what training keeps for them.
  double with_state(double weights) const;

  // What exists while the step runs.
  double during(size_t step) const { return during_.at(step); }

  // What waits to enter a stage of steps [begin, end), what is leaving it, and what it keeps.
  double queued(size_t begin, size_t end) const;

 private:
  const Cuts& cuts_;
  std::optional<TrainingLoad> training_;
  std::vector<double> during_;
  std::vector<double> saved_before_;  // by position: what the steps so far keep for backward passes
  std::vector<double> crossing_;      // by position
  double waiting_;                    // how many micro-batches can be waiting for one stage
};

// Sums the weights of steps one by one. Tied ones count once.
class WeightCounter {
 public:
  explicit WeightCounter(const Graph& graph) : graph_(graph), seen_(graph.blocks.size()) {}

  void add(const Step& step);
  double bytes() const { return bytes_; }

 private:
  const Graph& graph_;
  std::vector<bool> seen_;
  double bytes_ = 0;
};

// Each is for steps [begin, end).
double weight_bytes(const Graph& graph, size_t begin, size_t end);
double stage_bytes(const Graph& graph, const Activations& activations, size_t begin, size_t end);

}  // namespace pplaunch
