// What this rank computes on, and how the ranks make sure that they agree.
#pragma once

#include <memory>
#include <string>

#include "worker/base/environment.h"
#include "worker/gpu/gpu.h"
#include "worker/model/model.h"
#include "worker/net/ring.h"

namespace pplaunch {

class Device {
 public:
  // Must come before any use of LibTorch. A missing GPU is reported later, by the two calls below,
  // so that a job whose ranks all lack one says so once.
  explicit Device(const Environment& job);

  // Rank 0 sends a list around the ring, and each other rank adds its GPU. `ring` may be null.
  Gpus gather(Ring* ring) const;
  void answer(Ring& ring) const;

  c10::Device torch() const;
  bool is_gpu() const { return gpu_ != nullptr; }
  // The device must outlive the carriers.
  OpenCarrier carriers(Direction direction) const;

  // Returns when the operators that were called until now have finished.
  void wait() const;

  Stack take(Stack values) const;
  // The message waits for the operators that make the values, and this call does not.
  Message pack(const Stack& values) const;
  Stack unpack(const Message& message) const;

 private:
  void throw_if_missing() const;

  int rank_;
  DeviceChoice choice_;
  std::unique_ptr<Gpu> gpu_;
  std::string why_no_gpu_;
};

}  // namespace pplaunch
