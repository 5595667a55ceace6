// What `pplaunch export` says about a model, in the archive's record extra/pplaunch.json.
#pragma once

#include <string>

namespace pplaunch {

struct Manifest {
  std::string task;        // "forward", "generate" or "train"; empty for any other file
  std::string generation;  // that field's JSON text, if there is one

  // Throws InputError, naming the model's path, for a damaged record or a newer version.
  static Manifest parse(const std::string& text, const std::string& path);
};

}  // namespace pplaunch
