// Variables to and from files: a stage's part of a checkpoint, and the trained weights.
#pragma once

#include <filesystem>
#include <functional>

#include "worker/train/variables.h"

namespace pplaunch {

// Writes what this stage owns.
Part save_part(const Variables& variables, const std::filesystem::path& path);

// Fills what this stage holds.
void restore(const Variables& variables, const std::filesystem::path& checkpoint);

// An entry of the module's state_dict, as the model file has it.
struct StateEntry {
  std::string name;
  ValueId value = 0;
  Shape shape;
  std::function<c10::IValue()> load;
};

std::vector<StateEntry> state_dict_of(const Model& model);

// Rank 0 writes --output. It fetches one variable at a time, while the others are in
// serve_weights(), which returns the message that ends the run.
void write_weights(Rank& rank, const Variables& variables, const std::vector<StateEntry>& entries);
Message serve_weights(Rank& rank, const Variables& variables);

}  // namespace pplaunch
