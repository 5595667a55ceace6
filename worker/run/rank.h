// One rank's place in a run: what it was asked, what it computes on, and its connections.
#pragma once

#include <optional>

#include "worker/base/environment.h"
#include "worker/net/connect.h"
#include "worker/run/device.h"
#include "worker/run/options.h"
#include "worker/schedule/trace.h"

namespace pplaunch {

class Rank {
 public:
  // Connects to the neighbours. Must come before any use of LibTorch.
  Rank(Options asked, Environment place);

  size_t index() const { return static_cast<size_t>(job.rank); }
  size_t stages() const { return static_cast<size_t>(job.world_size); }
  bool leads() const { return job.rank == 0; }
  bool is_last() const { return job.rank + 1 == job.world_size; }

  // Towards later stages, and from the last to rank 0. Null in a job of one rank.
  Ring* ring() { return ring_ ? &*ring_ : nullptr; }
  // The other way around, for gradients. Null until every rank has called open_back().
  Ring* back() { return back_ ? &*back_ : nullptr; }
  void open_back(const Gpus& gpus);

  // Throws PeerError if a neighbour is lost.
  void check();
  void close();

  const Options options;
  const Environment job;
  const Device device;
  Trace trace;

 private:
  std::optional<Connector> connector_;
  std::optional<Ring> ring_;
  std::optional<Ring> back_;
};

}  // namespace pplaunch
