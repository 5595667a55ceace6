#include "worker/train/step_log.h"

#include <iomanip>
#include <iostream>

#include "worker/base/text.h"
#include "worker/run/progress.h"

namespace pplaunch {

StepLog::StepLog(int64_t done, int64_t steps, int64_t batch_size, std::optional<int64_t> every)
    : first_(done + 1), steps_(steps), batch_size_(batch_size), every_(every), shown_step_(done) {}

void StepLog::add(int64_t step, double loss, double gradient_norm) {
  const Clock::time_point now = Clock::now();
  const double since = std::chrono::duration<double>(now - shown_at_).count();
  const bool is_due = every_ ? step % *every_ == 0 : since >= 1;
  if (!is_due && step != first_ && step != steps_) return;
  const double rate = static_cast<double>((step - shown_step_) * batch_size_) / since;
  const double left =
      seconds() * static_cast<double>(steps_ - step) / static_cast<double>(step - first_ + 1);
  std::cout << cat("step ", std::setw(static_cast<int>(cat(steps_).size())), step, '/', steps_,
                   "  loss ", std::showpoint, loss, "  grad norm ", std::setprecision(4),
                   gradient_norm, "  ", format_number(rate), " rows/s  ", clock_text(left),
                   " left\n")
            << std::flush;
  shown_at_ = now;
  shown_step_ = step;
}

double StepLog::seconds() const {
  return std::chrono::duration<double>(Clock::now() - start_).count();
}

}  // namespace pplaunch
