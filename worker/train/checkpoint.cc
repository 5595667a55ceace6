#include "worker/train/checkpoint.h"

#include <cstring>
#include <iomanip>

#include <nlohmann/json.hpp>

#include "worker/base/error.h"
#include "worker/data/atomic_file.h"

namespace pplaunch {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr int kVersion = 1;

Checkpoint from_json(const Json& json) {
  Checkpoint checkpoint{.model = json.at("model"),
                        .optimizer = json.at("optimizer"),
                        .step = json.at("step"),
                        .next_row = json.at("next_row"),
                        .seed = json.at("seed"),
                        .rows = json.at("rows"),
                        .batch_size = json.at("batch_size"),
                        .learning_rate = json.at("learning_rate")};
  for (const Json& part : json.at("parts")) {
    checkpoint.parts.push_back(
        {part.at("bytes"), part.at("checksums").get<std::map<std::string, std::string>>()});
  }
  if (checkpoint.step < 1 || checkpoint.next_row < 0) throw Error("its manifest is damaged");
  return checkpoint;
}

}  // namespace

Checkpoint Checkpoint::read(const fs::path& folder) {
  std::error_code error;
  if (fs::file_size(folder / kManifestName, error) == 0) throw Error("its manifest is empty");
  const File file(folder / kManifestName, "checkpoint");
  Checkpoint checkpoint;
  try {
    const Json json = Json::parse(file.read(0, file.size()));
    if (const int version = json.at("version"); version > kVersion) {
      throw InputError(folder.string(), " is from a newer pplaunch, and has format ", version,
                       ". This one reads up to ", kVersion, ". Upgrade pplaunch.");
    }
    checkpoint = from_json(json);
  } catch (const Json::exception&) {
    throw Error("its manifest is damaged");
  }
  for (size_t stage = 0; stage < checkpoint.parts.size(); ++stage) {
    const uint64_t bytes = fs::file_size(folder / part_name(stage), error);
    if (error == std::errc::no_such_file_or_directory) throw Error("it lacks ", part_name(stage));
    if (error) {
      throw InputError("cannot read ", (folder / part_name(stage)).string(), ": ", error.message(),
                       ". Mend that, or move its folder away to resume from the one before.");
    }
    if (bytes != checkpoint.parts[stage].bytes) {
      throw Error(part_name(stage), " has ", bytes, " bytes, not ", checkpoint.parts[stage].bytes);
    }
  }
  return checkpoint;
}

void Checkpoint::write(const fs::path& folder) const {
  Json json = {{"version", kVersion}, {"model", model},           {"optimizer", optimizer},
               {"step", step},        {"next_row", next_row},     {"seed", seed},
               {"rows", rows},        {"batch_size", batch_size}, {"learning_rate", learning_rate}};
  for (const Part& part : parts) {
    json["parts"].push_back({{"bytes", part.bytes}, {"checksums", part.checksums}});
  }
  AtomicFile file(folder / kManifestName, "checkpoint");
  file.append(json.dump(1) + '\n');
  file.commit();
}

std::string part_name(size_t stage) {
  return cat("stage-", stage, ".safetensors");
}

std::string checksum(const Buffer& bytes) {
  uint64_t sum = 0;
  uint64_t sum_of_sums = 0;
  const auto add = [&](size_t at, size_t count) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data.get() + at, count);
    sum_of_sums += sum += word;
  };
  const size_t rest = bytes.size % sizeof sum;
  for (size_t at = 0; at < bytes.size - rest; at += sizeof sum) add(at, sizeof sum);
  if (rest > 0) add(bytes.size - rest, rest);
  return cat(std::hex, std::setfill('0'), std::setw(16), sum, std::setw(16), sum_of_sums);
}

CheckpointReader::CheckpointReader(fs::path folder) : folder_(std::move(folder)) {
  try {
    for (const Part& part : Checkpoint::read(folder_).parts) {
      const size_t index = files_.size();
      const File& file = files_.emplace_back(folder_ / part_name(index), "checkpoint");
      for (const StoredTensor& tensor : read_safetensors_index(file)) {
        const auto sum = part.checksums.find(tensor.name);
        if (sum != part.checksums.end()) entries_[tensor.name] = {index, tensor, sum->second};
      }
    }
  } catch (const Error& error) {
    // Without the remedy for a file that the user could copy again.
    const std::string cause = error.what();
    damaged(cause.substr(0, cause.find(". ")));
  }
}

Buffer CheckpointReader::read(const std::string& name, const Shape& shape) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) damaged(cat("it lacks ", name));
  const auto& [part, tensor, sum] = found->second;
  if (tensor.shape != shape)
    damaged(cat(name, " is ", tensor.shape.text(), ", not ", shape.text()));
  Buffer bytes = files_[part].map(tensor.offset, tensor.size);
  if (checksum(bytes) != sum) damaged(cat(name, " in ", part_name(part), " has changed"));
  return bytes;
}

void CheckpointReader::damaged(const std::string& cause) const {
  throw InputError("cannot resume from ", folder_.string(), ": ", cause,
                   ". Move that folder away to resume from the checkpoint before it.");
}

}  // namespace pplaunch
