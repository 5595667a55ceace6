// Decides which rows make a training step, and how a step is divided into micro-batches.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "worker/graph/batching.h"

namespace pplaunch {

struct Batches {
  int64_t all_rows = 0;  // of the input; zero where no input has a dimension
  Batching step;         // its rows are the batch size

  // The rows of one micro-batch, in a step that starts at `first_row`.
  MicroBatch at(int64_t first_row, int64_t index) const;
  int64_t row_after(int64_t first_row) const;
  int64_t steps_in_one_pass() const;
};

// Uses all of the request but its `state`, for which `mixes_rows` stands: it says how the model
// makes a row's result depend on the others, if it does. Throws InputError.
Batches plan_batches(const Graph& graph, const InferShapes& infer, const BatchingRequest& request,
                     std::optional<int64_t> batch_size, const std::string& mixes_rows);

}  // namespace pplaunch
