// Shows a plan to a person.
#pragma once

#include <string>

#include "worker/graph/planner.h"

namespace pplaunch {

// One line for each stage: its weights, its share of the compute, what it sends on for each
// micro-batch, and its layers.
std::string plan_table(const Graph& graph, const Cuts& cuts, const Shapes& shapes,
                       const Bounds& bounds, bool with_backward);

}  // namespace pplaunch
