#include "worker/model/fixed_matrix.h"

#include <climits>

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>

#include "worker/base/environment.h"
#include "worker/base/error.h"
#include "worker/base/file.h"
#include "worker/base/pages.h"

namespace pplaunch {
namespace {

// Packing costs about what it saves in this many products, so a short run never pays for it.
constexpr int kProductsBeforePacking = 8;
// oneDNN keeps about 600 kB of code for each shape. It gets any number of rows that decoding has,
// but few of the larger ones, of which prompts have no end.
constexpr int kFewRows = 32;
constexpr size_t kLargeRowCounts = 4;

const std::optional<c10::OperatorHandle>& onednn_linear() {
  static const auto kOperator =
      c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""});
  return kOperator;
}

// MKL has its best kernels, and a packed layout, only for Intel's processors.
Matmul quickest_here() {
#ifdef __x86_64__
  if (__builtin_cpu_is("intel")) {
    if (PackedMatrix::is_available()) return Matmul::kPacked;
  } else if (__builtin_cpu_supports("avx512f") && onednn_linear()) {
    return Matmul::kOneDnn;
  }
#endif
  return Matmul::kTorch;
}

}  // namespace

Matmul choose_matmul() {
  const auto setting = variable("PPLAUNCH_WORKER_MATMUL");
  if (!setting) return quickest_here();
  if (*setting == "torch") return Matmul::kTorch;
  if (*setting != "packed" && *setting != "onednn") {
    throw InputError("PPLAUNCH_WORKER_MATMUL must be torch, packed or onednn, but is ", *setting,
                     ".");
  }
  const bool packs = *setting == "packed";
  if (packs ? !PackedMatrix::is_available() : !onednn_linear()) {
    throw InputError("PPLAUNCH_WORKER_MATMUL is ", *setting, ", but this torch was built without ",
                     packs ? "MKL" : "oneDNN", ". Unset it.");
  }
  return packs ? Matmul::kPacked : Matmul::kOneDnn;
}

FixedMatrix::FixedMatrix(Matmul method, const at::Tensor& weight, bool transposes, Buffer mapping,
                         bool is_looked_up, size_t later_stages)
    : method_(method),
      by_columns_(transposes ? weight : weight.t()),
      mapping_(std::move(mapping)),
      is_looked_up_(is_looked_up),
      // Each stage is one micro-batch ahead of the next. So all pack at the same time, and the
      // pipeline waits once.
      products_before_packing_(kProductsBeforePacking + static_cast<int64_t>(later_stages)) {}

std::optional<at::Tensor> FixedMatrix::multiply(const at::Tensor& left, const at::Tensor& bias) {
  const int64_t columns = by_columns_.size(0);
  const int64_t inner = by_columns_.size(1);
  const int64_t rows = left.numel() / inner;
  if (left.size(-1) != inner || rows == 0 || rows > INT_MAX / columns) return std::nullopt;
  if (bias.defined() && (bias.dim() != 1 || bias.size(0) != columns || !bias.is_contiguous())) {
    return std::nullopt;
  }
  // One row reads the weight once and in order, whatever the kernel.
  if (rows == 1 && !packed_) return std::nullopt;
  return method_ == Matmul::kPacked ? by_packed(left, static_cast<int>(rows), bias)
                                    : by_onednn(left, static_cast<int>(rows), bias);
}

std::optional<at::Tensor> FixedMatrix::by_packed(const at::Tensor& left, int rows,
                                                 const at::Tensor& bias) {
  if (products_before_packing_-- == 0) pack();
  if (!packed_) return std::nullopt;
  Sizes sizes = left.sizes().vec();
  sizes.back() = by_columns_.size(0);
  at::Tensor result = at::empty(sizes, at::kFloat);
  packed_->multiply(left.contiguous().const_data_ptr<float>(), rows,
                    bias.defined() ? bias.const_data_ptr<float>() : nullptr,
                    result.mutable_data_ptr<float>());
  if (is_looked_up_) drop_pages(mapping_);
  return result;
}

// The kernel can take back a file's pages, but not a copy's.
void FixedMatrix::pack() {
  if (!can_spare(by_columns_.nbytes())) return;
  const MatrixView view{by_columns_.const_data_ptr<float>(), static_cast<int>(by_columns_.size(1)),
                        static_cast<int>(by_columns_.size(0)), by_columns_.is_contiguous()};
  packed_.emplace(view, [&] { drop_pages(mapping_); });
}

std::optional<at::Tensor> FixedMatrix::by_onednn(const at::Tensor& left, int rows,
                                                 const at::Tensor& bias) {
  if (rows > kFewRows) {
    if (large_row_counts_.size() < kLargeRowCounts) large_row_counts_.insert(rows);
    if (!large_row_counts_.contains(rows)) return std::nullopt;
  }
  std::vector<c10::IValue> stack{left,
                                 by_columns_,
                                 bias.defined() ? bias : c10::IValue(),
                                 /*activation=*/"none",
                                 /*its numbers=*/c10::List<std::optional<at::Scalar>>(),
                                 /*its algorithm=*/""};
  onednn_linear().value().callBoxed(stack);
  return stack.at(0).toTensor();
}

}  // namespace pplaunch
