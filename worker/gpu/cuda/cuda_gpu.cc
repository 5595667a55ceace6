#include <iomanip>

#include <ATen/Context.h>
#include <c10/core/Event.h>

#include "worker/base/error.h"
#include "worker/gpu/cuda/carriers.h"
#include "worker/gpu/cuda/lane.h"
#include "worker/gpu/gpu.h"

namespace pplaunch {
namespace {

// As nvidia-smi writes it.
std::string uuid_text(const cudaUUID_t& uuid) {
  std::ostringstream text;
  text << "GPU" << std::hex << std::setfill('0');
  for (size_t i = 0; i < sizeof uuid.bytes; ++i) {
    if (i == 0 || (i >= 4 && i <= 10 && i % 2 == 0)) text << '-';
    text << std::setw(2) << int{static_cast<unsigned char>(uuid.bytes[i])};
  }
  return text.str();
}

int count_devices() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return count;
  // The runtime says the same of a driver that is missing.
  if (status == cudaErrorInsufficientDriver) {
    throw InputError("NVIDIA's driver is missing, or too old for torch's CUDA ",
                     CUDART_VERSION / 1000);
  }
  if (status != cudaSuccess && status != cudaErrorNoDevice) {
    throw InputError("CUDA does not start: ", cudaGetErrorString(status));
  }
  const char* mask = std::getenv("CUDA_VISIBLE_DEVICES");
  throw InputError("CUDA finds no GPU",
                   mask != nullptr ? cat(" with CUDA_VISIBLE_DEVICES=\"", mask, '"') : "");
}

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int index) : index_(index) {
    // It also makes the context, which fails on a GPU that is full or is another process's alone.
    if (const cudaError_t status = cudaSetDevice(index); status != cudaSuccess) {
      throw InputError("GPU ", index, " cannot be used: ", cudaGetErrorString(status));
    }
    at::globalContext().lazyInitDevice(c10::kCUDA);
  }

  int index() const override { return index_; }

  GpuInfo info() const override {
    cudaDeviceProp properties{};
    check_cuda(cudaGetDeviceProperties(&properties, index_), "cudaGetDeviceProperties");
    size_t free_bytes = 0;
    size_t all_bytes = 0;
    check_cuda(cudaMemGetInfo(&free_bytes, &all_bytes), "cudaMemGetInfo");
    return {uuid_text(properties.uuid), properties.name, free_bytes};
  }

  std::function<bool()> mark() const override {
    const auto event = std::make_shared<c10::Event>(c10::kCUDA);
    event->record(
        c10::Stream(c10::Stream::DEFAULT, {c10::kCUDA, static_cast<c10::DeviceIndex>(index_)}));
    return [event] { return event->query(); };
  }

  std::unique_ptr<Carrier> open(Direction direction, Transport transport, End end,
                                const Fd& socket) override {
    if (transport == Transport::kNccl)
      return open_nccl(index_, direction, end, socket, nccl_turns_);
    if (transport == Transport::kToHost && end == End::kReceiving) return nullptr;
    return open_pinned(index_, socket);
  }

 private:
  int index_;
  std::mutex nccl_turns_;
};

}  // namespace

Gpu* pplaunch_open_gpu(int local_rank) {
  if (!at::detail::getCUDAHooks().hasCUDART()) {
    throw Error("LibTorch was in use before its CUDA libraries were loaded");
  }
  return new CudaGpu(local_rank % count_devices());
}

}  // namespace pplaunch
