#include "worker/train/trainable.h"

#include "worker/base/error.h"
#include "worker/graph/cuts.h"

namespace pplaunch {
namespace {

constexpr std::string_view kRemedy =
    "For a Hugging Face model, run `pplaunch export NAME -o model.pt2 --task train`. For your own, "
    "export a module whose forward() takes the labels too, and returns the mean loss first.";

bool is_floating(const Shape& shape) {
  return c10::isFloatingType(scalar_type(*shape.dtype));
}

bool normalises(const Step& step, std::string_view over) {
  return step.op.find(cat(over, "_norm")) != std::string::npos;
}

std::vector<ValueId> buffers_of(const Model& model, const Step& step) {
  std::vector<ValueId> buffers;
  for (const ValueId id : step.inputs) {
    const auto weight = std::ranges::find(model.weights, id, &Weight::value);
    if (weight != model.weights.end() && weight->role >= Weight::Role::kBuffer) {
      buffers.push_back(id);
    }
  }
  return buffers;
}

void check_loss(const Model& model, const std::string& path) {
  const Graph& graph = model.graph;
  if (graph.outputs.empty()) throw InputError(path, " returns nothing, so no loss. ", kRemedy);
  const Output& first = graph.outputs.front();
  const auto shape = model.infer(model, model.example_shapes.value()).values.at(first.value);
  if (shape && shape->sizes.empty() && is_floating(*shape)) return;
  throw InputError(path, " cannot be trained: its first output, ", output_name(first.path), ", is ",
                   shape ? shape->text() : "not a tensor of a known shape",
                   ", and must be a scalar loss. ", kRemedy);
}

// Tied names are one tensor. Anything else that shares a parameter's memory would not follow it.
void check_parameters(const Model& model, const std::string& path) {
  const Graph& graph = model.graph;
  std::map<size_t, const Weight*> trained;
  for (const Weight& weight : model.weights) {
    const Value& value = graph.values[weight.value];
    if (weight.role != Weight::Role::kTrained || graph.blocks[*value.block] == 0) continue;
    if (!is_floating(weight.shape)) {
      throw InputError("the parameter ", value.name, " is ", weight.shape.dtype->name,
                       ", and only real floating-point ones can be trained. Freeze it, or store ",
                       "it with torch.view_as_real.");
    }
    trained.try_emplace(*value.block, &weight);
  }
  if (trained.empty()) {
    throw InputError(path, " has no parameter that needs a gradient. Call requires_grad_() on ",
                     "those to train, and export the model again.");
  }
  for (const Weight& weight : model.weights) {
    const auto found = trained.find(*graph.values[weight.value].block);
    if (found == trained.end()) continue;
    const Weight& other = *found->second;
    if (weight.role == other.role && weight.shape == other.shape && weight.strides == other.strides)
      continue;
    throw InputError(graph.values[weight.value].name, " shares its memory with the parameter ",
                     graph.values[other.value].name, ", but is another tensor. Use that parameter ",
                     "in both places, or give each its own memory with clone().");
  }
}

}  // namespace

void check_trainable(const Model& model, const std::string& path) {
  if (model.format == "TorchScript") {
    throw InputError(path, " is a TorchScript file, which may have lost the model's no_grad ",
                     "regions, so it is not trained. ", kRemedy);
  }
  if (!model.manifest.task.empty() && model.manifest.task != "train") {
    throw InputError(path, " was exported with --task ", model.manifest.task,
                     ", without gradients. Export it again with --task train.");
  }
  check_loss(model, path);
  check_parameters(model, path);
}

void ready_for_training(Model& model) {
  model.graph.outputs.resize(1);
  // In training mode these update their running statistics. In any other, this only costs cuts.
  for (Step& step : model.graph.steps) {
    if (!normalises(step, "batch") && !normalises(step, "instance")) continue;
    for (const ValueId id : buffers_of(model, step)) step.writes.push_back(id);
  }
}

std::string how_rows_mix(const Model& model) {
  const Graph& graph = model.graph;
  for (const Step& step : graph.steps) {
    if (normalises(step, "batch") && buffers_of(model, step).empty()) {
      return cat(step.module.empty() ? "the model" : step.module, " normalises over the batch");
    }
  }
  // Batch norm in training mode shows here, since it counts its batches.
  const auto state = Cuts(graph).state();
  return state ? cat("the model updates ", graph.values[*state].name, " as it runs") : "";
}

}  // namespace pplaunch
