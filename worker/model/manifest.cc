#include "worker/model/manifest.h"

#include <nlohmann/json.hpp>

#include "worker/base/error.h"

namespace pplaunch {
namespace {

constexpr int kVersion = 1;

}  // namespace

Manifest Manifest::parse(const std::string& text, const std::string& path) {
  try {
    const auto json = nlohmann::json::parse(text);
    if (const int version = json.at("version").get<int>(); version > kVersion) {
      throw InputError(path, " is from a newer pplaunch, and has version ", version,
                       " of pplaunch.json. This one reads up to ", kVersion,
                       ". Upgrade pplaunch, or export the model again.");
    }
    return {json.at("task").get<std::string>(),
            json.contains("generation") ? json["generation"].dump() : ""};
  } catch (const nlohmann::json::exception&) {
    throw InputError(path, " is damaged: its record pplaunch.json cannot be read. ",
                     "Export the model again.");
  }
}

}  // namespace pplaunch
