#include "worker/generate/batcher.h"

#include <algorithm>
#include <utility>

#include "worker/base/error.h"

namespace pplaunch {
namespace {

// A lane's rows stand still for the turn that reads prompts, so it waits until this part is free.
constexpr int64_t kFreePart = 4;

}  // namespace

Batcher::Batcher(std::vector<Tokens> prompts, Lanes lanes, Rules rules)
    : prompts_(std::move(prompts)),
      most_rows_(lanes.rows),
      rules_(std::move(rules)),
      lanes_(static_cast<size_t>(lanes.count)) {
  for (size_t lane = 0; lane < lanes_.size(); ++lane) idle_.push_back(lane);
}

std::optional<Feed> Batcher::next() {
  while (!idle_.empty()) {
    Feed feed{.turn = {.lane = idle_.front(), .sampling = rules_.sampling}};
    idle_.pop_front();
    Turn& turn = feed.turn;
    std::vector<Row>& rows = lanes_[turn.lane];
    for (size_t i = 0; i < rows.size(); ++i) {
      if (rows[i].ended) continue;
      turn.kept.push_back(static_cast<int64_t>(i));
      turn.past = std::max(turn.past, rows[i].length);
    }
    std::erase_if(rows, [](const Row& row) { return row.ended; });

    turn.resumes = is_reading(rows);
    const size_t count = turn.resumes ? 1 : prompts_to_start(rows);
    if (count == 0 && rows.empty()) {
      closed_.push_back(turn.lane);
      continue;
    }
    for (size_t i = 0; i < count && !turn.resumes; ++i) rows.push_back({.prompt = started_++});
    const size_t first_row = count > 0 ? rows.size() - count : 0;
    if (count > 0) {
      read_prompts(std::span(rows).last(count), feed);
    } else {
      continue_rows(rows, feed);
    }
    for (const Row& row : std::span(rows).subspan(first_row)) {
      turn.keys.push_back(draw_key(rules_.seed, row.prompt, static_cast<uint64_t>(row.made)));
    }
    turn.closed = std::exchange(closed_, {});
    in_flight_.push_back({turn.lane, first_row});
    return feed;
  }
  return std::nullopt;
}

bool Batcher::is_reading(const std::vector<Row>& rows) const {
  return !rows.empty() && !prompts_[rows.back().prompt].empty();
}

size_t Batcher::prompts_to_start(const std::vector<Row>& rows) const {
  const int64_t room = most_rows_ - std::ssize(rows);
  if (room * kFreePart < most_rows_) return 0;
  // Every empty lane gets its share, so that all stages have work.
  const auto empty = std::max<int64_t>(1, std::ranges::count(lanes_, 0, &std::vector<Row>::size));
  const auto waiting = static_cast<int64_t>(prompts_.size() - started_);
  const int64_t most = std::min(room, (waiting + empty - 1) / empty);
  int64_t count = 0;
  for (int64_t longest = 0; count < most; ++count) {
    longest = std::max(longest, std::ssize(prompts_[started_ + static_cast<size_t>(count)]));
    if (count > 0 && (count + 1) * longest > kMostPromptTokens) break;
  }
  return static_cast<size_t>(count);
}

// Several prompts always fit one turn, so only a lone one has a past or leaves a rest.
void Batcher::read_prompts(std::span<Row> rows, Feed& feed) {
  const int64_t past = rows.front().length;
  int64_t longest = 0;
  for (const Row& row : rows) longest = std::max(longest, std::ssize(prompts_[row.prompt]));
  const int64_t length = std::min(longest - past, kMostPromptTokens);
  for (Row& row : rows) {
    Tokens& prompt = prompts_[row.prompt];
    row.length = std::min(past + length, std::ssize(prompt));
    feed.mask.insert(feed.mask.end(), static_cast<size_t>(past), 1);
    for (int64_t at = row.length - length; at < row.length; ++at) {
      feed.ids.push_back(at < 0 ? rules_.padding : prompt[static_cast<size_t>(at)]);
      feed.mask.push_back(at < 0 ? 0 : 1);
      feed.positions.push_back(std::max<int64_t>(at, 0));
    }
    if (row.length == std::ssize(prompt)) prompt = Tokens();
  }
  feed.rows = feed.turn.new_rows = std::ssize(rows);
}

void Batcher::continue_rows(std::vector<Row>& rows, Feed& feed) {
  for (Row& row : rows) {
    feed.ids.push_back(row.last);
    feed.positions.push_back(row.length);
    feed.mask.insert(feed.mask.end(), static_cast<size_t>(feed.turn.past - row.length), 0);
    feed.mask.insert(feed.mask.end(), static_cast<size_t>(++row.length), 1);
  }
  feed.rows = std::ssize(rows);
}

std::vector<Chosen> Batcher::collect(std::span<const int64_t> tokens) {
  const auto [lane, first_row] = in_flight_.front();
  in_flight_.pop_front();
  idle_.push_back(lane);
  const std::span<Row> rows = std::span(lanes_[lane]).subspan(first_row);
  if (tokens.size() != rows.size()) {
    throw Error("the last stage chose ", tokens.size(), " tokens for ", rows.size(), " rows");
  }
  if (is_reading(lanes_[lane])) return {};
  std::vector<Chosen> chosen;
  for (Row& row : rows) {
    row.last = tokens[chosen.size()];
    ++row.made;
    row.ended = chosen.emplace_back(row.prompt, row.last, ending_of(row)).ending.has_value();
  }
  return chosen;
}

std::optional<Ending> Batcher::ending_of(const Row& row) const {
  if (std::ranges::count(rules_.ends, row.last) > 0) return Ending::kEndToken;
  if (row.made >= rules_.max_new_tokens) return Ending::kLength;
  if (row.length >= rules_.context) return Ending::kContext;
  return std::nullopt;
}

}  // namespace pplaunch
