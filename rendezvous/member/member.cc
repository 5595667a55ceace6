#include "rendezvous/member/member.h"

#include <algorithm>
#include <utility>

#include "rendezvous/timing.h"
#include "rendezvous/verdict/conclusion.h"
#include "system/text.h"

namespace pplaunch {
namespace {

std::optional<Duration> longest_silence(const Identity& who) {
  if (!who.node_timeout) return std::nullopt;
  return std::min(3 * *timing::heartbeat(who), *timing::heartbeat(who) + timing::kRedialAllowance);
}

bool passed(Deadline deadline, TimePoint now) {
  return deadline && now >= *deadline;
}

}  // namespace

Member::Member(Identity who, std::uint16_t free_port, Destination coordinator, TimePoint now)
    : status_{.who = std::move(who), .free_port = free_port},
      coordinator_(std::move(coordinator)),
      dialer_(longest_silence(status_.who), now),
      waiting_(concat("for the coordinator at ", coordinator_.name, ": no answer")),
      waiting_since_(now) {
  if (coordinator_.patience) join_until_ = now + *coordinator_.patience;
}

Member::Effects Member::step(const Event& event, TimePoint now) {
  if (done_) return {};
  std::visit([&](const auto& happened) { on(happened, now); }, event);
  if (end_ && !running_ && !status_.farewell) {
    status_.farewell = has_news_ = true;
    leave_by_ = now + timing::kGoodbye;
    effects_.emplace_back(Concluded{*end_});
  }
  if (has_news_ || passed(next_beat(), now)) report(now);
  // The coordinator answers a farewell by hanging up.
  done_ = status_.farewell && (dialer_.open_links().empty() || passed(leave_by_, now));
  return std::exchange(effects_, {});
}

Deadline Member::deadline() const {
  if (done_) return std::nullopt;
  if (end_) return status_.farewell ? leave_by_ : std::nullopt;
  Deadline next = dialer_.deadline();
  for (const Deadline other :
       {reconnect_by(), excused(lease_until_), join_until_, leave_by_, next_beat(), next_word()}) {
    next = earliest(next, other);
  }
  return next;
}

// Not before the last status is answered. Heartbeats would otherwise queue up at a coordinator that
// is behind, until its answers were too old to renew a lease.
Deadline Member::next_beat() const {
  return acknowledged_ >= status_.serial ? next_beat_ : std::nullopt;
}

void Member::report(TimePoint now) {
  has_news_ = false;
  const std::vector<LinkId> links = dialer_.open_links();
  const std::optional<Duration> beat = timing::heartbeat(status_.who);
  next_beat_ = beat && !end_ && !links.empty() ? Deadline(now + *beat) : std::nullopt;
  if (links.empty()) return;
  ++status_.serial;
  status_.quiet_for = running_ ? now - progress_at_ : Duration();
  if (status_.who.node_timeout) unacknowledged_.emplace_back(status_.serial, now);
  for (const LinkId link : links) effects_.emplace_back(Tell{link, status_});
}

// The network.

void Member::on(Opened opened, TimePoint) {
  dialer_.opened(opened.link);
  has_news_ = true;
}

void Member::on(const Closed& closed, TimePoint now) {
  if (!dialer_.knows(closed.link)) return;
  dialer_.closed(closed.link, now);
  if (!admitted() && !closed.why.empty()) {
    waiting_ = concat("for the coordinator at ", coordinator_.name, ": ", closed.why);
  }
}

void Member::on(const Heard& heard, TimePoint now) {
  const Directive& directive = heard.directive;
  if (!dialer_.knows(heard.link) || end_) return;
  if (directive.epoch == 0) return on_refusal(directive);
  if ((admitted() && directive.epoch != status_.epoch) || directive.serial <= heard_serial_) return;
  heard_serial_ = directive.serial;
  status_.epoch = directive.epoch;
  // News can come by a link that carries nothing the other way.
  if (directive.acknowledged > std::exchange(acknowledged_, directive.acknowledged)) {
    const std::optional<LinkId> needless = dialer_.answered(heard.link, now);
    if (needless) effects_.emplace_back(HangUp{*needless});
  }
  renew_lease(directive.acknowledged);
  join_until_.reset();
  if (directive.acknowledged >= result_serial_) status_.result.reset();
  obey(directive, now);
}

void Member::on_refusal(const Directive& directive) {
  if (directive.other_job && coordinator_.searching) return;
  if (directive.conclusion) return end(*directive.conclusion, Stop::kKill);
  if (!admitted()) {
    waiting_ = concat("for the coordinator at ", coordinator_.name, ": ", directive.waiting);
  }
}

void Member::obey(const Directive& directive, TimePoint now) {
  for (const std::string& warning : directive.warnings) {
    if (warned_.insert(warning).second) effects_.emplace_back(Say{true, warning});
  }
  if (const std::optional<Conclusion>& conclusion = directive.conclusion) {
    if (conclusion->is_final()) {
      // With no attempt to follow, nothing need cut a grace short.
      if (running_) effects_.emplace_back(Lease{TimePoint::max()});
      if (status_.attempt == kNoAttempt && conclusion->attempt != kNoAttempt) {
        effects_.emplace_back(
            Say{true, "the job has ended. This node was a spare, and ran nothing."});
      }
      return end(*conclusion, Stop::kTearDown);
    }
    if (conclusion->attempt > status_.concluded) {
      status_.concluded = conclusion->attempt;
      effects_.emplace_back(Concluded{*conclusion});
    }
  }
  if (waiting_.empty()) waiting_since_ = now;
  waiting_ = directive.waiting;
  if (waiting_.empty()) said_.clear();
  if (directive.placement) take_place(directive, now);
}

void Member::take_place(const Directive& directive, TimePoint now) {
  if (directive.placement->attempt > status_.attempt && !running_) {
    if (passed(lease_until_, now)) return;  // An answer so late proves nothing.
    status_.attempt = directive.placement->attempt;
    status_.trouble = {};
    stop_ = Stop::kNone;
    progress_at_ = now;
    leave_by_.reset();
    if (status_.leaving || directive.stop != Stop::kNone) {
      const Trouble why = status_.leaving.value_or(Trouble{.ending = Ending::kOrdered});
      return on(Finished{{.ending = why.ending, .signal = why.signal}, status_.free_port}, now);
    }
    running_ = true;
    effects_.emplace_back(Begin{*directive.placement});
  }
  if (directive.stop <= stop_) return;
  if (running_ && !directive.stop_reason.empty() && !status_.leaving) {
    effects_.emplace_back(Say{false, concat("stopping the workers: ", directive.stop_reason)});
  }
  halt(directive.stop);
}

void Member::renew_lease(std::uint64_t acknowledged) {
  while (!unacknowledged_.empty() && unacknowledged_.front().first <= acknowledged) {
    const auto [serial, sent_at] = unacknowledged_.front();
    unacknowledged_.pop_front();
    if (serial != acknowledged) continue;
    lease_until_ = sent_at + *timing::lease(status_.who);
    effects_.emplace_back(Lease{*lease_until_ + status_.who.teardown});
  }
}

// An agent that was suspended gives the coordinator, which may have been too, time to answer.
Deadline Member::excused(Deadline deadline) const {
  return deadline ? Deadline(std::max(*deadline, excused_until_)) : std::nullopt;
}

Deadline Member::reconnect_by() const {
  const Deadline since = dialer_.broken_since();
  return since ? excused(*since + timing::kReconnect) : std::nullopt;
}

// The node.

void Member::on(Tick, TimePoint now) {
  if (end_) return;
  const Identity& who = status_.who;
  if (passed(reconnect_by(), now)) {
    return lose_coordinator("its pplaunch was killed, or the connection cut");
  }
  if (passed(excused(lease_until_), now)) {
    return lose_coordinator(
        concat("it was silent for ", format_duration(*who.node_timeout), " (--node-timeout)"));
  }
  if (passed(leave_by_, now)) return end(left(*status_.leaving, ""), Stop::kNone);
  if (passed(join_until_, now)) {
    return end(no_rendezvous(concat("gave up waiting ", waiting_, ". --rdzv-conf ",
                                    coordinator_.patience == who.join_timeout ? "join" : "read",
                                    "_timeout=S allows longer.")),
               Stop::kNone);
  }
  const Dialer::Moves moves = dialer_.tick(now);
  if (moves.hang_up) effects_.emplace_back(HangUp{*moves.hang_up});
  if (moves.dial) effects_.emplace_back(Dial{*moves.dial, moves.patience});
  if (passed(next_word(), now)) say_why_waiting(now);
}

void Member::on(Resumed, TimePoint now) {
  progress_at_ = now;
  excused_until_ = now + timing::kAfterResuming;
}

void Member::on(Progress, TimePoint now) {
  progress_at_ = now;
}

void Member::on(Troubled troubled, TimePoint) {
  has_news_ = has_news_ || troubled.trouble != status_.trouble;
  status_.trouble = troubled.trouble;
}

void Member::on(const Finished& finished, TimePoint) {
  running_ = false;
  if (status_.trouble.ending != finished.result.ending) {
    status_.trouble = {.ending = finished.result.ending, .signal = finished.result.signal};
  }
  // Workers that were stopped because the agent gave up have nothing to add to the verdict.
  if (!end_ || status_.leaving) status_.result = finished.result;
  status_.free_port = finished.next_port;
  result_serial_ = status_.serial + 1;
  has_news_ = true;
}

void Member::on(Leave leave, TimePoint now) {
  if (status_.leaving || end_) return;
  status_.leaving = leave.why;
  has_news_ = true;
  if (!admitted()) return end(left(leave.why, ""), Stop::kNone);
  if (status_.concluded == status_.attempt) leave_by_ = now + timing::kGoodbye;
}

void Member::on(const GiveUp& give_up, TimePoint) {
  end(give_up.conclusion, Stop::kKill);
}

void Member::halt(Stop stop) {
  stop_ = stop;
  if (running_) effects_.emplace_back(Halt{stop});
}

void Member::lose_coordinator(const std::string& how) {
  const std::string why = concat("lost the coordinator at ", coordinator_.name, ": ", how);
  if (running_) effects_.emplace_back(Say{false, concat("stopping the workers: ", why)});
  end(status_.leaving ? left(*status_.leaving, "") : cut_off(why), Stop::kTearDown);
}

void Member::end(Conclusion conclusion, Stop stop) {
  if (!end_) end_ = std::move(conclusion);
  halt(stop);
}

Deadline Member::next_word() const {
  if (waiting_.empty() || !status_.who.node_timeout) return std::nullopt;
  if (said_.empty()) return waiting_since_ + timing::kFirstWord;
  return said_at_ + (waiting_ == said_ ? timing::kRepeatedWord : timing::kChangedWord);
}

void Member::say_why_waiting(TimePoint now) {
  said_ = waiting_;
  said_at_ = now;
  effects_.emplace_back(Say{false, concat("waiting ", waiting_)});
}

}  // namespace pplaunch
