// Carries out a rank's actions: receives, has the Work compute, sends, and records the time. It is
// the one loop under inference, generation and training.
#pragma once

#include <deque>
#include <functional>

#include "worker/model/model.h"
#include "worker/run/rank.h"
#include "worker/schedule/schedule.h"

namespace pplaunch {

using BetweenSteps = std::function<void()>;

// What one kind of run computes.
class Work {
 public:
  virtual ~Work() = default;

  // Rank 0 only: the values that its own forward takes. Tensors are then moved to the device.
  virtual Stack feed(int64_t micro_batch) = 0;
  // Gives the values for the next stage. The last stage's are for collect().
  virtual Stack forward(int64_t micro_batch, Stack values, const BetweenSteps& between_steps) = 0;
  // Rank 0 only, in the order of its forwards.
  virtual void collect(int64_t micro_batch, Stack results) = 0;
  // From the next stage's gradients, which the last stage lacks, to those for the previous stage.
  virtual Stack backward(int64_t micro_batch, Stack gradients);
  // Called between any two operators.
  virtual void tick() {}
};

class Executor {
 public:
  Executor(Rank& rank, Work& work) : rank_(rank), work_(work) {}

  // A kCollect waits for the oldest micro-batch in flight, and must name it.
  void perform(const Action& action);

  // Results that have arrived are collected ahead of their turn, so that they do not pile up.
  void run(const Schedule& schedule);

  // For a rank after the first that does only forwards: runs one for each micro-batch that comes,
  // numbering them from 0. Returns the first message of another kind.
  Message follow();

 private:
  void forward(int64_t micro_batch, Stack values);
  void backward(int64_t micro_batch);
  bool collect(bool wait);
  Stack values_in(const Message& message) const;
  void record(std::string_view name, int64_t start, int64_t micro_batch);

  Rank& rank_;
  Work& work_;
  std::deque<int64_t> in_flight_;  // fed, and not yet collected
  std::deque<Stack> results_;      // in a job of one rank, which has no ring to carry them
};

}  // namespace pplaunch
