// Estimates of time, in floating-point operations. They only have to rank one stage against
// another.
#pragma once

#include <vector>

#include "worker/graph/graph.h"

namespace pplaunch {

// What sending one byte to the next stage, or receiving it, is worth in arithmetic.
inline constexpr double kFlopsPerSentByte = 25;

// One estimate for each step. Where shapes are unknown, a step costs what its weights suggest.
std::vector<double> step_costs(const Graph& graph, const Shapes& shapes,
                               bool with_backward = false);

// The size of those values whose shape is known.
double bytes_in(const std::vector<ValueId>& values, const Shapes& shapes);

}  // namespace pplaunch
