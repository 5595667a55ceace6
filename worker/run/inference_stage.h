// One rank's part of an inference pipeline.
#pragma once

#include <functional>

#include "worker/graph/planner.h"
#include "worker/model/stage.h"

namespace pplaunch {

class InferenceStage {
 public:
  InferenceStage(const Model& model, const Cuts& cuts, const Bounds& bounds, size_t index);

  const std::vector<ValueId>& in() const { return stage_.in(); }

  // Gives the values that the next stage takes. The last stage gives the model's outputs instead:
  // a name, then a contiguous tensor, for each.
  Stack run(Stack values, const std::function<void()>& between_steps);

 private:
  Stage stage_;
  bool is_last_;
  bool has_state_;
  std::vector<Output> outputs_;
};

}  // namespace pplaunch
