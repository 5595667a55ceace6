// One line on a terminal that shows how far a long run has come. Silent anywhere else.
#pragma once

#include <chrono>
#include <cstdint>

namespace pplaunch {

// "4:05", or "1:04:05".
std::string clock_text(double seconds);

class Progress {
 public:
  explicit Progress(int64_t total, const char* things = "micro-batches");
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();  // erases the line

  // Cheap enough to call between any two steps.
  void show(int64_t done);

  double seconds() const;

 private:
  using Clock = std::chrono::steady_clock;

  int64_t total_;
  const char* things_;
  bool on_terminal_;
  bool drawn_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_draw_;
};

}  // namespace pplaunch
