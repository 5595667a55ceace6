// A rank's GPU. The implementation is a library of its own, built from gpu/cuda/, so that a run on
// CPUs never loads LibTorch's CUDA libraries.
#pragma once

#include <functional>
#include <memory>

#include "worker/gpu/placement.h"
#include "worker/net/carrier.h"

namespace pplaunch {

class Gpu {
 public:
  virtual ~Gpu() = default;

  // Among the visible devices.
  virtual int index() const = 0;
  virtual GpuInfo info() const = 0;

  // A test of whether the GPU has finished the operators that were called until now.
  virtual std::function<bool()> mark() const = 0;

  // As OpenCarrier. The Gpu must outlive the carrier.
  virtual std::unique_ptr<Carrier> open(Direction direction, Transport transport, End end,
                                        const Fd& socket) = 0;
};

// Takes the visible device `local_rank`, modulo their number, for the calling thread. Must come
// before any use of LibTorch, which looks for its CUDA half only once. Throws InputError, with the
// cause alone, where there is no usable GPU.
std::unique_ptr<Gpu> open_gpu(int local_rank);

// Quicker than open_gpu on a machine that has no GPU.
bool has_gpu_driver();

// The library's entry point.
extern "C" Gpu* pplaunch_open_gpu(int local_rank);

}  // namespace pplaunch
