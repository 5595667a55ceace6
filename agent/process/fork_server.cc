#include "agent/process/fork_server.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <set>

#include "agent/process/command.h"
#include "agent/process/exec.h"
#include "system/sockets.h"
#include "system/text.h"

namespace pplaunch {
namespace {

constexpr std::string_view kSource =
#include "fork_server.inc"
    ;

constexpr std::size_t kMostUnderWay = 64;  // Fewer than the socket holds, so no send waits.

}  // namespace

ForkServer::ForkServer(Request& request, Channel& agent) : agent_(agent) {
  auto [ours, theirs] = open_socket_pair();
  socket_ = std::move(ours);
  ::send(socket_.get(), kSource.data(), kSource.size(), MSG_NOSIGNAL);
  const int descriptors[] = {request.stdio[0].get(), request.stdio[1].get(), request.stdio[2].get(),
                             theirs.get()};
  pid_ = fork_and_exec(request.command, descriptors, [](int) { return kExitCannotRun; });
  if (pid_ < 0) agent_.send(Notice{.kind = Notice::Kind::kForkServerEnded});
}

std::vector<int> ForkServer::cancel() {
  std::vector<int> ranks;
  for (const Pending& pending : std::exchange(pending_, {})) {
    ranks.push_back(pending.request.local_rank);
  }
  return ranks;
}

void ForkServer::watch(Poller& poller) {
  if (!is_ready_) {
    poller.on_input(socket_.get(), [this] {
      char word = 0;
      is_ready_ = ::recv(socket_.get(), &word, 1, 0) > 0;
      if (!is_ready_) return socket_.reset();
      agent_.send(Notice{.kind = Notice::Kind::kForkServerReady});
    });
  }
  for (const Pending& pending : pending_) poller.on_input(pending.gate.get(), [] {});
}

std::vector<ForkServer::Outcome> ForkServer::advance() {
  std::vector<Outcome> outcomes;
  std::size_t under_way = 0;
  for (auto pending = pending_.begin(); pending != pending_.end();) {
    char text[16];
    ssize_t size = -1;  // While there is no news.
    if (!is_alive() ||
        (!pending->gate && is_ready_ && under_way < kMostUnderWay && !send(*pending))) {
      size = 0;
    } else if (pending->gate) {
      size = ::recv(pending->gate.get(), text, sizeof text, MSG_DONTWAIT);
      if (size < 0 && errno != EAGAIN) size = 0;
    }
    if (size < 0) {
      under_way += pending->gate ? 1 : 0;
      ++pending;
      continue;
    }
    // One that cannot be answered has died at the gate, having run nothing.
    const bool is_born = size > 0 && ::send(pending->gate.get(), "go", 1, MSG_NOSIGNAL) == 1;
    const std::string_view pid(text, is_born ? size : 0);
    outcomes.push_back({std::move(pending->request), to_number<pid_t>(pid).value_or(0)});
    pending = pending_.erase(pending);
  }
  return outcomes;
}

bool ForkServer::send(Pending& pending) {
  const Request& request = pending.request;
  const Fd command(::memfd_create("command", MFD_CLOEXEC));
  auto [ours, theirs] = open_socket_pair();
  if (!command || !ours || write_all(command.get(), for_fork_server(request.command)) != 0)
    return false;
  const int descriptors[] = {request.stdio[0].get(), request.stdio[1].get(), request.stdio[2].get(),
                             command.get(), theirs.get()};
  if (send_with_descriptors(socket_.get(), "w", descriptors, MSG_DONTWAIT) < 0) return false;
  pending.gate = std::move(ours);
  return true;
}

void ForkServer::on_exit(pid_t pid, int wait_status) {
  if (pid != pid_) return;
  pid_ = 0;
  socket_.reset();
  agent_.send(Notice{.kind = Notice::Kind::kForkServerEnded, .wait_status = wait_status});
}

void ForkServer::leave_out(std::vector<Process>& tree) const {
  if (!is_alive()) return;
  std::set<pid_t> family;
  std::erase_if(tree, [&](const Process& process) {
    const bool is_kin =
        process.pid == pid_ || process.session == pid_ || family.contains(process.parent);
    if (is_kin) family.insert(process.pid);
    return is_kin;
  });
}

}  // namespace pplaunch
