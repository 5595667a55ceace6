#include "worker/run/inference_stage.h"

#include "worker/base/error.h"

namespace pplaunch {

InferenceStage::InferenceStage(const Model& model, const Cuts& cuts, const Bounds& bounds,
                               size_t index)
    : stage_(model, cuts, bounds.at(index), bounds.at(index + 1), bounds.size() - 2 - index),
      is_last_(index + 2 == bounds.size()),
      has_state_(cuts.state().has_value()),
      outputs_(model.graph.outputs) {}

Stack InferenceStage::run(Stack values, const std::function<void()>& between_steps) {
  values = stage_.run(std::move(values), between_steps);
  if (!is_last_) return values;
  Stack named;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    for (const auto& [name, tensor] : output_tensors(values[i], outputs_[i].path)) {
      if (shape_of(tensor).dtype == nullptr) {
        throw InputError("the output ", name, " is sparse, nested or quantized. ",
                         "Make the model return a dense tensor.");
      }
      const at::Tensor plain = tensor.resolve_conj().resolve_neg().contiguous();
      named.emplace_back(name);
      // It may be a buffer that the next micro-batch overwrites while this one is being sent.
      named.emplace_back(has_state_ ? plain.clone() : plain);
    }
  }
  return named;
}

}  // namespace pplaunch
