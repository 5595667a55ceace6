// What a model must be like to be trained, and how its graph is readied for that.
#pragma once

#include <string>

#include "worker/model/model.h"

namespace pplaunch {

// Throws InputError, with the remedy, for a model that cannot be trained.
void check_trainable(const Model& model, const std::string& path);

// Drops the other outputs. Every rank calls it, before it makes the model's Cuts.
void keep_only_loss(Model& model);

// How the model makes one row's result depend on the others. Empty if nothing shows that it does.
std::string how_rows_mix(const Model& model);

}  // namespace pplaunch
