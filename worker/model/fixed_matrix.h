// Products by one float32 weight that lies in the model file, in a quicker way than LibTorch's own.
#pragma once

#include <optional>
#include <set>

#include "worker/base/tensor.h"
#include "worker/model/packed_matrix.h"

namespace pplaunch {

enum class Matmul {
  kTorch,
  kPacked,  // MKL's kernels, on a copy in their layout
  kOneDnn,  // oneDNN's, on the file's pages
};

// By PPLAUNCH_WORKER_MATMUL, or else by the processor. Throws InputError for a bad setting.
Matmul choose_matmul();

class FixedMatrix {
 public:
  // `transposes` says that the weight's rows are the product's columns. `is_looked_up` says that an
  // embedding reads the same pages. `later_stages` counts those after the one that multiplies.
  FixedMatrix(Matmul method, const at::Tensor& weight, bool transposes, Buffer mapping,
              bool is_looked_up, size_t later_stages);

  // left x this + bias, of float32 tensors. The bias may be undefined. Empty where the ordinary
  // kernel is to do it, which also words any error.
  std::optional<at::Tensor> multiply(const at::Tensor& left, const at::Tensor& bias);

 private:
  std::optional<at::Tensor> by_packed(const at::Tensor& left, int rows, const at::Tensor& bias);
  std::optional<at::Tensor> by_onednn(const at::Tensor& left, int rows, const at::Tensor& bias);
  void pack();

  Matmul method_;
  at::Tensor by_columns_;  // [columns, inner]
  Buffer mapping_;
  bool is_looked_up_;
  int64_t products_before_packing_;
  std::optional<PackedMatrix> packed_;
  std::set<int> large_row_counts_;  // that oneDNN has been given
};

}  // namespace pplaunch
