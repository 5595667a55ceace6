#include "worker/data/safetensors_writer.h"

#include <algorithm>
#include <functional>

#include "worker/base/error.h"

namespace pplaunch {

SafetensorsWriter::SafetensorsWriter(std::string path, std::string_view role,
                                     std::vector<StoredTensor> tensors)
    : file_(std::move(path), role),
      tensors_(std::move(tensors)),
      size_(safetensors_header_room(tensors_)) {
  std::vector<StoredTensor*> in_order;
  for (StoredTensor& tensor : tensors_) {
    if (tensor.shape.dtype->safetensors.empty()) {
      throw InputError(tensor.name, " is ", tensor.shape.dtype->name,
                       ", which safetensors cannot hold. Export the model with another dtype.");
    }
    in_order.push_back(&tensor);
  }
  // The format allows no gaps, so only this order aligns every tensor.
  std::ranges::stable_sort(in_order, std::greater(),
                           [](const StoredTensor* tensor) { return tensor->shape.dtype->bytes; });
  const uint64_t room = size_;
  for (StoredTensor* tensor : in_order) {
    tensor->offset = size_;
    tensor->size = storage_bytes(tensor->shape, contiguous_strides(tensor->shape.sizes), 0).value();
    size_ += tensor->size;
  }
  file_.append(safetensors_header(tensors_, room));
}

void SafetensorsWriter::write(size_t index, const Buffer& bytes) {
  const StoredTensor& tensor = tensors_.at(index);
  if (bytes.size != tensor.size) {
    throw Error(tensor.name, " has ", bytes.size, " bytes, and should have ", tensor.size);
  }
  file_.write(file_.fd(), tensor.offset, bytes.data.get(), bytes.size);
}

uint64_t SafetensorsWriter::commit() {
  file_.commit();
  return size_;
}

}  // namespace pplaunch
