#include "worker/run/device.h"

#include <iostream>

#include <ATen/ops/ones.h>

#include "worker/base/error.h"
#include "worker/net/socket.h"
#include "worker/run/codec.h"

namespace pplaunch {

Device::Device(const Environment& job) : rank_(job.rank), choice_(job.device) {
  if (choice_ == DeviceChoice::kCpu) return;
  try {
    if (choice_ == DeviceChoice::kAuto && !has_gpu_driver()) {
      throw InputError("there is no NVIDIA driver");
    }
    gpu_ = open_gpu(job.local_rank);
    // Only a kernel shows that this torch was built for this GPU.
    at::ones({1}, torch()).item();
  } catch (const InputError& error) {
    why_no_gpu_ = error.what();
  } catch (const c10::Error& error) {
    const std::string cause = error.what_without_backtrace();
    why_no_gpu_ = cat("torch ", PPLAUNCH_TORCH_VERSION, " cannot compute on it (",
                      cause.substr(0, cause.find('\n')), ")");
    gpu_.reset();
  }
}

void Device::throw_if_missing() const {
  if (gpu_ || choice_ != DeviceChoice::kCuda) return;
  throw InputError("rank ", rank_, " has no usable GPU: ", why_no_gpu_,
                   ". Put that right, or pass --device cpu.");
}

Gpus Device::gather(Ring* ring) const {
  throw_if_missing();
  Gpus gpus;
  if (gpu_) gpus.push_back(gpu_->info());
  if (ring != nullptr) {
    ring->send({Message::Kind::kGpus, to_text(gpus)});
    gpus = gpus_from_text(ring->receive().header);
  }
  if (choice_ == DeviceChoice::kAuto) {
    std::cerr << cat("pplaunch: running on ",
                     gpu_ ? describe_gpus(gpus) : cat("CPUs: ", why_no_gpu_), ".\n");
  }
  return gpus;
}

void Device::answer(Ring& ring) const {
  Gpus gpus = gpus_from_text(ring.receive().header);
  throw_if_missing();
  if (gpus.empty() == is_gpu()) {
    throw InputError("rank 0 would run on ", gpu_ ? "the CPU" : "a GPU", ", but rank ", rank_,
                     gpu_ ? " on a GPU" : " on the CPU", why_no_gpu_.empty() ? "" : ": ",
                     why_no_gpu_,
                     ". Give every node the same --device, or PPLAUNCH_WORKER_DEVICE.");
  }
  if (gpu_) gpus.push_back(gpu_->info());
  ring.send({Message::Kind::kGpus, to_text(gpus)});
}

c10::Device Device::torch() const {
  return gpu_ ? c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(gpu_->index())) : c10::kCPU;
}

OpenCarrier Device::carriers(Direction direction) const {
  if (!gpu_) return nullptr;
  return std::bind_front(&Gpu::open, gpu_.get(), direction);
}

void Device::wait() const {
  if (gpu_) poll_while_connected(Fd(), gpu_->mark());
}

Stack Device::take(Stack values) const {
  for (c10::IValue& value : values) {
    if (!value.isTensor()) continue;
    // CUDA has read memory that is not pinned by the time that this returns.
    const at::Tensor& tensor = value.toTensor();
    value = tensor.to(torch(), tensor.scalar_type(), /*non_blocking=*/true);
  }
  return values;
}

Message Device::pack(const Stack& values) const {
  Message message = encode(values);
  if (gpu_) message.is_ready = gpu_->mark();
  return message;
}

Stack Device::unpack(const Message& message) const {
  return decode(message, torch());
}

}  // namespace pplaunch
