// What the ranks of a training run tell each other besides tensors. Rank 0 decides everything.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/net/ring.h"
#include "worker/run/options.h"
#include "worker/train/checkpoint.h"

namespace pplaunch {

// Part of the plan.
struct Settings {
  Order schedule = Order::kOneForwardOneBack;
  Optimizer optimizer = Optimizer::kAdamW;
  double learning_rate = 0;
  int64_t seed = 0;
  int64_t batch_size = 0;
  int64_t micro_batches = 0;
  int64_t done = 0;  // the step of the checkpoint to resume from, or zero
  int64_t steps = 0;
  std::string checkpoint_dir;  // empty for none
  std::string token;           // of that folder

  std::string to_text() const;
  static Settings from_text(const std::string& text);
};

// After the backward passes of a step. It goes around the ring, and each rank adds its own.
struct Tally {
  double squares = 0;  // of the gradients
  bool save = false;
  int stop_signal = 0;
};

// Rank 0's answer to the tally.
struct Verdict {
  double gradient_scale = 1;
  bool save = false;
  int stop_signal = 0;
};

// After a checkpoint's parts are written. It goes around the ring too.
struct Receipts {
  std::vector<Part> parts;
  std::string failure;  // the first
};

// Asks for a variable, once training is over.
struct Request {
  size_t variable = 0;
};

// T is one of the four above.
template <typename T>
Message to_message(const T& content);
template <typename T>
T from_message(const Message& message);

// Has every rank in turn add to the content, and returns the whole on rank 0. `ring` may be null.
template <typename T, typename Add>
T gather(Ring* ring, bool leads, Add add) {
  T content = leads ? T() : from_message<T>(ring->receive());
  add(content);
  if (ring == nullptr) return content;
  ring->send(to_message(content));
  return leads ? from_message<T>(ring->receive()) : content;
}

}  // namespace pplaunch
