// An agent's half of the protocol: what it reports, what it must do, and when to stop trusting the
// coordinator. Pure: events and the time go in, effects come out.
//
// Workers run on a lease, counted from the sending of the last status that was acknowledged. The
// coordinator counts from that status's arrival, so the agent's end always comes first.
#pragma once

#include <deque>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "rendezvous/member/dialer.h"
#include "rendezvous/messages.h"

namespace pplaunch {

class Member {
 public:
  // From the network.
  struct Opened {
    LinkId link = 0;
  };
  struct Heard {
    LinkId link = 0;
    Directive directive;
  };
  struct Closed {
    LinkId link = 0;
    std::string why;
  };
  // From the node.
  struct Tick {};
  struct Resumed {};  // This process had been stopped, and perhaps the whole job.
  struct Progress {};
  struct Troubled {
    Trouble trouble;
  };
  struct Finished {  // The attempt's processes are gone.
    AttemptResult result;
    std::uint16_t next_port = 0;
  };
  struct Leave {  // Start nothing more, and end with the others.
    Trouble why;
  };
  struct GiveUp {  // End without waiting for anyone.
    Conclusion conclusion;
  };
  using Event = std::variant<Opened, Heard, Closed, Tick, Resumed, Progress, Troubled, Finished,
                             Leave, GiveUp>;

  // For the network.
  struct Dial {
    LinkId link = 0;
    Duration patience{};  // Unless it is answered by then, a HangUp follows.
  };
  struct HangUp {
    LinkId link = 0;
  };
  struct Tell {
    LinkId link = 0;
    Status status;
  };
  struct Say {
    bool is_warning = false;
    std::string message;
  };
  // For the node.
  struct Lease {  // No worker may live past this time, whatever becomes of the agent.
    TimePoint kill_at;
  };
  struct Begin {
    Placement placement;
  };
  struct Halt {
    Stop stop = Stop::kNone;
  };
  struct Concluded {  // Only comes while the node has no workers.
    Conclusion conclusion;
  };
  using Order = std::variant<Lease, Begin, Halt, Concluded>;
  using Effect = std::variant<Dial, HangUp, Tell, Say, Order>;
  using Effects = std::vector<Effect>;

  struct Destination {
    std::string name;
    std::optional<Duration> patience;  // For its first answer.
    bool searching =
        false;  // The next dial goes to another port, so another job's refusal is none.
  };

  Member(Identity who, std::uint16_t free_port, Destination coordinator, TimePoint now);

  Effects step(const Event& event, TimePoint now);

  // When the next Tick is needed.
  Deadline deadline() const;

  bool admitted() const { return status_.epoch != 0; }

  // Whether it has concluded for good, and said its farewell.
  bool done() const { return done_; }

 private:
  void on(Opened opened, TimePoint now);
  void on(const Heard& heard, TimePoint now);
  void on(const Closed& closed, TimePoint now);
  void on(Tick, TimePoint now);
  void on(Resumed, TimePoint now);
  void on(Progress, TimePoint now);
  void on(Troubled troubled, TimePoint now);
  void on(const Finished& finished, TimePoint now);
  void on(Leave leave, TimePoint now);
  void on(const GiveUp& give_up, TimePoint now);

  void on_refusal(const Directive& directive);
  void obey(const Directive& directive, TimePoint now);
  void take_place(const Directive& directive, TimePoint now);
  void renew_lease(std::uint64_t acknowledged);
  Deadline excused(Deadline deadline) const;
  Deadline reconnect_by() const;
  void halt(Stop stop);
  void lose_coordinator(const std::string& how);
  void end(Conclusion conclusion, Stop stop);
  void say_why_waiting(TimePoint now);
  Deadline next_word() const;
  Deadline next_beat() const;
  void report(TimePoint now);

  Status status_;
  Destination coordinator_;
  Dialer dialer_;

  std::uint64_t heard_serial_ = 0;
  std::uint64_t acknowledged_ = 0;
  std::deque<std::pair<std::uint64_t, TimePoint>> unacknowledged_;  // Serials, and when sent.
  std::uint64_t result_serial_ = 0;                                 // The first to carry it.
  Deadline lease_until_;
  Deadline join_until_;
  Deadline leave_by_;  // An idle agent that leaves does not wait long to be let go.
  Deadline next_beat_;
  TimePoint excused_until_;
  bool has_news_ = false;

  bool running_ = false;
  Stop stop_ = Stop::kNone;
  TimePoint progress_at_;
  std::optional<Conclusion> end_;
  bool done_ = false;

  std::string waiting_;  // Why, and since when it has been so.
  TimePoint waiting_since_;
  std::string said_;
  TimePoint said_at_;
  std::set<std::string> warned_;

  Effects effects_;  // Within a step.
};

}  // namespace pplaunch
