// The input of a run, matched to the model's inputs by name or position. It stays in its file, and
// one micro-batch at a time is copied out.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "worker/graph/batching.h"
#include "worker/model/model.h"

namespace pplaunch {

class Inputs {
 public:
  // Without a path, takes the example in the model file. Throws InputError for a file that cannot
  // be read, and for names or kinds of value that the model does not take.
  Inputs(const Model& model, const std::optional<std::string>& path);

  const Arguments& arguments() const { return arguments_; }

  // Copies of the wanted inputs, which the model may write to. Those that are `split` are cut down
  // to the micro-batch, whose rows go on at the first where they pass the last.
  Stack slice(const std::vector<ValueId>& wanted, const std::vector<bool>& split,
              const MicroBatch& batch) const;

 private:
  Leaves read(const std::string& path);
  void match(const Model& model, const Leaves& leaves, const std::string& source);
  void take(const Input& input, size_t index, const c10::IValue& value, const std::string& source);

  std::vector<Buffer> mappings_;
  Arguments arguments_;
  Stack values_;                       // parallel to arguments_
  std::map<ValueId, size_t> indices_;  // into both
};

}  // namespace pplaunch
