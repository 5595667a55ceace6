#include "agent/agent.h"

#include <algorithm>
#include <csignal>
#include <set>

#include "agent/attempt.h"
#include "agent/identity.h"
#include "agent/report/announce.h"
#include "agent/report/json_files.h"
#include "rendezvous/session.h"
#include "rendezvous/verdict/conclusion.h"
#include "system/text.h"

namespace pplaunch {
namespace {

using namespace std::chrono_literals;

// How long a reader may take none of the last output before pplaunch leaves without it. After a
// success it has the shutdown timeout, if that is longer.
constexpr Duration kDrainPatience = 5s;

// After a signal that comes once the job is over, for the last output and for other nodes.
constexpr Duration kHurriedPatience = 1s;

// The one poll loop. It passes the node's news to the session, and the session's orders to the
// node.
class Agent {
 public:
  Agent(const Job& job, std::span<char> command_line)
      : job_(job),
        has_named_port_(!job.cluster && job.master_port != 0),
        port_(has_named_port_ ? claim_port(job.master_port) : claim_free_port()),
        session_(identify(job), job.cluster, port_.port),
        node_(job, command_line) {}

  Conclusion run() {
    while (!end_) turn(std::nullopt);
    const Duration elapsed = Clock::now() - started_;
    write_report();
    // Twice, so that the report comes last even where stdout reaches the screen through a pipe.
    drain();
    fail_if_result_is_lost();
    announce_end(*end_, elapsed, node_.folder.kept(), node_.relay.closed());
    drain();
    while (!session_.done() && !is_hurried()) turn(hurry_by_);
    return *end_;
  }

 private:
  void turn(Deadline deadline) {
    Poller poller;
    poller.on_input(node_.signals.fd(), [this] {
      while (const auto signal = node_.signals.next()) on_signal(*signal);
    });
    node_.guardian.watch(poller);
    if (node_.heartbeats) {
      poller.on_input(node_.heartbeats->fd(), [this] {
        node_.heartbeats->discard_one();
        session_.tell(Member::Progress{});
      });
    }
    if (node_.preload) node_.preload->watch(poller);
    node_.relay.watch(poller);
    session_.watch(poller);
    if (attempt_) poller.wake_by(attempt_->supervisor().deadline());
    poller.wake_by(deadline);
    poller.wait();

    node_.relay.advance();
    look_at_node();
    session_.advance();
    // Sending the guardian a request can take in its notices, where poll would not see them.
    while (obey()) look_at_node();
    node_.relay.advance();
  }

  void step(const Event& event) {
    if (attempt_) attempt_->step(event);
  }

  // From the node to the session.

  void on_signal(int signal) {
    if (node_.is_stop_signal(signal)) return on_stop_signal(signal);
    switch (signal) {
      case SIGCHLD:
        return node_.guardian.reap();
      case SIGTSTP:
        return suspend();
      case SIGCONT:
        return session_.tell(Member::Resumed{});
      case SIGWINCH:
        node_.relay.resize_terminals();
        [[fallthrough]];
      default:
        return node_.guardian.send({.kind = Request::Kind::kSignalWorkers, .signal = signal});
    }
  }

  void on_stop_signal(int signal) {
    if (end_) {
      hurry_by_ = earliest(hurry_by_, Clock::now() + kHurriedPatience);
      return;
    }
    if (first_signal_ != 0 && signal == SIGINT) is_impatient_ = true;
    if (first_signal_ == 0) first_signal_ = signal;
    step(event::StopSignal{signal});
    session_.tell(Member::Leave{{.ending = Ending::kSignalled, .signal = signal}});
  }

  // Workers lead their own sessions, where SIGTSTP is discarded, so they get SIGSTOP.
  void suspend() {
    if (job_.cluster) {
      return log(LogLevel::kWarning,
                 "not suspending for SIGTSTP, since the other nodes would lose this one.");
    }
    const TimePoint since = Clock::now();
    node_.guardian.send({.kind = Request::Kind::kSignalTree, .signal = SIGSTOP});
    suspend_self();
    node_.relay.resize_terminals();
    node_.guardian.send({.kind = Request::Kind::kSignalTree, .signal = SIGCONT});
    step(event::Resumed{Clock::now() - since});
    session_.tell(Member::Resumed{});
    drain_by_.reset();
  }

  void look_at_node() {
    if (node_.relay.take_progress()) session_.tell(Member::Progress{});
    take_notices();
    if (node_.relay.closed() || node_.relay.lost_result()) {
      step(event::OutputClosed{});
      session_.tell(Member::Leave{{.ending = Ending::kOutputClosed}});
    }
    step(event::Tick{});
    take_notices();
    if (const auto& status = node_.guardian.exit_status()) {
      step(event::GuardianLost{status->signal});
      session_.tell(Member::Leave{{.ending = Ending::kGuardianLost, .signal = status->signal}});
    }
    if (attempt_ && attempt_->supervisor().done()) finish_attempt();
    if (attempt_) session_.tell(Member::Troubled{attempt_->supervisor().trouble()});
  }

  void take_notices() {
    while (const auto notice = node_.guardian.next_notice()) {
      if (notice->kind == Notice::Kind::kLeaseExpired) {
        const std::string why =
            concat("this node was out of touch with the job for longer than --node-timeout (",
                   format_duration(job_.cluster->node_timeout), "), so its workers were killed");
        log(LogLevel::kWarning, concat(why, '.'));  // The job's end may have another cause.
        session_.tell(Member::GiveUp{cut_off(why)});
      }
      if (node_.preload) node_.preload->on_notice(*notice);
      if (attempt_) attempt_->on_notice(*notice);
    }
  }

