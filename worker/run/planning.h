// Rank 0's choice of stages, from the options and the GPUs, and how it tells the user.
#pragma once

#include <string>
#include <vector>

#include "worker/gpu/placement.h"
#include "worker/graph/planner.h"
#include "worker/model/model.h"
#include "worker/run/options.h"

namespace pplaunch {

// What a plan is made for.
struct Setting {
  const Model& model;
  const Cuts& cuts;
  const Shapes& shapes;  // of the largest micro-batch
  size_t stages;
  const Gpus& gpus;
  Room room;  // from room_on(gpus), with what the run adds
};

// By --split-at, or else automatically. Throws DoesNotFit.
Bounds choose_bounds(const Options& options, const Setting& setting);

// `batches` is a line on how the work is divided.
void print_plan(const Options& options, const Setting& setting, const Bounds& bounds,
                const std::string& batches);

void print_notes(const std::vector<std::string>& notes);

}  // namespace pplaunch
