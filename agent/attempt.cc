#include "agent/attempt.h"

#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <utility>

#include "agent/environment.h"
#include "agent/process/tree.h"
#include "agent/report/evidence.h"
#include "agent/report/json_files.h"
#include "rendezvous/verdict/verdict.h"
#include "system/text.h"

namespace pplaunch {
namespace {

constexpr std::size_t kLargestErrorFile = 4 << 20;

std::string why_not_started(const Program& program, int error) {
  std::string_view remedy;
  if (error == ENOEXEC) remedy = ". If it is a script, give it a #! line.";
  if (error == ENOENT) remedy = ". Check the interpreter on its #! line.";
  if (error == EAGAIN) remedy = ". Raise `ulimit -u`, or start fewer workers.";
  return concat("cannot run ", program.executable, ": ", error_text(error), remedy);
}

}  // namespace

Attempt::Attempt(Node& node, const Placement& placement)
    : node_(node), supervisor_(node.job.workers, node.job.timeouts) {
  const Job& job = node.job;
  Environment found_out;
  if (node.heartbeats) found_out["PPLAUNCH_HEARTBEAT_SOCKET"] = node.heartbeats->name();
  node.gloo.steer(placement, found_out);
  node.folder.begin_attempt(placement.attempt, job.workers);
  for (int local_rank = 0; local_rank < job.workers; ++local_rank) {
    ranks_.push_back({.rank = placement.first_rank + local_rank,
                      .local_rank = local_rank,
                      .node = placement.node_rank,
                      .host = host_name(),
                      .gpu = gpu_of(job, local_rank),
                      .ended = false,
                      .stopped = true});
    const bool reads = job.stdin_rank == local_rank && !in_background();
    auto [out, err] = node.relay.connect(local_rank, line_prefix(job, placement, local_rank));
    node.guardian.send(
        {.kind = Request::Kind::kSpawn,
         .local_rank = local_rank,
         .command = pack(worker_command(job, placement, local_rank,
                                        node.folder.error_file(local_rank), found_out)),
         .stdio = {reads ? duplicate(STDIN_FILENO) : open_null(), std::move(out), std::move(err)}});
  }
}

void Attempt::step(const Event& event) {
  for (const Effect& effect : supervisor_.step(event, Clock::now())) {
    std::visit([this](const auto& wanted) { carry_out(wanted); }, effect);
  }
}

// From the guardian to the supervisor.

void Attempt::on_notice(const Notice& notice) {
  switch (notice.kind) {
    case Notice::Kind::kSpawned:
      log(LogLevel::kDebug, concat("local rank ", notice.local_rank, " is pid ", notice.pid));
      ranks_.at(notice.local_rank).pid = notice.pid;
      return;
    case Notice::Kind::kSpawnFailed:
      ranks_.at(notice.local_rank).evidence = {
          .symptom = Symptom::kNotStarted,
          .text = why_not_started(node_.job.program, notice.error)};
      return;
    case Notice::Kind::kExited:
      return on_exit(ranks_.at(notice.local_rank), notice);
    case Notice::Kind::kTreeEmpty:
      return step(event::TreeEmpty{});
    case Notice::Kind::kLeaseExpired:
      return step(event::Ordered{Stop::kKill});
    case Notice::Kind::kForkServerReady:
    case Notice::Kind::kForkServerEnded:
      return;
  }
}

void Attempt::on_exit(RankOutcome& rank, const Notice& notice) {
  rank.ended = true;
  rank.stopped = notice.stopped != 0;
  rank.status = decode_wait_status(notice.wait_status);
  log(LogLevel::kDebug,
      concat("local rank ", rank.local_rank, " ended with ", rank.status.as_in_shell()));
  ended_.push_back(rank.local_rank);
  if (!rank.stopped) {
    if (rank.status.ok()) {
      rank.evidence = {};
    } else {
      examine(rank);
    }
  }
  step(event::WorkerExited{rank.status, only_lost_peer(rank)});
}

// From the supervisor to the guardian.

void Attempt::ask(Request::Kind kind, int signal) {
  node_.guardian.send({.kind = kind, .signal = signal});
}

void Attempt::carry_out(effect::FreezeTree) {
  ask(Request::Kind::kSignalTree, SIGSTOP);
}

void Attempt::carry_out(effect::StopTree stop) {
  // What a worker says after this is its answer to our signal, and no evidence against it.
  for (RankOutcome& rank : ranks_) {
    if (!rank.ended) examine(rank);
  }
  ask(Request::Kind::kStopTree, stop.signal);
}

void Attempt::carry_out(effect::StopDeaf stop) {
  ask(Request::Kind::kStopDeaf, stop.signal);
}

void Attempt::carry_out(effect::KillTree) {
  ask(Request::Kind::kKillTree);
}

void Attempt::carry_out(effect::DumpStacks) {
  ask(Request::Kind::kDumpStacks);
}

void Attempt::carry_out(effect::TakeOver take_over) {
  stuck_ = node_.guardian.take_over(take_over.limit);
}

void Attempt::carry_out(const effect::Announce& announce) {
  log(LogLevel::kInfo, announce.message);
}

// The facts.

Evidence Attempt::gather_evidence(const RankOutcome& rank) {
  const auto file = read_file(node_.folder.error_file(rank.local_rank), kLargestErrorFile);
  return weigh(node_.relay.last_words(rank.local_rank),
               file ? parse_error_file(*file) : std::nullopt,
               rank.ended ? std::optional(rank.status) : std::nullopt);
}

void Attempt::examine(RankOutcome& rank) {
  if (rank.evidence.symptom != Symptom::kNotStarted) rank.evidence = gather_evidence(rank);
}

// Takes from the end of a stopped rank only what our signal cannot have caused.
void Attempt::examine_stopped(RankOutcome& rank) {
  const Ending ending = supervisor_.trouble().ending;
  if (ending == Ending::kStalled) {
    rank.evidence = {.text = main_thread_stack(node_.relay.last_words(rank.local_rank))};
  } else if (ending == Ending::kWorkerFailed || ending == Ending::kOrdered) {
    Evidence latest = gather_evidence(rank);
    if (latest.symptom == Symptom::kBadInput ||
        (rank.evidence.symptom == Symptom::kNone && crashed(rank.status))) {
      rank.evidence = std::move(latest);
    }
  }
}

AttemptResult Attempt::conclude() {
  AttemptResult result{.ending = supervisor_.trouble().ending,
                       .signal = supervisor_.trouble().signal,
                       .stuck = std::move(stuck_)};
  const OutOfMemory out_of_memory = oom_.check();
  for (RankOutcome& rank : ranks_) {
    rank.out_of_memory = out_of_memory;
    if (rank.stopped) examine_stopped(rank);
    if (!rank.ended) ended_.push_back(rank.local_rank);
  }
  for (const int local_rank : ended_) result.ranks.push_back(std::move(ranks_[local_rank]));
  node_.relay.end_attempt();
  return result;
}

}  // namespace pplaunch
