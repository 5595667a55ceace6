// Rank 0's plan for a generation: how many micro-batches of what size, and where the stages are
// cut.
//
// Stages are balanced for the step that adds one token, which is nearly all of a run. On GPUs they
// must also have room for the caches at their longest, and for the turn that reads the prompts.
#pragma once

#include <vector>

#include "worker/generate/decoder.h"
#include "worker/run/planning.h"

namespace pplaunch {

struct Layout {
  Lanes lanes;
  Bounds bounds;
};

// Prints it under --plan. Throws DoesNotFit.
Layout lay_out(const Options& options, const Model& model, const Decoder& decoder,
               const std::vector<Tokens>& prompts, size_t stages, const Gpus& gpus);

}  // namespace pplaunch
