// What a file that was exported for generation says about itself, checked against its graph.
//
// The graph takes ids [B,T], a mask [B,P+T], positions [B,T] and then the caches, each
// [B, heads, P, head size]. It gives the last position's logits [B,V], and then the new caches.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "worker/generate/batcher.h"
#include "worker/generate/tokenizer.h"
#include "worker/graph/cuts.h"
#include "worker/model/manifest.h"

namespace pplaunch {

struct Cache {
  ValueId before = 0;
  ValueId after = 0;
  const DType* dtype = nullptr;
  int64_t heads = 0;
  int64_t head_size = 0;

  Shape shape(int64_t rows, int64_t length) const {
    return {dtype, {rows, heads, length, head_size}};
  }
};

struct Decoder {
  int64_t context = 0;
  int64_t vocabulary = 0;
  Tokens ends;
  int64_t padding = 0;
  std::optional<ChatFormat> chat;

  ValueId ids = 0;
  ValueId mask = 0;
  ValueId positions = 0;
  ValueId logits = 0;
  std::vector<Cache> caches;

  // Throws InputError, naming `path`, for any other kind of file.
  static Decoder read(const Graph& graph, const Manifest& manifest, const std::string& path);

  // The caches, sized for this many tokens in all.
  std::vector<Resident> residents(int64_t tokens = 0) const;

  Arguments arguments(int64_t rows, int64_t past, int64_t length) const;

  // Throws InputError unless the model can continue the prompt.
  void check(const Tokens& prompt, const std::string& place) const;
};

}  // namespace pplaunch
