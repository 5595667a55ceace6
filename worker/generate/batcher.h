// Decides which prompts share a micro-batch and what each turn feeds to the model.
//
// Prompts start in order. A row leaves its lane when its text ends, and waiting prompts take its
// place, so the caches never hold more rows than the lanes have room for.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "worker/generate/turn.h"

namespace pplaunch {

using Tokens = std::vector<int64_t>;

struct Lanes {
  int64_t count = 1;
  int64_t rows = 1;  // the most in each
};

// A turn reads no more tokens than this, padding included. Its mask has a row for each of them, so
// a longer prompt in one turn would take memory that grows with the square of its length.
inline constexpr int64_t kMostPromptTokens = 2048;

struct Rules {
  int64_t max_new_tokens = 1;
  int64_t context = 1;
  Tokens ends;  // end-of-sequence tokens
  int64_t padding = 0;
  Sampling sampling;
  uint64_t seed = 0;
};

enum class Ending { kEndToken, kLength, kContext };

// The model's inputs, row by row.
struct Feed {
  Turn turn;
  int64_t rows = 0;
  Tokens ids;
  Tokens mask;
  Tokens positions;
};

struct Chosen {
  size_t prompt = 0;
  int64_t token = 0;
  std::optional<Ending> ending;
};

class Batcher {
 public:
  // No prompt may be empty, or longer than the context.
  Batcher(std::vector<Tokens> prompts, Lanes lanes, Rules rules);

  // Empty while every lane that has work is in flight.
  std::optional<Feed> next();

  // Takes the tokens of the oldest turn in flight. Gives none while its prompt is partly read.
  std::vector<Chosen> collect(std::span<const int64_t> tokens);

 private:
  struct Row {
    size_t prompt = 0;
    int64_t length = 0;  // of what the caches hold of it, once its turn is over
    int64_t made = 0;
    int64_t last = 0;
    bool ended = false;
  };
  struct Flight {
    size_t lane;
    size_t first_row;
  };

  bool is_reading(const std::vector<Row>& rows) const;
  size_t prompts_to_start(const std::vector<Row>& rows) const;
  void read_prompts(std::span<Row> rows, Feed& feed);
  static void continue_rows(std::vector<Row>& rows, Feed& feed);
  std::optional<Ending> ending_of(const Row& row) const;

  std::vector<Tokens> prompts_;  // each is emptied once it has been read
  size_t started_ = 0;
  int64_t most_rows_;
  Rules rules_;
  std::vector<std::vector<Row>> lanes_;
  std::deque<size_t> idle_;
  std::deque<Flight> in_flight_;
  std::vector<size_t> closed_;
};

}  // namespace pplaunch
