#include "rendezvous/member/dialer.h"

#include <algorithm>
#include <utility>

#include "rendezvous/timing.h"

namespace pplaunch {

Dialer::Moves Dialer::tick(TimePoint now) {
  Moves moves;
  if (trial_ && now >= trial_ends_) {
    moves.hang_up = std::exchange(trial_, std::nullopt);
    ++unanswered_;
    next_dial_ = now;
  }
  if (const Deadline due = deadline(); !trial_ && due && now >= *due) {
    moves.dial = trial_ = ++dials_;
    trial_is_open_ = false;
    moves.patience = heard_at_
                         ? timing::kRedial
                         : std::min(timing::kFirstDial * (1 + unanswered_), timing::kLongestDial);
    trial_ends_ = now + moves.patience;
  }
  return moves;
}

Deadline Dialer::deadline() const {
  if (trial_) return trial_ends_;
  if (!current_) return next_dial_;
  return silence_ ? Deadline(std::max(next_dial_, *heard_at_ + *silence_)) : std::nullopt;
}

void Dialer::opened(LinkId link) {
  if (link == trial_) trial_is_open_ = true;
}

void Dialer::closed(LinkId link, TimePoint now) {
  if (link == current_) {
    current_.reset();
    broken_since_ = now;
  } else if (link == trial_) {
    end_trial(now);
  }
}

void Dialer::end_trial(TimePoint now) {
  trial_.reset();
  pause_ = std::clamp(2 * pause_, timing::kShortestDialPause, timing::kLongestDialPause);
  next_dial_ = now + pause_;
}

std::optional<LinkId> Dialer::answered(LinkId link, TimePoint now) {
  heard_at_ = now;
  broken_since_.reset();
  pause_ = {};
  const std::optional<LinkId> other = link == current_ ? trial_ : current_;
  current_ = link;
  trial_.reset();
  return other;
}

std::vector<LinkId> Dialer::open_links() const {
  std::vector<LinkId> links;
  if (current_) links.push_back(*current_);
  if (trial_ && trial_is_open_) links.push_back(*trial_);
  return links;
}

}  // namespace pplaunch
