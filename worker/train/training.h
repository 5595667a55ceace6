// Trains a model. Every rank runs the same loop:
//
//   the schedule's passes, tied gradients to their owners, the tally around the ring, rank 0's
//   verdict, the update, and a checkpoint if the verdict asks for one.
#pragma once

#include "worker/run/rank.h"

namespace pplaunch {

// Returns the signal that stopped the run after a checkpoint, or zero.
int train(Rank& rank);

}  // namespace pplaunch
