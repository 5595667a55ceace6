#include "worker/run/progress.h"

#include <unistd.h>

#include <cmath>
#include <iomanip>
#include <iostream>

#include "worker/base/text.h"

namespace pplaunch {
namespace {

using namespace std::chrono_literals;

constexpr auto kQuietStart = 500ms;
constexpr auto kRedraw = 200ms;
// Padding overwrites the previous line, on terminals without escape sequences too.
constexpr int kWidth = 64;

}  // namespace

std::string clock_text(double seconds) {
  const int64_t whole = std::lround(seconds);
  const auto two_digits = [](int64_t part) { return cat(':', part / 10, part % 10); };
  if (whole < 3600) return cat(whole / 60, two_digits(whole % 60));
  return cat(whole / 3600, two_digits(whole / 60 % 60), two_digits(whole % 60));
}

Progress::Progress(int64_t total, const char* things)
    : total_(total),
      things_(things),
      on_terminal_(::isatty(STDERR_FILENO) != 0),
      next_draw_(start_ + kQuietStart) {}

Progress::~Progress() {
  if (drawn_) std::cerr << cat('\r', std::string(kWidth, ' '), '\r');
}

void Progress::show(int64_t done) {
  if (!on_terminal_ || Clock::now() < next_draw_) return;
  next_draw_ = Clock::now() + kRedraw;
  drawn_ = true;
  std::string line = cat(100 * done / total_, "%, ", done, " of ", total_, ' ', things_, ", ",
                         clock_text(seconds()), " spent");
  if (done > 0) {
    line +=
        cat(", ",
            clock_text(seconds() * static_cast<double>(total_ - done) / static_cast<double>(done)),
            " left");
  }
  std::cerr << cat('\r', std::left, std::setw(kWidth), line);
}

double Progress::seconds() const {
  return std::chrono::duration<double>(Clock::now() - start_).count();
}

}  // namespace pplaunch
