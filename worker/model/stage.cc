#include "worker/model/stage.h"

#include "worker/base/error.h"
#include "worker/model/fixed_weights.h"

namespace pplaunch {
namespace {

// Takes stored values to a device. Tied weights are copied once, and keep their strides.
class Mover {
 public:
  explicit Mover(c10::Device device) : device_(device) {}

  c10::IValue move(const Value& value, c10::IValue content) {
    if (content.isDevice()) return device_;
    if (device_.is_cpu() || !content.isTensor() || value.stays_on_host) return content;
    const at::Tensor& tensor = content.toTensor();
    if (!tensor.defined() || tensor.device() == device_) return content;
    const Shape shape = shape_of(tensor);
    if (!value.block || shape.dtype == nullptr) return tensor.to(device_);

    const Sizes strides = tensor.strides().vec();
    const uint64_t span = storage_bytes(shape, strides, 0).value();
    const auto [copy, is_new] = copies_.try_emplace({*value.block, span});
    if (is_new) {
      const Shape bytes{dtype_from_safetensors("U8"), {static_cast<int64_t>(span)}};
      copy->second = bytes_of(tensor_over(bytes_of(tensor, span), bytes, {1}).to(device_), span);
    }
    return tensor_over(copy->second, shape, strides);
  }

 private:
  c10::Device device_;
  std::map<std::pair<size_t, uint64_t>, Buffer> copies_;
};

// A graph asks for a view wherever one was possible at capture. Another device's attention or
// convolution may lay its result out so that it is not. Then a copy has to stand in.
Kernel copying_if_need_be(Kernel view) {
  return [view = std::move(view), must_copy = false](Stack& stack) mutable {
    if (!must_copy) {
      try {
        Stack attempt = stack;
        view(attempt);
        return stack.swap(attempt);
      } catch (const c10::Error&) {
        must_copy = true;
      }
    }
    stack.front() = stack.front().toTensor().contiguous();
    view(stack);
  };
}

}  // namespace

Stage::Stage(const Model& model, const Cuts& cuts, size_t begin, size_t end,
             std::vector<ValueId> in, std::vector<ValueId> out, size_t later_stages)
    : in_(std::move(in)), out_(std::move(out)), slots_(model.graph.values.size()) {
  const auto is_stored = [&](ValueId id) { return model.graph.values[id].stored; };
  Mover mover(model.device);
  const auto load = [&](ValueId id) {
    if (is_stored(id) && slots_[id].isNone()) {
      slots_[id] = mover.move(model.graph.values[id], model.stored.at(id)());
    }
  };
  FixedWeights fixed_weights(model, cuts, begin, end, later_stages);
  for (size_t i = begin; i < end; ++i) {
    Call call{model.graph.steps[i], model.kernels[i]};
    const bool is_view = call.step.op == "aten::view" || call.step.op == "aten::_unsafe_view";
    if (is_view && !cuts.is_written_after(call.step.inputs.at(0), i)) {
      call.kernel = copying_if_need_be(std::move(call.kernel));
    }
    std::ranges::for_each(call.step.inputs, load);
    call.kernel = fixed_weights.improve(call.step, std::move(call.kernel), slots_);
    for (const auto* ids : {&call.step.inputs, &call.step.outputs}) {
      for (const ValueId id : *ids) {
        if (!is_stored(id) && cuts.last_use(id) == i) call.dead_after.push_back(id);
      }
    }
    calls_.push_back(std::move(call));
  }
  std::ranges::for_each(out_, load);
  for (const auto* ids : {&in_, &out_}) {
    std::ranges::remove_copy_if(*ids, std::back_inserter(dead_at_end_), is_stored);
  }
}

Stage::Stage(const Model& model, const Cuts& cuts, size_t begin, size_t end, size_t later_stages)
    : Stage(model, cuts, begin, end, cuts.live(begin),
            end == model.graph.steps.size() ? output_values(model.graph) : cuts.live(end),
            later_stages) {}

Stack Stage::run(Stack values, const std::function<void()>& between_steps) {
  if (values.size() != in_.size()) {
    throw Error("a stage that takes ", in_.size(), " values was given ", values.size());
  }
  for (size_t i = 0; i < in_.size(); ++i) slots_[in_[i]] = std::move(values[i]);

  Stack& stack = values;
  for (const Call& call : calls_) {
    if (between_steps) between_steps();
    stack.clear();
    for (const ValueId id : call.step.inputs) stack.push_back(slots_[id]);
    try {
      call.kernel(stack);
      if (stack.size() != call.step.outputs.size()) {
        throw Error("it gave ", stack.size(), " results, not ", call.step.outputs.size());
      }
    } catch (const std::exception& error) {
      fail(call.step, error);
    }
    for (size_t i = 0; i < stack.size(); ++i) slots_[call.step.outputs[i]] = std::move(stack[i]);
    for (const ValueId id : call.dead_after) slots_[id] = {};
  }

  stack.clear();
  for (const ValueId id : out_) stack.push_back(slots_[id]);
  for (const ValueId id : dead_at_end_) slots_[id] = {};
  return values;
}

void Stage::fail(const Step& step, const std::exception& error) const {
  std::vector<std::string> operands;
  for (const ValueId id : step.inputs) {
    if (!slots_[id].isTensor() || !slots_[id].toTensor().defined()) continue;
    const Shape shape = shape_of(slots_[id].toTensor());
    if (shape.dtype != nullptr) operands.push_back(shape.text());
  }
  throw Error(step.op, step.module.empty() ? "" : " in ", step.module, " failed",
              operands.empty() ? "" : " on ", join_some(operands, 4), ": ", plain_message(error));
}

std::vector<ValueId> output_values(const Graph& graph) {
  std::vector<ValueId> ids;
  ids.reserve(graph.outputs.size());
  for (const Output& output : graph.outputs) ids.push_back(output.value);
  return ids;
}

}  // namespace pplaunch
