#include "worker/train/trainable.h"

#include <ranges>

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

// Without running statistics, batch norm writes to nothing, whatever its mode.
bool is_stateless_batch_norm(const Model& model, const Step& step) {
  const auto is_buffer = [&](ValueId id) {
    const auto weight = std::ranges::find(model.weights, id, &Weight::value);
    return weight != model.weights.end() && weight->role >= Weight::Role::kBuffer;
  };
  return step.op.find("batch_norm") != std::string::npos &&
         std::ranges::none_of(step.inputs, is_buffer);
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

bool overlap(const Graph& graph, const Weight& one, const Weight& other) {
  const auto end = [&](const Weight& weight) {
    return weight.first_byte + graph.blocks[*graph.values[weight.value].block];
  };
  return std::max(one.first_byte, other.first_byte) < std::min(end(one), end(other));
}

bool are_tied(const Weight& one, const Weight& other) {
  return one.first_byte == other.first_byte && one.role == other.role && one.shape == other.shape &&
         one.strides == other.strides;
}

// Tied names are one tensor. Anything else that shares a parameter's memory would not follow it.
void check_parameters(const Model& model, const std::string& path) {
  const Graph& graph = model.graph;
  std::multimap<std::string_view, const Weight*> trained;  // by record
  for (const Weight& weight : model.weights) {
    const Value& value = graph.values[weight.value];
    if (weight.role != Weight::Role::kTrained || graph.blocks[*value.block] == 0) continue;
    if (!is_floating(weight.shape)) {
      throw InputError("the parameter ", value.name, " is ", weight.shape.dtype->name,
                       ", and only real floating-point ones can be trained. Freeze it, or store ",
                       "it with torch.view_as_real.");
    }
    trained.emplace(weight.record, &weight);
  }
  if (trained.empty()) {
    throw InputError(path, " has no parameter that needs a gradient. Call requires_grad_() on ",
                     "those to train, and export the model again.");
  }
  for (const Weight& weight : model.weights) {
    const auto [first, last] = trained.equal_range(weight.record);
    for (const auto& [record, other] : std::ranges::subrange(first, last)) {
      if (!overlap(graph, weight, *other) || are_tied(weight, *other)) continue;
      throw InputError(graph.values[weight.value].name, " shares its memory with the parameter ",
                       graph.values[other->value].name, ", but is another tensor. Use that ",
                       "parameter in both places, or give each its own memory with clone().");
    }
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

void keep_only_loss(Model& model) {
  model.graph.outputs.resize(1);
}

std::string how_rows_mix(const Model& model) {
  const Graph& graph = model.graph;
  for (const Step& step : graph.steps) {
    if (is_stateless_batch_norm(model, step)) {
      return cat(step.module.empty() ? "the model" : step.module, " normalises over the batch");
    }
  }
  const auto state = Cuts(graph).state();
  return state ? cat("the model updates ", graph.values[*state].name, " as it runs") : "";
}

}  // namespace pplaunch
