// The order in which each rank works through a number of micro-batches.
//
// An action receives what it needs, computes, and sends what it made. Sending never waits, so a
// schedule can only deadlock by making ranks wait for each other's actions in a circle.
#pragma once

#include <cstdint>

namespace pplaunch {

struct Action {
  enum class Kind : uint8_t {
    kForward,   // follows the previous stage's
    kBackward,  // follows this stage's forward, and the next stage's backward
    kCollect,   // rank 0 takes the result of the last stage's forward
  };

  Kind kind = Kind::kForward;
  int64_t micro_batch = 0;

  bool operator==(const Action&) const = default;
};

enum class Order : uint8_t {
  kForwardOnly,
  kGpipe,              // all forwards, then all backwards
  kOneForwardOneBack,  // each backward as early as it can be, which frees its activations
};

// One rank's actions. They are computed, so a million micro-batches take no memory. In every order,
// actions of one kind come by ascending micro-batch.
class Schedule {
 public:
  Schedule(Order order, int64_t stages, int64_t micro_batches, int64_t rank);

  int64_t size() const;
  Action operator[](int64_t index) const;

 private:
  int64_t count_;
  int64_t lead_;  // how many forwards come first
  // After those it alternates with the remaining forwards. kForward stands for nothing.
  Action::Kind second_ = Action::Kind::kBackward;
  bool ends_with_collects_;
};

}  // namespace pplaunch
