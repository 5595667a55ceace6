#include <fstream>
#include <map>
#include <random>

#include "tests/support/catch.h"
#include "tests/worker/scratch_folder.h"
#include "worker/base/error.h"
#include "worker/generate/transcript.h"

namespace pplaunch {
namespace {

using Texts = std::vector<std::string>;

// Each prompt's record as JSON, or else the refusal alone.
Texts read(const std::string& name, const std::string& content,
           PromptKind kind = PromptKind::kText) {
  const ScratchFolder folder;
  const std::string path = folder.write(name, content);
  Texts found;
  try {
    for (const Prompt& prompt : prompts_from_file(path, kind)) {
      found.push_back(prompt.record.at("prompt").dump());
    }
  } catch (const InputError& error) {
    return {error.what()};
  }
  return found;
}

bool says(const Texts& result, std::string_view phrase) {
  return result.size() == 1 && result[0].find(phrase) != std::string::npos;
}

// A model whose next token depends on all earlier ones. 0 ends a text.
int64_t next_token(const Tokens& text) {
  uint64_t hash = 0;
  for (const int64_t token : text) hash = draw_key(hash, static_cast<uint64_t>(token), 0);
  return static_cast<int64_t>(hash % 9);
}

// Keeps for each row the tokens that a cache would stand for.
struct FakePipeline {
  std::map<size_t, std::vector<Tokens>> lanes;

