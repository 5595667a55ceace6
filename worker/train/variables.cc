#include "worker/train/variables.h"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>

#include "worker/base/error.h"

namespace pplaunch {
namespace {

// torch.optim.AdamW's defaults.
constexpr double kBeta1 = 0.9;
constexpr double kBeta2 = 0.999;
constexpr double kWeightDecay = 0.01;
constexpr double kEpsilon = 1e-8;

// For each block of weight data, the stages that use it, ascending.
std::vector<std::vector<size_t>> holders_of(const Graph& graph, const Bounds& bounds) {
  std::vector<std::vector<size_t>> holders(graph.blocks.size());
  for (size_t stage = 0; stage + 1 < bounds.size(); ++stage) {
    for (size_t step = bounds[stage]; step < bounds[stage + 1]; ++step) {
      for (const ValueId id : graph.steps[step].inputs) {
        const auto& block = graph.values[id].block;
        if (!block || (!holders[*block].empty() && holders[*block].back() == stage)) continue;
        holders[*block].push_back(stage);
      }
    }
  }
  return holders;
}

// The kernels walk a parameter and its gradient as flat arrays.
at::Tensor laid_out_as(const at::Tensor& parameter, const at::Tensor& gradient) {
  if (gradient.strides() == parameter.strides()) return gradient;
  return at::empty_like(parameter).copy_(gradient);
}

}  // namespace

Variables::Variables(Model& model, const Cuts& cuts, const Bounds& bounds, Rank& rank,
                     const Settings& settings)
    : rank_(rank), optimizer_(settings.optimizer), learning_rate_(settings.learning_rate) {
  const Graph& graph = model.graph;
  const auto holders = holders_of(graph, bounds);
  std::map<size_t, size_t> by_block;
  for (const Weight& weight : model.weights) {
    const Value& value = graph.values[weight.value];
    const size_t block = value.block.value();
    const bool is_trained = weight.role == Weight::Role::kTrained;
    if (holders[block].empty() || graph.blocks[block] == 0) continue;
    if (!is_trained && !cuts.is_written(weight.value)) continue;

    const auto [entry, is_new] = by_block.try_emplace(block, all_.size());
    if (is_new) {
      all_.push_back({.name = value.name,
                      .shape = weight.shape,
                      .is_trained = is_trained,
                      .arc = Arc::over(holders[block], rank.stages())});
    }
    Variable& variable = all_[entry->second];
    variable.values.push_back(weight.value);
    if (std::ranges::count(holders[block], rank.index()) == 0) continue;
    if (is_new) {
      variable.tensor = model.stored.at(weight.value)().toTensor().to(
          model.device, scalar_type(*weight.shape.dtype), /*non_blocking=*/false, /*copy=*/true);
      variable.tensor.requires_grad_(is_trained);
    }
    model.stored[weight.value] = [tensor = variable.tensor] { return tensor; };
  }

  for (Variable& variable : all_) {
    if (optimizer_ != Optimizer::kAdamW || !variable.is_trained || !owns(variable)) continue;
    variable.state = {
        {"exp_avg", at::zeros_like(variable.tensor)},
        {"exp_avg_sq", at::zeros_like(variable.tensor)},
        {"step", at::zeros({}, c10::TensorOptions(c10::kFloat).device(model.device))}};
  }
}

bool Variables::is_on_arc(const Variable& variable) const {
  return variable.arc.start != variable.arc.owner && variable.arc.contains(rank_.index());
}

void Variables::send(Ring& ring, const at::Tensor& tensor) const {
  ring.send(rank_.device.pack({tensor}));
}

at::Tensor Variables::receive(Ring& ring) const {
  const at::Tensor tensor = rank_.device.unpack(ring.receive()).at(0).toTensor();
  // Between the last stage and the first, it arrives on the host.
  return tensor.defined() ? tensor.to(rank_.device.torch()) : tensor;
}

void Variables::separate_gradients() {
  for (const Variable& variable : all_) {
    if (!variable.tensor.defined() || !variable.tensor.grad().defined()) continue;
    at::Tensor& gradient = variable.tensor.mutable_grad();
    if (gradient.layout() != at::kStrided) gradient = gradient.to_dense();
    if (gradient.storage().use_count() > 1) gradient = gradient.clone();
  }
}

double Variables::sum_gradients() {
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> norms;
  for (Variable& variable : all_) {
    if (!variable.is_trained) continue;
    // Undefined where the loss does not depend on this stage's copy.
    at::Tensor sum;
    if (variable.tensor.defined()) sum = std::exchange(variable.tensor.mutable_grad(), {});
    if (is_on_arc(variable) && variable.arc.start != rank_.index()) {
      const at::Tensor earlier = receive(*rank_.ring());
      if (earlier.defined()) sum = sum.defined() ? sum.add_(earlier) : earlier;
    }
    if (is_on_arc(variable) && !owns(variable)) send(*rank_.ring(), sum);
    if (!owns(variable) || !sum.defined()) continue;
    variable.tensor.mutable_grad() = laid_out_as(variable.tensor, sum);
    const c10::ScalarType precision = c10::promoteTypes(sum.scalar_type(), c10::kFloat);
    norms.push_back(at::linalg_vector_norm(sum, 2, {}, false, precision).to(c10::kDouble));
  }
  return norms.empty() ? 0 : at::stack(norms).square().sum().item().toDouble();
}

void Variables::update(double gradient_scale) {
  const c10::NoGradGuard no_grad;
  const auto optimize_the_rest = [&] {
    for (Variable& variable : all_) {
      if (owns(variable)) optimize(variable, gradient_scale);
    }
  };
  // Tied weights come first, so that they travel while the others are updated. Nothing writes to
  // one again before the next tally, for which every stage must have received it.
  for (Variable& variable : all_) {
    if (!is_on_arc(variable)) continue;
    if (owns(variable)) {
      optimize(variable, gradient_scale);
      send(*rank_.back(), variable.tensor.detach());
      continue;
    }
    optimize_the_rest();
    const at::Tensor value = receive(*rank_.back());
    if (variable.arc.start != rank_.index()) send(*rank_.back(), value);
    if (variable.tensor.defined()) variable.tensor.copy_(value);
  }
  optimize_the_rest();
}

// It uses the gradient up. As in PyTorch, a parameter without one is left alone, and its steps are
// not counted.
void Variables::optimize(Variable& variable, double gradient_scale) const {
  if (!variable.is_trained) return;
  const at::Tensor gradient = std::exchange(variable.tensor.mutable_grad(), {});
  if (!gradient.defined()) return;
  if (gradient_scale != 1) gradient.mul_(gradient_scale);
  if (optimizer_ == Optimizer::kSgd) {
    variable.tensor.add_(gradient, -learning_rate_);
    return;
  }
  const auto& state = variable.state;
  at::_fused_adamw_(variable.tensor, gradient, state.at("exp_avg"), state.at("exp_avg_sq"), {},
                    state.at("step").add_(1), learning_rate_, kBeta1, kBeta2, kWeightDecay,
                    kEpsilon, /*amsgrad=*/false, /*maximize=*/false);
}

}  // namespace pplaunch
