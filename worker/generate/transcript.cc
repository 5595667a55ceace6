#include "worker/generate/transcript.h"

#include <algorithm>
#include <cerrno>

#include "worker/base/error.h"

namespace pplaunch {
namespace {

constexpr int kRecordVersion = 1;

// What a tokenizer gives for the bytes of a character that has only begun.
constexpr std::string_view kReplacement = "\xef\xbf\xbd";

std::string_view name_of(Ending ending) {
  switch (ending) {
    case Ending::kEndToken:
      return "eos";
    case Ending::kLength:
      return "length";
    case Ending::kContext:
      return "context";
  }
  return {};
}

}  // namespace

Transcript::Transcript(std::vector<Prompt> prompts, Decode decode, std::ostream& out,
                       const std::optional<std::string>& path)
    : prompts_(std::move(prompts)), decode_(std::move(decode)), out_(out) {
  if (path) file_.emplace(*path);
}

void Transcript::add(const Chosen& chosen) {
  Text& text = unwritten_[chosen.prompt];
  text.tokens.push_back(chosen.token);
  text.ending = chosen.ending;
  ++tokens_;
  if (chosen.ending) ++ended_;
  if (chosen.ending == Ending::kContext) ++stopped_by_context_;
  if (prompts_.size() == 1) stream(text);

  for (auto next = unwritten_.begin();
       next != unwritten_.end() && next->first == written_ && next->second.ending;
       next = unwritten_.erase(next), ++written_) {
    if (file_) {
      write(written_, next->second);
    } else if (prompts_.size() > 1) {
      print(text_of(written_, next->second.tokens) + '\n');
    }
  }
}

void Transcript::finish() {
  if (file_) file_->commit();
}

std::string Transcript::text_of(size_t prompt, const Tokens& tokens) const {
  if (decode_) return decode_(prompt, tokens);
  std::vector<std::string> ids;
  for (const int64_t token : tokens) ids.push_back(std::to_string(token));
  return join(ids, " ");
}

// What a token spells depends on its neighbours, so each one has the whole text decoded again.
void Transcript::stream(const Text& text) {
  std::string whole = text_of(0, text.tokens);
  if (text.ending) whole += '\n';
  while (whole.ends_with(kReplacement)) whole.resize(whole.size() - kReplacement.size());
  // A decoder may take back what it gave, as when a bad byte spoils those before it.
  if (!whole.starts_with(streamed_) && !text.ending) return;
  auto same = static_cast<size_t>(std::ranges::mismatch(whole, streamed_).in1 - whole.begin());
  while (same > 0 && (whole[same] & 0xc0) == 0x80) --same;
  print(std::string_view(whole).substr(same));
  streamed_ = std::move(whole);
}

void Transcript::write(size_t prompt, const Text& text) {
  Record record = std::move(prompts_[prompt].record);
  if (decode_) record["text"] = decode_(prompt, text.tokens);
  record["token_ids"] = text.tokens;
  record["finish_reason"] = name_of(*text.ending);
  record["version"] = kRecordVersion;
  file_->append(record.dump() + '\n');
}

void Transcript::print(std::string_view text) {
  if (!(out_ << text << std::flush)) throw Error("cannot write to stdout: ", error_text(errno));
}

}  // namespace pplaunch
