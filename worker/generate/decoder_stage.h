// One rank's layers of a decoder, with their caches. The last stage also chooses the tokens.
#pragma once

#include <map>
#include <vector>

#include "worker/generate/decoder.h"
#include "worker/graph/planner.h"
#include "worker/model/stage.h"

namespace pplaunch {

class DecoderStage {
 public:
  DecoderStage(const Model& model, const Decoder& decoder, const Bounds& bounds, size_t index);

  // The first stage's values.
  Stack values_of(const Feed& feed) const;

  // Takes and gives the values at its cuts, followed by the turn. The last stage gives only a list
  // of token ids.
  Stack run(Stack values, const std::function<void()>& between_steps);

 private:
  using Tensors = std::vector<at::Tensor>;  // parallel to caches_

  // Both are empty where they have no rows.
  struct Lane {
    Tensors running;
    Tensors joining;  // from the last turn, if that read prompts
  };

  DecoderStage(const Model& model, const Decoder& decoder, const Cuts& cuts, size_t begin,
               size_t end, size_t later_stages);
  void regroup(Lane& lane, const Turn& turn) const;

  c10::Device device_;
  bool is_last_;
  std::map<ValueId, Tokens Feed::*> inputs_;
  std::vector<Cache> caches_;
  Stage stage_;
  std::map<size_t, Lane> lanes_;
};

}  // namespace pplaunch