  Tokens run(const Feed& feed) {
    const Turn turn = Turn::from_text(feed.turn.to_text());
    for (const size_t lane : turn.closed) lanes.erase(lane);
    std::vector<Tokens>& rows = lanes[turn.lane];
    std::vector<Tokens> kept;
    kept.reserve(turn.kept.size());
    for (const int64_t row : turn.kept) kept.push_back(rows.at(static_cast<size_t>(row)));
    if (!turn.resumes) rows = kept;
    const auto count = static_cast<size_t>(feed.rows);
    const size_t first = turn.new_rows > 0 ? rows.size() - (turn.resumes ? count : 0) : 0;
    rows.resize(first + count);

    const size_t length = feed.ids.size() / count;
    const size_t width =
        length + (turn.new_rows > 0 ? rows[first].size() : static_cast<size_t>(turn.past));
    REQUIRE(feed.mask.size() == count * width);
    CHECK(std::ssize(feed.ids) <= kMostPromptTokens);
    Tokens chosen;
    for (size_t row = 0; row < count; ++row) {
      Tokens& text = rows[first + row];
      for (size_t at = 0; at < length; ++at) {
        if (feed.mask[row * width + width - length + at] == 0) continue;
        if (feed.positions[row * length + at] != std::ssize(text)) FAIL("a wrong position");
        text.push_back(feed.ids[row * length + at]);
      }
      Tokens mask(width - text.size(), 0);
      mask.resize(width, 1);
      CHECK(std::ranges::equal(mask, std::span(feed.mask).subspan(row * width, width)));
      chosen.push_back(next_token(text));
    }
    return chosen;
  }
};

}  // namespace

TEST_CASE("a text file has a prompt on each line, however its lines end") {
  const Texts expected{R"(" a ")", R"("{b}")", R"("é")"};
  CHECK(read("p.txt", " a \n{b}\né") == expected);
  CHECK(read("p.txt", "\xef\xbb\xbf a \r\n\r\n \t\r\n{b}\r\né\r\n") == expected);
  CHECK(read("p.txt", " a \r{b}\r\xef\xbb\xbfé\r") == expected);
}

TEST_CASE("JSON Lines are told by the file's name or by its first line") {
  CHECK(read("p.JSONL", "\"a\\nb\"\n{\"prompt\": \"c\"}") == Texts{R"("a\nb")", R"("c")"});
  CHECK(read("p", "\n {\"prompt\": \"c\"}\n") == Texts{R"("c")"});
  CHECK(read("p", "\"a\"") == Texts{R"("\"a\"")"});
  CHECK(read("p.jsonl", "[1, 2]\n{\"prompt\": \"3,4\"}", PromptKind::kTokenIds) ==
        Texts{"[1,2]", "[3,4]"});
}

TEST_CASE("broken JSON is not taken for text, whatever the file's name") {
  for (const std::string first : {R"({"prompt": "a"},)", R"( { "prompt": "a)", "{'prompt': 'a'}",
                                  R"([{"prompt": "a"},)", "{", "["}) {
    CHECK(says(read("p.txt", first + "\n" + R"({"prompt": "b"})"), "is not valid JSON"));
  }
  CHECK(read("p.txt", "{name} is") == Texts{R"("{name} is")"});
  CHECK(read("p.txt", "[INST] a") == Texts{R"("[INST] a")"});
}

TEST_CASE("a message needs a role, and content or tool calls") {
  const auto chat = [](const std::string& message) {
    return read("p", R"({"prompt": "a", "messages": [)" + message + "]}", PromptKind::kChat);
  };
  for (const char* bad :
       {R"({"role": "user"})", R"({"role": "user", "text": "a"})",
        R"({"role": "user", "content": null})", R"({"role": null, "content": "a"})",
        R"({"role": "assistant", "tool_calls": []})"}) {
    CHECK(says(chat(bad), R"(Each needs a "role", and a "content" or "tool_calls")"));
  }
  for (const char* good : {R"({"role": "user", "content": ""})",
                           R"({"role": "user", "content": [{"type": "text", "text": "a"}]})",
                           R"({"role": "assistant", "content": null, "tool_calls": [{}]})"}) {
    CHECK(chat(good) == Texts{R"("a")"});
  }
}

TEST_CASE("a bad line of prompts is named") {
  CHECK(says(read("p", "a\r\n\r\ncaf\xe9"), "line 3 of"));
  CHECK(says(read("p", std::string("a\0b\0", 4)), "Save the file as UTF-8"));
  CHECK(says(read("p", "\n \n"), "only blank lines"));
  CHECK(says(read("p.jsonl", R"({"prompt": "a"},)"), "not valid JSON"));
  CHECK(says(read("p.jsonl", R"({"text": "a"})"), "no field \"prompt\""));
  CHECK(says(read("p.jsonl", R"({"prompt": ""})"), "empty prompt"));
  CHECK(says(read("p.jsonl", R"({"prompt": null})"), "not text"));
  CHECK(says(read("p.jsonl", "[1]"), "Add --token-ids"));
  CHECK(says(read("p.jsonl", R"({"messages": []})"), "Add --chat"));
  CHECK(says(read("p.jsonl", R"({"messages": ["a"]})", PromptKind::kChat), "malformed"));
  CHECK(says(read("p.jsonl", "[1.5]", PromptKind::kTokenIds), "not a list of token ids"));
  CHECK(says(read("p", "1 two", PromptKind::kTokenIds), "\"two\", which is not a token id"));
  CHECK(says(read("p.jsonl", std::string(100000, '[')), "nested"));
}

TEST_CASE("in any lanes, each prompt gets the text that it would get alone") {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): a failure must repeat
  const auto up_to = [&](int64_t most) {
    return std::uniform_int_distribution<int64_t>(1, most)(random);
  };
  for (int trial = 0; trial < 60; ++trial) {
    const Lanes lanes{up_to(4), up_to(9)};
    const int64_t contexts[] = {900, 3 * kMostPromptTokens, 12, 12, 12};
    const Rules rules{.max_new_tokens = up_to(12), .context = contexts[trial % 5], .ends = {0}};
    std::vector<Tokens> texts(static_cast<size_t>(up_to(40)));
    for (Tokens& text : texts) text.assign(static_cast<size_t>(up_to(rules.context)), up_to(99));
    Batcher batcher(texts, lanes, rules);
    std::vector<Tokens> expected = texts;
    for (Tokens& text : expected) {
      const int64_t most = std::min(std::ssize(text) + rules.max_new_tokens, rules.context + 1);
      while (text.back() != 0 && std::ssize(text) < most) text.push_back(next_token(text));
    }

    FakePipeline pipeline;
    std::deque<Tokens> in_flight;
    for (;; in_flight.pop_front()) {
      while (const auto feed = batcher.next()) {
        in_flight.push_back(pipeline.run(*feed));
        CHECK(std::ssize(pipeline.lanes[feed->turn.lane]) <= lanes.rows);
        CHECK(pipeline.lanes.size() == in_flight.size());
      }
      if (in_flight.empty()) break;
      for (const Chosen& chosen : batcher.collect(in_flight.front())) {
        texts[chosen.prompt].push_back(chosen.token);
      }
    }
    CHECK(texts == expected);
  }
}

TEST_CASE("a draw hardly ever changes when the probabilities are rounded otherwise") {
  std::vector<float> flat(20000, 1.0F / 20000);
  std::vector<float> rounded = flat;
  for (size_t i = 0; i < flat.size(); ++i) rounded[i] *= i < flat.size() / 2 ? 1.0001F : 0.9999F;
  for (uint64_t key = 0; key < 50; ++key) CHECK(draw(flat, 1, key) == draw(rounded, 1, key));
}

TEST_CASE("a lone text comes out as it is made, in whole characters") {
  const Texts spelled{"a", "a\xef\xbf\xbd", "aé", "aé\xef\xbf\xbd"};
  std::ostringstream out;
  Transcript transcript({{}}, [&](size_t, const Tokens& ids) { return spelled.at(ids.size() - 1); },
                        out, {});
  for (const std::string_view shown : {"a", "a", "aé"}) {
    transcript.add({});
    CHECK(out.str() == shown);
  }
  transcript.add({.ending = Ending::kLength});
  CHECK(out.str() == spelled.back() + "\n");
}

}  // namespace pplaunch
