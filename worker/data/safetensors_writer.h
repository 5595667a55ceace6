// Writes a safetensors file whose names and shapes are known beforehand, one tensor at a time. It
// appears whole or not at all.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "worker/base/buffer.h"
#include "worker/data/atomic_file.h"
#include "worker/data/safetensors.h"

namespace pplaunch {

class SafetensorsWriter {
 public:
  // Offsets and sizes follow from the shapes. `role` is as for AtomicFile.
  SafetensorsWriter(std::string path, std::string_view role, std::vector<StoredTensor> tensors);

  // The contiguous bytes of the tensor at that place in the constructor's list.
  void write(size_t index, const Buffer& bytes);

  // Returns the file's size.
  uint64_t commit();

 private:
  AtomicFile file_;
  std::vector<StoredTensor> tensors_;
  uint64_t size_;
};

}  // namespace pplaunch
