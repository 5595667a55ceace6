#include "worker/train/weight_files.h"

#include <cmath>

#include <ATen/ops/linalg_vector_norm.h>

#include "worker/base/error.h"
#include "worker/data/safetensors_writer.h"

namespace pplaunch {
namespace {

using Named = std::vector<std::pair<std::string, at::Tensor>>;

// A variable's tensors on this stage, under their names in a checkpoint.
void add_tensors(const Variable& variable, Named& named) {
  if (variable.tensor.defined()) named.emplace_back("weight/" + variable.name, variable.tensor);
  for (const auto& [key, tensor] : variable.state) {
    named.emplace_back(cat(key, '/', variable.name), tensor);
  }
}

Buffer host_bytes(const at::Tensor& tensor) {
  return bytes_of(tensor.detach().cpu().contiguous(), tensor.nbytes());
}

// The next loss would show an update that overflowed, but a file may come first.
void check_finite(const Variable& variable, const at::Tensor& tensor) {
  if (variable.is_trained &&
      !std::isfinite(at::linalg_vector_norm(tensor.detach(), INFINITY).item().toDouble())) {
    throw Error("the weight ", variable.name, " is not finite after the update. Lower --lr, or ",
                "export the model with --dtype float32.");
  }
}

at::Tensor fetch(Rank& rank, const Variables& variables, size_t index) {
  const Variable& variable = variables.all()[index];
  if (variable.tensor.defined()) return variable.tensor;
  rank.ring()->send(to_message(Request{index}));
  return rank.device.unpack(rank.ring()->receive()).at(0).toTensor();
}

}  // namespace

Part save_part(const Variables& variables, const std::filesystem::path& path) {
  Named named;
  for (const Variable& variable : variables.all()) {
    if (!variables.owns(variable)) continue;
    check_finite(variable, variable.tensor);
    add_tensors(variable, named);
  }
  std::vector<StoredTensor> index;
  for (const auto& [name, tensor] : named) index.push_back({name, shape_of(tensor)});
  SafetensorsWriter file(path, "checkpoint", index);
  Part part;
  for (size_t i = 0; i < named.size(); ++i) {
    const Buffer bytes = host_bytes(named[i].second);
    part.checksums[named[i].first] = checksum(bytes);
    file.write(i, bytes);
  }
  part.bytes = file.commit();
  return part;
}

void restore(const Variables& variables, const std::filesystem::path& checkpoint) {
  const CheckpointReader reader(checkpoint);
  Named named;
  for (const Variable& variable : variables.all()) add_tensors(variable, named);
  for (const auto& [name, tensor] : named) {
    const Shape shape = shape_of(tensor);
    tensor.detach().copy_(
        tensor_over(reader.read(name, shape), shape, contiguous_strides(shape.sizes)));
  }
}

std::vector<StateEntry> state_dict_of(const Model& model) {
  std::vector<StateEntry> entries;
  for (const Weight& weight : model.weights) {
    if (weight.role == Weight::Role::kTransient) continue;
    entries.push_back({model.graph.values[weight.value].name, weight.value, weight.shape,
                       model.stored.at(weight.value)});
  }
  return entries;
}

void write_weights(Rank& rank, const Variables& variables, const std::vector<StateEntry>& entries) {
  std::map<ValueId, size_t> changed;
  for (size_t i = 0; i < variables.all().size(); ++i) {
    for (const ValueId id : variables.all()[i].values) changed[id] = i;
  }
  std::vector<StoredTensor> index;
  index.reserve(entries.size());
  for (const StateEntry& entry : entries) index.push_back({entry.name, entry.shape});
  SafetensorsWriter file(rank.options.output.value(), "output", index);
  for (size_t i = 0; i < entries.size(); ++i) {
    const auto variable = changed.find(entries[i].value);
    const bool has_changed = variable != changed.end();
    const at::Tensor tensor =
        has_changed ? fetch(rank, variables, variable->second) : entries[i].load().toTensor();
    if (has_changed) check_finite(variables.all()[variable->second], tensor);
    file.write(i, host_bytes(tensor));
  }
  file.commit();
}

Message serve_weights(Rank& rank, const Variables& variables) {
  while (true) {
    Message message = rank.ring()->receive();
    if (message.kind == Message::Kind::kEnd) return message;
    if (message.kind == Message::Kind::kControl) {
      const at::Tensor& tensor = variables.all().at(from_message<Request>(message).variable).tensor;
      if (tensor.defined()) message = rank.device.pack({tensor.detach()});
    }
    rank.ring()->send(std::move(message));
  }
}

}  // namespace pplaunch
