// One stage's forward and backward passes, under LibTorch's autograd.
//
// A received tensor that needed a gradient on the stage before becomes a leaf here, and its
// gradient goes back. So a value that several later stages use gathers theirs on its way.
//
// Before each operator the generator gets a seed that follows from the run's seed, the step, the
// micro-batch and the operator's place in the graph. Dropout then depends neither on the stages nor
// on the schedule, and a checkpoint needs no generator's state.
#pragma once

#include <map>
#include <memory>

#include "worker/graph/batching.h"
#include "worker/graph/planner.h"
#include "worker/model/stage.h"
#include "worker/run/executor.h"
#include "worker/train/control.h"
#include "worker/train/variables.h"

namespace pplaunch {

class Passes final : public Work {
 public:
  // From a stage's inputs and a micro-batch to their values.
  using Feed = std::function<Stack(const std::vector<ValueId>&, int64_t)>;

  // `feed` is for rank 0. The model's kernels are changed, so that they seed the generator.
  Passes(Model& model, const Cuts& cuts, const Bounds& bounds, size_t index,
         const Settings& settings, Variables& variables, Feed feed);

  void begin_step(int64_t step);
  // On rank 0, once the step's micro-batches are collected: their losses' mean, weighted by rows.
  double loss() const { return loss_; }

  Stack feed(int64_t micro_batch) override;
  Stack forward(int64_t micro_batch, Stack values, const BetweenSteps& between_steps) override;
  void collect(int64_t micro_batch, Stack results) override;
  Stack backward(int64_t micro_batch, Stack gradients) override;

 private:
  // The two ends of a micro-batch's autograd graph.
  struct Live {
    std::vector<at::Tensor> leaves;
    std::vector<at::Tensor> roots;
  };

  double share_of(int64_t micro_batch) const;

  std::shared_ptr<uint64_t> pass_seed_ = std::make_shared<uint64_t>();
  Stage stage_;
  bool is_first_;
  bool is_last_;
  std::vector<bool> is_written_;  // by the stage's inputs
  Batching batching_;
  uint64_t seed_;
  Variables& variables_;
  Feed feed_;
  int64_t step_ = 0;
  double loss_ = 0;
  std::map<int64_t, Live> live_;
};

}  // namespace pplaunch
