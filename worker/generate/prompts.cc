#include "worker/generate/prompts.h"

#include <algorithm>
#include <filesystem>

#include "worker/base/error.h"
#include "worker/base/file.h"

namespace pplaunch {
namespace {

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
constexpr std::string_view kSpace = " \t\r\n\f\v";
// Deeper JSON would overflow the stack when it is copied or written.
constexpr int kDeepest = 64;

bool is_utf8(const std::string& text) {
  try {
    Record(text).dump();
    return text.find('\0') == std::string::npos;
  } catch (const Record::type_error&) {
    return false;
  }
}

Record ids_in(std::string text, const std::string& place) {
  const auto separates = [](char c) {
    return c == ',' || c == '[' || c == ']' || kSpace.find(c) != kSpace.npos;
  };
  std::ranges::replace_if(text, separates, ' ');
  Record ids = Record::array();
  for (const std::string& word : split(text, ' ')) {
    if (word.empty()) continue;
    const auto id = parse_integer(word);
    if (!id) {
      throw InputError(place, " has \"", word,
                       "\", which is not a token id. Write numbers, such as ",
                       "\"464 3139\", or leave out --token-ids.");
    }
    ids.push_back(*id);
  }
  return ids;
}

// A template would render a missing field as nothing, or as "None".
bool is_message(const Record& one) {
  if (!one.is_object()) return false;
  const Record content = one.value("content", Record());
  const Record calls = one.value("tool_calls", Record());
  return one.value("role", Record()).is_string() &&
         (content.is_string() || content.is_array() ||
          (content.is_null() && calls.is_array() && !calls.empty()));
}

void check_messages(const Prompt& prompt, PromptKind kind) {
  if (kind != PromptKind::kChat) {
    throw InputError(prompt.place, " has \"messages\". Add --chat to apply the chat template.");
  }
  const Record& messages = prompt.record["messages"];
  if (!messages.is_array() || messages.empty() || !std::ranges::all_of(messages, is_message)) {
    throw InputError(prompt.place, R"( has malformed "messages". Each needs a "role", and )",
                     R"(a "content" or "tool_calls". Write a list such as )",
                     R"([{"role": "user", "content": "Hello"}].)");
  }
}

Prompt checked(Record record, std::string place, PromptKind kind) {
  Prompt prompt{std::move(place), std::move(record)};
  if (!prompt.record.is_object()) prompt.record = {{"prompt", std::move(prompt.record)}};
  const bool has_prompt = prompt.record.contains("prompt");
  if (prompt.record.contains("messages") && (kind == PromptKind::kChat || !has_prompt)) {
    check_messages(prompt, kind);
    return prompt;
  }
  if (!has_prompt) {
    throw InputError(prompt.place, R"( has no field "prompt". Write {"prompt": "Once upon"}.)");
  }

  Record& content = prompt.record["prompt"];
  if (kind == PromptKind::kTokenIds && content.is_string()) {
    content = ids_in(content.get<std::string>(), prompt.place);
  }
  const bool is_ids =
      content.is_array() && std::ranges::all_of(content, &Record::is_number_integer);
  if (kind == PromptKind::kTokenIds && !is_ids) {
    throw InputError(prompt.place,
                     " is not a list of token ids. Write whole numbers: [464, 3139].");
  }
  if (content == Record("") || (is_ids && content.empty())) {
    throw InputError(prompt.place, " is an empty prompt. Give it something to continue.");
  }
  if (kind != PromptKind::kTokenIds && !content.is_string()) {
    throw InputError(prompt.place, " is not text. ",
                     is_ids ? "Add --token-ids to give ids."
                            : R"(Write one {"prompt": "Once upon"} on each line.)");
  }
  return prompt;
}

// A line ends in LF, CR LF or CR.
std::vector<std::string> lines_of(std::string_view text) {
  std::vector<std::string> lines;
  while (!text.empty()) {
    // Each of several files that were joined may have brought its own.
    if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    lines.emplace_back(line);
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<size_t>(1, text.size()));
  }
  return lines;
}

bool is_named_as_json(const std::string& path) {
  std::string ending = std::filesystem::path(path).extension();
  for (char& c : ending) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return ending == ".jsonl" || ending == ".ndjson" || ending == ".json";
}

// Also where it is broken, is spread over lines, or is what Python prints for a dict.
bool opens_json(std::string line) {
  std::erase_if(line, [](char c) { return kSpace.find(c) != kSpace.npos; });
  if (line.starts_with('[')) line.erase(0, 1);
  return line.empty() || line == "{" || line == "{}" || line.starts_with("{\"") ||
         line.starts_with("{'");
}

Record parse_line(const std::string& line, const std::string& place) {
  const auto limit_depth = [&](int depth, Record::parse_event_t, Record&) {
    if (depth > kDeepest)
      throw InputError(place, " is nested over ", kDeepest, " deep. Flatten it.");
    return true;
  };
  Record record = Record::parse(line, limit_depth, /*allow_exceptions=*/false);
  if (record.is_discarded()) {
    throw InputError(place, " is not valid JSON. Write one whole object on each line: ",
                     R"({"prompt": "Once upon"}.)");
  }
  return record;
}

}  // namespace

std::vector<Prompt> prompts_from_options(const std::vector<std::string>& texts, PromptKind kind) {
  std::vector<Prompt> prompts;
  for (const std::string& text : texts) {
    std::string place =
        texts.size() == 1 ? "--prompt" : cat("--prompt number ", prompts.size() + 1);
    if (!is_utf8(text)) throw InputError(place, " is not UTF-8. Check the terminal's encoding.");
    prompts.push_back(checked(text, std::move(place), kind));
  }
  return prompts;
}

std::vector<Prompt> prompts_from_file(const std::string& path, PromptKind kind) {
  const File file(path, "prompts");
  bool is_json = is_named_as_json(path);
  std::vector<Prompt> prompts;
  size_t number = 0;
  for (const std::string& line : lines_of(file.read(0, file.size()))) {
    std::string place = cat("line ", ++number, " of ", path);
    if (line.find_first_not_of(kSpace) == std::string::npos) continue;
    if (!is_utf8(line)) throw InputError(place, " is not UTF-8 text. Save the file as UTF-8.");
    if (prompts.empty() && opens_json(line)) is_json = true;
    Record record = is_json ? parse_line(line, place) : Record(line);
    prompts.push_back(checked(std::move(record), std::move(place), kind));
  }
  if (prompts.empty())
    throw InputError(path, " has only blank lines. Write a prompt on each line.");
  return prompts;
}

}  // namespace pplaunch
