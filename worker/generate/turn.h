// What every stage is told with one pass of a micro-batch, ahead of its values.
//
// A micro-batch lives in a lane, for which each stage keeps the caches of its own layers. A turn
// first narrows those to the rows that go on. Then it either gives each of them one more token, or
// reads new prompts, whose rows come after them from the lane's next turn on. A long prompt is read
// in chunks, over several turns of its lane, and only the first of those narrows.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/generate/sampling.h"

namespace pplaunch {

struct Turn {
  size_t lane = 0;
  std::vector<int64_t> kept;   // the rows that go on, in order
  int64_t past = 0;            // the length of the longest of them; all are padded on the left
  int64_t new_rows = 0;        // if not zero, this turn reads that many prompts
  bool resumes = false;        // whether it reads on where the lane's last turn stopped
  std::vector<size_t> closed;  // other lanes, whose caches are no longer needed
  Sampling sampling;
  std::vector<uint64_t> keys;  // for drawing each row's token

  std::string to_text() const;
  static Turn from_text(const std::string& text);
};

}  // namespace pplaunch
