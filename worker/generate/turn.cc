#include "worker/generate/turn.h"

#include <nlohmann/json.hpp>

namespace pplaunch {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Sampling, temperature, top_p)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Turn, lane, kept, past, new_rows, resumes, closed, sampling,
                                   keys)

std::string Turn::to_text() const {
  return nlohmann::json(*this).dump();
}

Turn Turn::from_text(const std::string& text) {
  return nlohmann::json::parse(text).get<Turn>();
}

}  // namespace pplaunch
