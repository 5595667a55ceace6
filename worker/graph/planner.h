// Chooses where a graph is cut into stages.
#pragma once

#include <string>
#include <vector>

#include "worker/base/error.h"
#include "worker/graph/cuts.h"
#include "worker/graph/graph.h"
#include "worker/graph/memory.h"

namespace pplaunch {

// Stage i runs steps [bounds[i], bounds[i + 1]). The first is 0, the last the number of steps.
using Bounds = std::vector<size_t>;

class DoesNotFit : public InputError {
 public:
  using InputError::InputError;
};

// Finds how quick the slowest stage can be while none has far more weights than it must. Then, of
// the plans that come close to that, takes the one that cuts between layers and sends least. Only
// plans that fit the room count; if there is none, DoesNotFit says how many GPUs would do.
Bounds plan_stages(const Graph& graph, const Cuts& cuts, const Shapes& shapes, size_t stages,
                   const Room& room = {});

// Starts a stage where each of the named modules is first called.
Bounds split_at(const Graph& graph, const Cuts& cuts, const std::vector<std::string>& modules,
                size_t stages);

// The GPU memory that each stage takes.
std::vector<double> stage_needs(const Graph& graph, const Cuts& cuts, const Shapes& shapes,
                                const Bounds& bounds, const Room& room);

// For bounds from split_at. Throws DoesNotFit.
void check_split_fits(const std::vector<double>& needs, const Room& room);

// The repeated block that a module belongs to: "blocks.3" for "blocks.3.mlp.up". A module outside
// any numbered block is its own layer.
std::string layer_of(const std::string& module);

}  // namespace pplaunch
