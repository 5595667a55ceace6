#include "worker/model/fixed_weights.h"

#include <array>
#include <climits>
#include <ctime>

#include <ATen/ops/full.h>
#include <c10/core/InferenceMode.h>

#include "worker/base/file.h"

namespace pplaunch {
namespace {

// A smaller matrix stays in the core's cache, and a smaller table is not worth a system call.
constexpr size_t kSmallestMatrix = 512 << 10;
constexpr size_t kSmallestTable = 16 << 20;
// Mapping a table's rows again may take one part in this many of the stage's time.
constexpr int kLookupShare = 50;

// Where a matrix product has its operands on the stack.
struct Product {
  std::string_view op;
  size_t left = 0;
  size_t weight = 0;
  size_t bias = 0;  // past the end where there is none
  bool transposes = false;
  bool takes_any_rank = false;
};

constexpr std::array<Product, 4> kProducts{{{"aten::linear", 0, 1, 2, true, true},
                                            {"aten::matmul", 0, 1, 2, false, true},
                                            {"aten::mm", 0, 1, 2, false, false},
                                            {"aten::addmm", 1, 2, 0, false, false}}};

bool is_plain_float(const c10::IValue& value) {
  if (!value.isTensor()) return false;
  const at::Tensor& tensor = value.toTensor();
  return tensor.defined() && tensor.scalar_type() == at::kFloat && !tensor.is_nested() &&
         tensor.layout() == at::kStrided && !tensor.is_neg();
}

// The part of the model file that the value lies in, if it is a tensor of at least that size.
std::optional<Buffer> mapping_of(const c10::IValue& value, size_t least_bytes) {
  if (!value.isTensor() || !value.toTensor().has_storage()) return std::nullopt;
  const auto* buffer =
      value.toTensor().storage().data_ptr().cast_context<Buffer>(data_ptr_of({}).get_deleter());
  if (buffer == nullptr || !buffer->mapped || value.toTensor().nbytes() < least_bytes) {
    return std::nullopt;
  }
  return *buffer;
}

// A kernel may hold an alpha or a beta, or run under autocast. Numbers that only float32 and no
// scaling reproduce show whether it does.
bool is_plain_product(const Kernel& kernel, const Product& product, Stack stack) {
  constexpr float kLeft = 1009;
  constexpr float kWeight = 4001;
  constexpr float kBias = 1'000'003;
  const bool has_bias = product.bias < stack.size() && !stack[product.bias].isNone();
  stack[product.left] = at::full({1, 1}, kLeft, at::kFloat);
  stack[product.weight] = at::full({1, 1}, kWeight, at::kFloat);
  if (has_bias) stack[product.bias] = at::full({1}, kBias, at::kFloat);
  kernel(stack);
  return is_plain_float(stack.at(0)) &&
         *stack[0].toTensor().const_data_ptr<float>() == kLeft * kWeight + (has_bias ? kBias : 0);
}

bool is_dense_matrix(const c10::IValue& value) {
  if (!is_plain_float(value)) return false;
  const at::Tensor& weight = value.toTensor();
  return weight.dim() == 2 && weight.is_non_overlapping_and_dense() && weight.numel() <= INT_MAX;
}

std::optional<at::Tensor> multiply(FixedMatrix& matrix, const Product& product,
                                   const Stack& stack) {
  const bool has_bias = product.bias < stack.size() && !stack[product.bias].isNone();
  if (!is_plain_float(stack[product.left]) || (has_bias && !is_plain_float(stack[product.bias]))) {
    return std::nullopt;
  }
  const at::Tensor& left = stack[product.left].toTensor();
  if (left.dim() < 2 || (left.dim() > 2 && !product.takes_any_rank)) return std::nullopt;
  return matrix.multiply(left, has_bias ? stack[product.bias].toTensor() : at::Tensor());
}

}  // namespace

// Otherwise a stage would grow with its input, until it had seen every row of its tables.
class FixedWeights::Lookups {
 public:
  void run(const Kernel& kernel, Stack& stack, const Buffer& table) {
    const std::clock_t began = std::clock();
    kernel(stack);
    if (kLookupShare * spent_ <= began - start_) drop_pages(table);
    spent_ += std::clock() - began;
  }

 private:
  // In CPU time, which a busy machine does not stretch.
  std::clock_t start_ = std::clock();
  std::clock_t spent_ = 0;
};

FixedWeights::FixedWeights(const Model& model, const Cuts& cuts, size_t begin, size_t end,
                           size_t later_stages)
    : graph_(model.graph),
      applies_(model.device.is_cpu() && c10::InferenceMode::is_enabled() && !cuts.state() &&
               model.weights_are_as_stored),
      matmul_(choose_matmul()),
      later_stages_(later_stages),
      lookups_(std::make_shared<Lookups>()) {
  for (size_t i = begin; i < end; ++i) {
    for (const ValueId id : graph_.steps[i].inputs) {
      const auto& block = graph_.values[id].block;
      if (block)
        (graph_.steps[i].op == "aten::embedding" ? looked_up_ : read_whole_).insert(*block);
    }
  }
}

Kernel FixedWeights::improve(const Step& step, Kernel kernel, const Stack& slots) {
  if (!applies_ || !step.writes.empty()) return kernel;
  if (step.op == "aten::embedding") {
    const ValueId id = step.inputs.at(0);
    const auto& block = graph_.values[id].block;
    const auto table = mapping_of(slots[id], kSmallestTable);
    if (!table || !block || read_whole_.contains(*block)) return kernel;
    return [kernel = std::move(kernel), lookups = lookups_, table = *table](Stack& stack) {
      lookups->run(kernel, stack, table);
    };
  }

  const auto* product = std::ranges::find(kProducts, step.op, &Product::op);
  if (matmul_ == Matmul::kTorch || product == kProducts.end() ||
      step.inputs.size() <= product->weight || step.outputs.size() != 1) {
    return kernel;
  }
  Stack operands;
  for (size_t i = 0; i < step.inputs.size(); ++i) {
    if (i != product->left && !graph_.values[step.inputs[i]].stored) return kernel;
    operands.push_back(slots[step.inputs[i]]);
  }
  const c10::IValue& weight = operands[product->weight];
  const auto mapping = mapping_of(weight, kSmallestMatrix);
  if (!mapping || !is_dense_matrix(weight) || !is_plain_product(kernel, *product, operands)) {
    return kernel;
  }
  const ValueId id = step.inputs[product->weight];
  const auto& block = graph_.values[id].block;
  auto& matrix = matrices_[{id, product->transposes}];
  if (!matrix) {
    matrix =
        std::make_shared<FixedMatrix>(matmul_, weight.toTensor(), product->transposes, *mapping,
                                      block && looked_up_.contains(*block), later_stages_);
  }
  return [kernel = std::move(kernel), matrix, product](Stack& stack) {
    const auto result = multiply(*matrix, *product, stack);
    if (!result) return kernel(stack);
    stack = {*result};
  };
}

}  // namespace pplaunch
