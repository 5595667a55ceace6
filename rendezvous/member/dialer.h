// Keeps one working connection to the coordinator. Pure.
//
// In a silence it tries a second connection beside the first, and gives up the first only once the
// second has been answered. Closing first would look to the coordinator like this agent's death.
#pragma once

#include <optional>
#include <vector>

#include "rendezvous/messages.h"

namespace pplaunch {

class Dialer {
 public:
  struct Moves {
    std::optional<LinkId> hang_up;
    std::optional<LinkId> dial;
    Duration patience{};  // For that dial.
  };

  // `silence` is how long the coordinator may rightly say nothing. Empty for as long as it likes.
  Dialer(std::optional<Duration> silence, TimePoint now) : silence_(silence), next_dial_(now) {}

  Moves tick(TimePoint now);
  Deadline deadline() const;

  void opened(LinkId link);
  void closed(LinkId link, TimePoint now);

  // The coordinator has acknowledged a new status. Returns the connection that is now needless, if
  // any.
  std::optional<LinkId> answered(LinkId link, TimePoint now);

  bool knows(LinkId link) const { return link == current_ || link == trial_; }
  std::vector<LinkId> open_links() const;

  // When the connection that had worked was closed, unless another has worked since.
  Deadline broken_since() const { return broken_since_; }

 private:
  void end_trial(TimePoint now);

  std::optional<Duration> silence_;
  std::optional<LinkId> current_;
  std::optional<LinkId> trial_;
  bool trial_is_open_ = false;
  TimePoint trial_ends_;
  TimePoint next_dial_;
  Deadline heard_at_;
  Deadline broken_since_;
  Duration pause_{};
  int unanswered_ = 0;
  LinkId dials_ = 0;
};

}  // namespace pplaunch
