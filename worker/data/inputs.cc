#include "worker/data/inputs.h"

#include <ATen/ops/empty.h>

#include "worker/base/error.h"
#include "worker/data/safetensors.h"
#include "worker/model/pickle.h"

namespace pplaunch {
namespace {

using c10::IValue;

// A lone tensor is the first argument, and a tuple gives the arguments in order.
std::string input_name(const std::string& path, const std::vector<std::string>& arguments) {
  const std::string head = path.empty() ? "0" : path.substr(0, path.find('.'));
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (head == cat(i)) return arguments[i] + path.substr(std::min(path.size(), head.size()));
  }
  return is_number(head) ? cat("(item ", path.empty() ? head : path, ")") : path;
}

std::string expected_names(const Graph& graph) {
  std::vector<std::string> names;
  for (const Input& input : graph.inputs) {
    if (input.type == Input::Type::kBaked) continue;
    names.push_back(cat(input.name, input.has_default ? " (optional)" : ""));
  }
  return names.empty() ? "nothing" : join_some(names, 16);
}

std::string describe(const IValue& value) {
  if (!value.isTensor())
    return value.isScalar() || value.isNone() ? cat(value) : cat("a ", value.tagKind());
  const Shape shape = shape_of(value.toTensor());
  return shape.dtype != nullptr ? shape.text() : "a sparse or quantized tensor";
}

// safetensors has no plain numbers, so a tensor of no dimensions stands for one.
IValue as_plain(const IValue& value) {
  const bool is_lone = value.isTensor() && value.toTensor().dim() == 0;
  return is_lone ? IValue(value.toTensor().item()) : value;
}

at::Tensor copy_rows(const at::Tensor& tensor, const MicroBatch& batch) {
  Sizes sizes = tensor.sizes().vec();
  sizes.front() = batch.padded_rows;
  at::Tensor copy = at::empty(sizes, tensor.options());
  const int64_t to_end = std::min(batch.rows, tensor.size(0) - batch.first_row);
  copy.narrow(0, 0, to_end).copy_(tensor.narrow(0, batch.first_row, to_end));
  copy.narrow(0, to_end, batch.rows - to_end).copy_(tensor.narrow(0, 0, batch.rows - to_end));
  // Padding repeats a real row, which the model is sure to accept.
  copy.narrow(0, batch.rows, batch.padded_rows - batch.rows)
      .copy_(tensor.select(0, batch.first_row));
  return copy;
}

}  // namespace

Inputs::Inputs(const Model& model, const std::optional<std::string>& path)
    : arguments_(model.graph.inputs.size()), values_(arguments_.size()) {
  if (path) {
    match(model, read(*path), *path);
  } else if (model.example) {
    match(model, model.example(), "the model's example");
  } else if (std::ranges::all_of(model.graph.inputs, &Input::has_default)) {
    match(model, {}, "the model");
  } else {
    throw InputError("this model file stores no example input. Pass --input FILE with: ",
                     expected_names(model.graph), ".");
  }
}

Leaves Inputs::read(const std::string& path) {
  const auto file = std::make_shared<File>(path, "input");
  if (Archive::is_zip(*file)) {
    Archive archive(file);
    if (!archive.has("data.pkl") || archive.has("constants.pkl")) {
      throw InputError(path, " is a model or another archive, not saved tensors. Pass --input a ",
                       "safetensors file, or one from torch.save.");
    }
    PickleReader pickles(archive);
    Leaves leaves = pickles.read_leaves("data");
    mappings_ = pickles.mappings();
    return leaves;
  }
  if (!is_safetensors(*file)) {
    throw InputError(path,
                     " is neither a safetensors file nor one from torch.save. Save the input ",
                     "with safetensors.torch.save_file({name: tensor}, path).");
  }
  Leaves leaves;
  for (const auto& [name, shape, offset, size] : read_safetensors_index(*file)) {
    const Buffer& bytes = mappings_.emplace_back(file->map(offset, size));
    leaves.emplace_back(name, tensor_over(bytes, shape, contiguous_strides(shape.sizes)));
  }
  return leaves;
}

void Inputs::match(const Model& model, const Leaves& leaves, const std::string& source) {
  const Graph& graph = model.graph;
  std::map<std::string, IValue> given;
  std::vector<std::string> found;
  for (const auto& [path, leaf] : leaves) {
    found.push_back(input_name(path, graph.arguments));
    if (!leaf.isNone()) given[found.back()] = leaf;
  }
  const auto mismatch = [&](const std::string& problem) {
    throw InputError(source, " ", problem, ".\nExpected: ", expected_names(graph),
                     ".\nFound: ", found.empty() ? "nothing" : join_some(found, 16),
                     ".\nSave the input again with exactly the expected names.");
  };
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    const Input& input = graph.inputs[i];
    if (input.type != Input::Type::kBaked) indices_[input.value] = i;
    if (const auto entry = given.extract(input.name)) {
      take(input, i, entry.mapped(), source);
    } else if (!input.has_default) {
      mismatch(cat("lacks the input ", input.name));
    } else if (input.type != Input::Type::kBaked) {
      values_[i] = model.defaults.at(input.value);
    }
  }
  if (!given.empty())
    mismatch(cat("has ", given.begin()->first, ", which the model does not take"));
}

void Inputs::take(const Input& input, size_t index, const IValue& value,
                  const std::string& source) {
  const auto refuse = [&](const std::string& expected, std::string_view remedy) {
    throw InputError("input ", input.name, " must be ", expected, ", but ", source, " has ",
                     describe(value), ". ", remedy);
  };
  if (input.type == Input::Type::kTensor) {
    const Shape shape = value.isTensor() ? shape_of(value.toTensor()) : Shape{};
    if (shape.dtype == nullptr) refuse("a dense tensor", "Convert it, and save the input again.");
    arguments_[index].shape = shape;
    values_[index] = value;
    return;
  }
  const IValue plain = as_plain(value);
  if (input.type == Input::Type::kBaked) {
    if (cat(plain) == input.baked) return;
    refuse(input.baked,
           "That value is fixed in the model file: capture the model again to change it.");
  }
  const bool fits =
      plain.isInt() || plain.isBool() || (plain.isDouble() && input.type == Input::Type::kFloat);
  if (!fits) {
    refuse(input.type == Input::Type::kFloat ? "a number" : "an integer or a bool",
           "Give it as a plain number, or as a tensor with no dimensions.");
  }
  arguments_[index].number = plain.toScalar().toDouble();
  values_[index] = plain.isInt() && input.type == Input::Type::kInt
                       ? plain
                       : number_as(input.type, *arguments_[index].number);
}

Stack Inputs::slice(const std::vector<ValueId>& wanted, const std::vector<bool>& split,
                    const MicroBatch& batch) const {
  Stack stack;
  for (const ValueId id : wanted) {
    const size_t input = indices_.at(id);
    const IValue& value = values_[input];
    if (!value.isTensor()) {
      stack.push_back(value);
    } else if (split[input]) {
      stack.emplace_back(copy_rows(value.toTensor(), batch));
    } else {
      stack.emplace_back(value.toTensor().clone(c10::MemoryFormat::Contiguous));
    }
  }
  std::ranges::for_each(mappings_, drop_pages);
  return stack;
}

}  // namespace pplaunch
