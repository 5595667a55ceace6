// How every kind of run starts and ends. Rank 0 leads: it alone checks the input and plans.
//
//   rank 0                          the others
//   device.gather(ring)             device.answer(ring), which main calls
//   send_plan                       receive_plan
//   (loads its stage)               (load theirs)
//   await_stages                    await_stages
//   (the work)                      (the work)
//   end_run                         pass_end
//
// Under --plan, rank 0 goes from the first line to the last, and main ends the others.
#pragma once

#include <string>

#include "worker/graph/planner.h"
#include "worker/model/model.h"
#include "worker/run/rank.h"

namespace pplaunch {

struct Plan {
  Bounds bounds;
  Gpus gpus;
  std::string details;  // whatever else this kind of run needs on every rank
};

// Call it before loading a stage, so that all ranks load their weights at the same time.
void send_plan(Rank& rank, const Model& model, const Plan& plan);

// Opens the model, checks that it is rank 0's, and passes the plan on. Close the model once the
// stage is loaded: that ends every mapping but those of the stage's weights.
std::pair<Model, Plan> receive_plan(Rank& rank);

// On rank 0, returns when every stage is loaded.
void await_stages(Rank& rank);

// Ends the other ranks, and writes the trace.
void end_run(Rank& rank);
// `end` is the last message from the previous rank.
void pass_end(Rank& rank, Message end);

}  // namespace pplaunch
