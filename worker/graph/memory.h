// Estimates of how much of a GPU's memory a stage takes, in bytes.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "worker/graph/cuts.h"
#include "worker/graph/graph.h"

namespace pplaunch {

struct Room {
  // What each stage may take. Empty on CPUs, where weights stay in their file.
  std::vector<double> stages;
  // What a stage could take if it had the smallest of the GPUs to itself.
  double whole_gpu = std::numeric_limits<double>::infinity();
  int64_t micro_batches = 1;  // in the whole run
};

// Rank 0 lets no more micro-batches than this into the pipeline.
int64_t most_in_flight(size_t stages);

// The tensors of micro-batches, as opposed to the weights.
class Activations {
 public:
  Activations(const Graph& graph, const Cuts& cuts, const Shapes& shapes, size_t stages,
              int64_t micro_batches);

  // What exists while the step runs.
  double during(size_t step) const { return during_.at(step); }

  // What waits to enter a stage of steps [begin, end), what is leaving it, and what it keeps.
  double queued(size_t begin, size_t end) const;

 private:
  const Cuts& cuts_;
  std::vector<double> during_;
  std::vector<double> crossing_;  // by position
  double waiting_;                // how many micro-batches can be waiting for one stage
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
