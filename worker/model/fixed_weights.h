// What a stage on a CPU can do with large mapped weights that never change: multiply by them
// more quickly, and hold no more of a table than its last lookup touched.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "worker/graph/cuts.h"
#include "worker/model/fixed_matrix.h"
#include "worker/model/model.h"

namespace pplaunch {

class FixedWeights {
 public:
  // For steps [begin, end). It does nothing on a GPU, outside inference mode, or for a model that
  // writes to any of its weights or buffers.
  FixedWeights(const Model& model, const Cuts& cuts, size_t begin, size_t end, size_t later_stages);

  // The step's kernel, or one that gives its results to within rounding. `slots` holds the stored
  // values by ValueId. The kernel outlives this object.
  Kernel improve(const Step& step, Kernel kernel, const Stack& slots);

 private:
  class Lookups;

  const Graph& graph_;
  bool applies_;
  Matmul matmul_;
  size_t later_stages_;
  // Blocks, by how the stage uses them.
  std::set<size_t> looked_up_;
  std::set<size_t> read_whole_;
  // By weight, and by whether its rows are the columns of the product.
  std::map<std::pair<ValueId, bool>, std::shared_ptr<FixedMatrix>> matrices_;
  std::shared_ptr<Lookups> lookups_;
};

}  // namespace pplaunch
