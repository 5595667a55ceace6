#include "worker/train/control.h"

#include <nlohmann/json.hpp>

#include "worker/base/error.h"

namespace pplaunch {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Settings, schedule, optimizer, learning_rate, seed, batch_size,
                                   micro_batches, done, steps, checkpoint_dir, token)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Tally, squares, save, stop_signal)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Verdict, gradient_scale, save, stop_signal)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Part, bytes, checksums)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Receipts, parts, failure)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Request, variable)

namespace {

// Unlike JSON's text, MessagePack carries NaN, and paths that are not UTF-8.
std::string pack(const nlohmann::json& json) {
  std::string bytes;
  nlohmann::json::to_msgpack(json, bytes);
  return bytes;
}

}  // namespace

std::string Settings::to_text() const {
  return pack(*this);
}

Settings Settings::from_text(const std::string& text) {
  return nlohmann::json::from_msgpack(text).get<Settings>();
}

template <typename T>
Message to_message(const T& content) {
  return {Message::Kind::kControl, pack(content)};
}

template <typename T>
T from_message(const Message& message) {
  if (message.kind != Message::Kind::kControl) throw Error("a neighbour is out of step");
  return nlohmann::json::from_msgpack(message.header).get<T>();
}

template Message to_message(const Tally&);
template Message to_message(const Verdict&);
template Message to_message(const Receipts&);
template Message to_message(const Request&);
template Tally from_message(const Message&);
template Verdict from_message(const Message&);
template Receipts from_message(const Message&);
template Request from_message(const Message&);

}  // namespace pplaunch
