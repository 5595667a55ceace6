#include "rendezvous/net/doorway.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <cerrno>
#include <utility>

namespace pplaunch {
namespace {

using namespace std::chrono_literals;

// When the doorway is full, newcomers wait in the kernel's backlog until the oldest has had its
// least time. So a crowd of real agents does not push itself out, and in a job of up to 2,000 nodes
// idle strangers are turned over faster than a reconnecting agent's grace runs out.
constexpr Duration kLeastStay = 500ms;
// A busy coordinator takes each step of a handshake only after a heartbeat from every agent.
constexpr Duration kStayForEachAgent = 1ms;
constexpr Duration kLongestStay = 10s;
constexpr std::size_t kMostTried = 1024;  // In one turn, so that a flood cannot hold up the loop.
constexpr Duration kPauseWithoutDescriptors = 100ms;

bool has_given_up(const Fd& socket) {
  pollfd state{.fd = socket.get(), .events = POLLRDHUP};
  return ::poll(&state, 1, 0) > 0;
}

}  // namespace

// While agents are being admitted, those behind them are only waiting their turn.
TimePoint Doorway::next_eviction() const {
  return std::max(pending_.front().since, admitted_at_) + kLeastStay + agents_ * kStayForEachAgent;
}

bool Doorway::has_room(TimePoint now) const {
  return now >= paused_until_ && (pending_.size() < kMostPending || now >= next_eviction());
}

void Doorway::watch(Poller& poller, int agents) {
  agents_ = agents;
  const TimePoint now = Clock::now();
  if (has_room(now)) {
    poller.on_input(fd(), [this] { knocked_ = true; });
  } else {
    poller.wake_by(now < paused_until_ ? paused_until_ : next_eviction());
    // Agents that have waited too long dial again, and what they abandon must not keep them out.
    for (const Pending& pending : pending_) {
      poller.on_peer_gone(pending.socket.get(), [this, peer = pending.peer] { forget(peer); });
    }
  }
  if (!pending_.empty()) poller.wake_by(pending_.front().since + kLongestStay);
}

std::vector<Fd> Doorway::take() {
  const TimePoint now = Clock::now();
  while (!pending_.empty() && now >= pending_.front().since + kLongestStay) shut_oldest();
  std::vector<Fd> accepted;
  if (!std::exchange(knocked_, false)) return accepted;
  for (std::size_t tried = 0; tried < kMostTried && has_room(now); ++tried) {
    sockaddr_storage peer{};
    socklen_t size = sizeof peer;
    auto* address = reinterpret_cast<sockaddr*>(&peer);
    Fd socket(::accept4(fd(), address, &size, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (socket && has_given_up(socket)) continue;
    Fd copy(socket ? ::fcntl(socket.get(), F_DUPFD_CLOEXEC, 0) : -1);
    if (!copy) {
      if (errno == EAGAIN || errno == ECONNABORTED) break;
      if (!pending_.empty()) shut_oldest();
      paused_until_ = now + kPauseWithoutDescriptors;
      break;
    }
    const int on = 1;
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (pending_.size() >= kMostPending) shut_oldest();
    forget(name_of(address));  // An earlier connection from that port is long dead.
    pending_.push_back({name_of(address), std::move(socket), now});
    by_peer_[pending_.back().peer] = std::prev(pending_.end());
    accepted.push_back(std::move(copy));
  }
  return accepted;
}

std::optional<std::string> Doorway::address_reached_by(const SocketName& peer) const {
  const auto found = by_peer_.find(peer);
  if (found == by_peer_.end()) return std::nullopt;
  return own_name(found->second->socket).address;
}

void Doorway::admit(const SocketName& peer) {
  if (by_peer_.contains(peer)) admitted_at_ = Clock::now();
  forget(peer);
}

void Doorway::forget(const SocketName& peer) {
  if (const auto found = by_peer_.extract(peer)) pending_.erase(found.mapped());
}

void Doorway::shut_oldest() {
  ::shutdown(pending_.front().socket.get(), SHUT_RDWR);
  by_peer_.erase(pending_.front().peer);
  pending_.pop_front();
}

}  // namespace pplaunch
