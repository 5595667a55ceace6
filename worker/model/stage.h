// Runs a slice of a model's steps. It holds what it needs, so it outlives the Model, and loads no
// weight but its own. Those go to the model's device.
#pragma once

#include <functional>
#include <vector>

#include "worker/graph/cuts.h"
#include "worker/model/model.h"

namespace pplaunch {

class Stage {
 public:
  // Steps [begin, end), taking the values `in` and giving the values `out`. The number of
  // `later_stages` decides only when it packs its weights.
  Stage(const Model& model, const Cuts& cuts, size_t begin, size_t end, std::vector<ValueId> in,
        std::vector<ValueId> out, size_t later_stages = 0);

  // One stage of a pipeline. It takes the values live at `begin`, and gives those live at `end`;
  // the last stage gives the model's outputs.
  Stage(const Model& model, const Cuts& cuts, size_t begin, size_t end, size_t later_stages = 0);

  const std::vector<ValueId>& in() const { return in_; }

  // `between_steps` may throw to abandon the run. A value is freed after its last use.
  Stack run(Stack values, const std::function<void()>& between_steps = nullptr);

 private:
  struct Call {
    Step step;
    Kernel kernel;
    std::vector<ValueId> dead_after;
  };

  [[noreturn]] void fail(const Step& step, const std::exception& error) const;

  std::vector<ValueId> in_;
  std::vector<ValueId> out_;
  std::vector<ValueId> dead_at_end_;
  std::vector<Call> calls_;
  Stack slots_;  // by ValueId
};

std::vector<ValueId> output_values(const Graph& graph);

}  // namespace pplaunch
