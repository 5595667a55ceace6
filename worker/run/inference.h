// Runs a model over an input file. Rank 0 feeds the micro-batches, receives the last stage's
// results, and writes them.
#pragma once

#include "worker/run/rank.h"

namespace pplaunch {

void infer(Rank& rank);

}  // namespace pplaunch
