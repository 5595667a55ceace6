// Generates text over the pipeline.
//
// Rank 0 tokenizes, starts a turn in every lane that is free, and writes what comes back. Each
// stage keeps the caches of its own layers. The last one chooses the tokens, and only their ids
// return.
#pragma once

#include "worker/run/rank.h"

namespace pplaunch {

void generate(Rank& rank);

}  // namespace pplaunch