  void finish_attempt() {
    session_.tell(Member::Troubled{attempt_->supervisor().trouble()});
    result_ = attempt_->conclude();
    attempt_.reset();
    // The old claim lasts until the new one is made, so the port cannot repeat.
    if (!has_named_port_ && (job_.cluster || job_.max_restarts > 0)) port_ = claim_free_port();
    session_.tell(Member::Finished{result_, port_.port});
  }

  // From the session to the node. Returns whether there was anything to do.

  bool obey() {
    std::optional<Member::Order> order = session_.next_order();
    if (!order && is_impatient_ && !attempt_ && !end_) {  // Ctrl-C twice waits for no other node.
      session_.tell(
          Member::GiveUp{left({.ending = Ending::kSignalled, .signal = first_signal_}, "")});
      hurry_by_ = Clock::now() + kHurriedPatience;
      order = session_.next_order();
    }
    if (order) std::visit([this](const auto& wanted) { carry_out(wanted); }, *order);
    return order.has_value();
  }

  void carry_out(Member::Lease lease) {
    node_.guardian.send({.kind = Request::Kind::kLease, .kill_at = lease.kill_at});
  }

  void carry_out(const Member::Begin& begin) {
    const Placement& placement = begin.placement;
    if (job_.cluster && placement.node_rank == 0) {
      log(LogLevel::kInfo,
          concat("starting ", placement.world_size, placement.world_size == 1 ? " rank" : " ranks",
                 " on ", placement.node_count, placement.node_count == 1 ? " node" : " nodes",
                 job_.cluster->credentials ? ", which met over TLS" : ""));
    }
    attempt_started_ = Clock::now();
    attempt_.emplace(node_, placement);
  }

  void carry_out(Member::Halt halt) { step(event::Ordered{halt.stop}); }

  void carry_out(const Member::Concluded& concluded) {
    summaries_.push_back(concluded.conclusion.summary);
    if (concluded.conclusion.is_final()) {
      end_ = concluded.conclusion;
    } else {
      announce_sequel(concluded.conclusion, Clock::now() - attempt_started_);
      result_ = {};
    }
  }

  // The last output.

  void write_report() {
    if (node_.folder.kept().empty()) return;
    node_.folder.write_report(report_json(job_.run_id, summaries_, result_, *end_));
  }

  // The workers may all have succeeded before the write that fails.
  void fail_if_result_is_lost() {
    node_.relay.advance();
    const std::optional<std::string>& why = node_.relay.lost_result();
    if (!why || (end_->cause != Cause::kSuccess && end_->cause != Cause::kOutputClosed)) return;
    end_->cause = Cause::kOutputClosed;
    end_->exit_status = kExitFailure;
    end_->summary = concat("failed: cannot write the text to stdout: ", *why,
                           ". Send it elsewhere, or pass --output FILE.");
    write_report();
  }

  bool is_hurried() const { return hurry_by_ && Clock::now() >= *hurry_by_; }

  // Waits for as long as the output keeps moving, and then gives up on the destinations that hold
  // the rest.
  void drain() {
    const Duration patience = end_->cause == Cause::kSuccess
                                  ? std::max(kDrainPatience, job_.timeouts.shutdown)
                                  : kDrainPatience;
    std::size_t backlog = 0;
    drain_by_.reset();
    if (is_hurried()) hurry_by_ = Clock::now() + kHurriedPatience;  // The report gets its turn.
    node_.relay.advance();
    while (true) {
      std::vector<Sink*> sinks = node_.relay.unfinished();
      std::erase_if(sinks, [&](const Sink* sink) { return given_up_.contains(sink->name()); });
      if (sinks.empty()) return;
      if (is_hurried()) return give_up_on(sinks);
      if (!drain_by_ || Clock::now() >= *drain_by_) {
        const std::size_t before = std::exchange(backlog, 0);
        for (const Sink* sink : sinks) backlog += sink->backlog();
        if (drain_by_ && backlog == before) return give_up_on(sinks);
        drain_by_ = Clock::now() + patience;
      }
      turn(earliest(drain_by_, hurry_by_));
    }
  }

  void give_up_on(const std::vector<Sink*>& sinks) {
    for (const Sink* sink : sinks) {
      given_up_.insert(sink->name());
      node_.relay.give_up_on(*sink);
    }
  }

  const Job& job_;
  const TimePoint started_ = Clock::now();
  const bool has_named_port_;
  PortClaim port_;
  Session session_;  // Before the node, which blocks the signals that could end a name lookup.
  Node node_;
  std::optional<Attempt> attempt_;
  TimePoint attempt_started_ = started_;
  AttemptResult result_;                // This node's, of the attempt that awaits its conclusion.
  std::vector<std::string> summaries_;  // One for each conclusion.
  std::optional<Conclusion> end_;
  int first_signal_ = 0;
  bool is_impatient_ = false;
  Deadline hurry_by_;
  Deadline drain_by_;
  std::set<std::string> given_up_;
};

}  // namespace

Conclusion run_job(const Job& job, std::span<char> command_line) {
  std::optional<Agent> agent;
  try {
    agent.emplace(job, command_line);
  } catch (const Error& error) {
    if (!job.cluster) throw;
    return {.cause = Cause::kNotStarted,
            .exit_status = excuse_node(job, error),
            .summary = error.what()};
  }
  return agent->run();
}

}  // namespace pplaunch
