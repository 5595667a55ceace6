// Where LibTorch gets the memory of its tensors on the CPU.
#pragma once

namespace pplaunch {

// Large tensors come from Pool::shared() from now on. Call it before any thread makes a tensor.
void pool_tensor_memory();

}  // namespace pplaunch
