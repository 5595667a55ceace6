// Where a graph may be cut, and what must cross there. Position p lies just before step p.
//
// Every value that is live at a cut is copied to the next stage. A cut is allowed unless the copy
// could be told from the original.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "worker/graph/graph.h"

namespace pplaunch {

// An input whose next value is an output, such as a key-value cache. One stage keeps it between
// runs, so it is never sent, and no cut falls among the steps that use it or a view of it.
struct Resident {
  ValueId before = 0;
  ValueId after = 0;
  double bytes = 0;  // the most that it takes, over all micro-batches
};

class Cuts {
 public:
  explicit Cuts(const Graph& graph, std::vector<Resident> residents = {});

  // The values made before the position and needed at or after it, stored and resident ones aside.
  const std::vector<ValueId>& live(size_t position) const { return live_.at(position); }

  // Why the graph must not be cut there. Empty where it may be.
  const std::string& obstacle(size_t position) const { return obstacles_.at(position); }

  // The positions between two steps that have no obstacle.
  std::vector<size_t> allowed() const;

  // The last step that reads the value; the number of steps for an output of the model.
  size_t last_use(ValueId value) const { return last_use_.at(value); }

  // Whether any step after this one writes to memory that the value may share.
  bool is_written_after(ValueId value, size_t step) const {
    return write_end_.at(value) > step + 1;
  }

  bool is_written(ValueId value) const { return write_end_.at(value) > 0; }

  // A stored value that the model overwrites as it runs, if there is one.
  std::optional<ValueId> state() const { return state_; }

  // Those that a stage of steps [begin, end) keeps, in the order in which they were given.
  std::vector<Resident> residents(size_t begin, size_t end) const;
  double resident_bytes(size_t begin, size_t end) const {
    return resident_bytes_before_.at(end) - resident_bytes_before_.at(begin);
  }

 private:
  void find_live_values(const Graph& graph);
  void find_obstacles(const Graph& graph);

  std::vector<Resident> residents_;
  std::vector<size_t> homes_;  // for each resident, the first step that uses it
  std::vector<double> resident_bytes_before_;
  std::vector<size_t> last_use_;
  std::vector<size_t> write_end_;
  std::vector<std::vector<ValueId>> live_;
  std::vector<std::string> obstacles_;
  std::optional<ValueId> state_;
};

}  // namespace pplaunch
