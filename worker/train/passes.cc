#include "worker/train/passes.h"

#include <ATen/Context.h>
#include <ATen/ops/full_like.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/autograd.h>

#include "worker/base/error.h"

namespace pplaunch {
namespace {

// SplitMix64. Resuming a checkpoint bit for bit depends on its staying as it is.
uint64_t mix(uint64_t seed, uint64_t number) {
  uint64_t bits = seed + (number + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

at::Tensor dense(const at::Tensor& gradient) {
  return gradient.defined() ? gradient.to_dense() : gradient;
}

const Model& with_seeding(Model& model, const std::shared_ptr<uint64_t>& pass_seed) {
  at::Generator generator = at::globalContext().defaultGenerator(model.device);
  for (size_t place = 0; place < model.kernels.size(); ++place) {
    model.kernels[place] = [=, kernel = std::move(model.kernels[place])](Stack& stack) mutable {
      generator.set_current_seed(mix(*pass_seed, place));
      kernel(stack);
    };
  }
  return model;
}

}  // namespace

Passes::Passes(Model& model, const Cuts& cuts, const Bounds& bounds, size_t index,
               const Settings& settings, Variables& variables, Feed feed)
    : stage_(with_seeding(model, pass_seed_), cuts, bounds.at(index), bounds.at(index + 1)),
      is_first_(index == 0),
      is_last_(index + 2 == bounds.size()),
      batching_{.rows = settings.batch_size, .count = settings.micro_batches},
      seed_(static_cast<uint64_t>(settings.seed)),
      variables_(variables),
      feed_(std::move(feed)) {
  for (const ValueId id : stage_.in()) {
    is_written_.push_back(!is_first_ && cuts.is_written_after(id, bounds[index] - 1));
  }
  // One GPU leaves the engine's own threads nothing to overlap.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

void Passes::begin_step(int64_t step) {
  step_ = step;
  loss_ = 0;
}

double Passes::share_of(int64_t micro_batch) const {
  return static_cast<double>(batching_.at(micro_batch).rows) / static_cast<double>(batching_.rows);
}

Stack Passes::feed(int64_t micro_batch) {
  return feed_(stage_.in(), micro_batch);
}

// Between stages, a last value lists the places of those that need a gradient.
Stack Passes::forward(int64_t micro_batch, Stack values, const BetweenSteps& between_steps) {
  Live& live = live_[micro_batch];
  if (!is_first_) {
    const std::vector<int64_t> places = values.back().toIntVector();
    values.pop_back();
    for (const size_t place : places) {
      const at::Tensor& leaf = live.leaves.emplace_back(values.at(place).toTensor());
      leaf.requires_grad_(true);
      // Autograd lets nothing write to a leaf.
      if (is_written_.at(place)) values[place] = leaf.clone();
    }
  }

  *pass_seed_ = mix(mix(seed_, static_cast<uint64_t>(step_)), static_cast<uint64_t>(micro_batch));
  values = stage_.run(std::move(values), between_steps);

  std::vector<int64_t> places;
  for (size_t place = 0; place < values.size(); ++place) {
    if (!values[place].isTensor()) continue;
    const at::Tensor tensor = values[place].toTensor();
    if (!tensor.defined() || !tensor.requires_grad()) continue;
    values[place] = tensor.detach();
    // A view that was made under no_grad claims to need a gradient, and has nowhere to pass it.
    if (!torch::autograd::impl::gradient_edge(tensor).is_valid()) continue;
    live.roots.push_back(tensor);
    places.push_back(static_cast<int64_t>(place));
  }
  if (is_last_ && live.roots.empty()) {
    throw InputError("the loss depends on no parameter that needs a gradient. Look for a detach() ",
                     "or no_grad() on its way, and export the model again.");
  }
  if (!is_last_) values.emplace_back(places);
  return values;
}

void Passes::collect(int64_t micro_batch, Stack results) {
  loss_ += share_of(micro_batch) * results.at(0).toTensor().item().toDouble();
}

Stack Passes::backward(int64_t micro_batch, Stack gradients) {
  const Live live = std::move(live_.extract(micro_batch).mapped());
  if (is_last_) gradients = {at::full_like(live.roots.at(0), share_of(micro_batch))};
  std::vector<at::Tensor> roots;
  std::vector<at::Tensor> seeds;
  for (size_t i = 0; i < live.roots.size(); ++i) {
    // Undefined where the loss does not depend on the value.
    if (!gradients.at(i).toTensor().defined()) continue;
    roots.push_back(live.roots[i]);
    seeds.push_back(gradients[i].toTensor());
  }
  try {
    if (!roots.empty()) torch::autograd::backward(roots, seeds);
  } catch (const c10::Error& error) {
    const std::string cause = plain_message(error);
    throw Error("the backward pass failed: ", cause.substr(0, cause.find(". Hint: ")));
  }
  gradients.clear();
  variables_.separate_gradients();
  for (const at::Tensor& leaf : live.leaves) gradients.emplace_back(dense(leaf.grad()));
  return gradients;
}

}  // namespace pplaunch
