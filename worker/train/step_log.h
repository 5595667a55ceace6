// A line on stdout for some of the steps: the first, the last, and every Nth or about one a second.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace pplaunch {

class StepLog {
 public:
  // `done` steps came before this run.
  StepLog(int64_t done, int64_t steps, int64_t batch_size, std::optional<int64_t> every);

  void add(int64_t step, double loss, double gradient_norm);

  double seconds() const;

 private:
  using Clock = std::chrono::steady_clock;

  int64_t first_;
  int64_t steps_;
  int64_t batch_size_;
  std::optional<int64_t> every_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_at_ = start_;
  int64_t shown_step_;
};

}  // namespace pplaunch
