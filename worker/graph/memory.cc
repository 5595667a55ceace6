#include "worker/graph/memory.h"

#include <algorithm>

#include "worker/graph/cost.h"

namespace pplaunch {
namespace {

// In flight beyond one for each stage, so that transfers overlap with compute.
constexpr int64_t kSpareMicroBatches = 2;

// These may alias, but are there because they copy.
bool may_copy(const Step& step) {
  return step.op == "aten::to" || step.op == "aten::contiguous" || step.op == "aten::dropout";
}

// The shapes, less those of views of weights, which take no memory of their own.
Shapes without_weight_views(const Graph& graph, Shapes shapes) {
  std::vector<bool> is_view(graph.values.size());
  const auto is_weight = [&](ValueId id) { return graph.values[id].stored || is_view[id]; };
  for (const Step& step : graph.steps) {
    if (may_copy(step) || step.aliases.empty() || !is_weight(step.aliases.front().first)) continue;
    for (const ValueId id : step.outputs) {
      is_view[id] = true;
      shapes.values.at(id).reset();
    }
  }
  return shapes;
}

}  // namespace

int64_t most_in_flight(size_t stages) {
  return static_cast<int64_t>(stages) + kSpareMicroBatches;
}

Activations::Activations(const Graph& graph, const Cuts& cuts, const Shapes& shapes, size_t stages,
                         int64_t micro_batches, std::optional<TrainingLoad> training)
    : cuts_(cuts),
      training_(training),
      saved_before_(graph.steps.size() + 1),
      waiting_(stages == 1
                   ? 0
                   : static_cast<double>(std::min(micro_batches, most_in_flight(stages)) - 1)) {
  const Shapes own = without_weight_views(graph, shapes);
  for (size_t i = 0; i < graph.steps.size(); ++i) {
    during_.push_back(bytes_in(cuts.live(i), own) + bytes_in(graph.steps[i].outputs, own));
    // The first stage reads its input when it is ready for it.
    crossing_.push_back(i == 0 ? 0 : bytes_in(cuts.live(i), shapes));
  }
  crossing_.push_back(bytes_in(cuts.live(graph.steps.size()), shapes));
  if (!training) return;

  // At worst autograd keeps every result, and on every stage for as long as on the first.
  const auto live = static_cast<double>(
      training->holds_all ? micro_batches : std::min(micro_batches, static_cast<int64_t>(stages)));
  for (size_t i = 0; i < graph.steps.size(); ++i) {
    const Step& step = graph.steps[i];
    const bool is_new = step.aliases.empty() || may_copy(step);
    saved_before_[i + 1] = saved_before_[i] + (is_new ? live * bytes_in(step.outputs, own) : 0);
    // A weight's gradient is made in full, and then added to the sum.
    during_[i] += weight_bytes(graph, i, i + 1);
  }
}

double Activations::with_state(double weights) const {
  return training_ ? training_->weight_copies * weights : weights;
}

double Activations::queued(size_t begin, size_t end) const {
  return waiting_ * crossing_.at(begin) + std::min(waiting_, 1.0) * crossing_.at(end) +
         cuts_.resident_bytes(begin, end) + saved_before_.at(end) - saved_before_.at(begin);
}

void WeightCounter::add(const Step& step) {
  for (const ValueId id : step.inputs) {
    const auto& block = graph_.values[id].block;
    if (!block || seen_[*block]) continue;
    seen_[*block] = true;
    bytes_ += static_cast<double>(graph_.blocks[*block]);
  }
}

double weight_bytes(const Graph& graph, size_t begin, size_t end) {
  WeightCounter weights(graph);
  for (size_t step = begin; step < end; ++step) weights.add(graph.steps[step]);
  return weights.bytes();
}

double stage_bytes(const Graph& graph, const Activations& activations, size_t begin, size_t end) {
  double peak = 0;
  for (size_t step = begin; step < end; ++step) peak = std::max(peak, activations.during(step));
  return activations.with_state(weight_bytes(graph, begin, end)) + peak +
         activations.queued(begin, end);
}

}  // namespace pplaunch
