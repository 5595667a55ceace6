// One checkpoint: a folder with a safetensors part from each stage, and a manifest.
//
// The manifest is written last, when every part is durable, so a folder without one is not a
// checkpoint. Tensors are found by name, in whichever part, so any number of stages can resume.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "worker/base/buffer.h"
#include "worker/data/safetensors.h"

namespace pplaunch {

struct Part {
  uint64_t bytes = 0;
  std::map<std::string, std::string> checksums;  // by tensor
};

struct Checkpoint {
  std::string model;  // its identity
  std::string optimizer;
  int64_t step = 0;      // how many are done
  int64_t next_row = 0;  // of the input
  // With the step, this is all the random state: see Passes.
  int64_t seed = 0;
  // These may change on resuming, and are kept only to say so.
  int64_t rows = 0;
  int64_t batch_size = 0;
  double learning_rate = 0;
  std::vector<Part> parts;  // by stage

  // Throws InputError for a newer format, and Error with the cause alone for one that is not whole.
  static Checkpoint read(const std::filesystem::path& folder);
  void write(const std::filesystem::path& folder) const;
};

inline constexpr std::string_view kManifestName = "manifest.json";
std::string part_name(size_t stage);

// Fletcher's two running sums, over 64-bit words, as 32 hexadecimal digits.
std::string checksum(const Buffer& bytes);

class CheckpointReader {
 public:
  explicit CheckpointReader(std::filesystem::path folder);

  // Its contiguous bytes. Throws InputError where it is missing, has another shape, or has changed.
  Buffer read(const std::string& name, const Shape& shape) const;

 private:
  struct Entry {
    size_t part;
    StoredTensor tensor;
    std::string checksum;
  };

  [[noreturn]] void damaged(const std::string& cause) const;

  std::filesystem::path folder_;
  std::vector<File> files_;
  std::map<std::string, Entry> entries_;
};

}  // namespace pplaunch
