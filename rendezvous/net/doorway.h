// Accepts TCP connections, and bounds those that have not yet shown that they belong to a job.
//
// gRPC has no such limit, so its sockets come from here. A second descriptor for each is kept, by
// which one that outstays its welcome is shut.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <vector>

#include "rendezvous/net/addresses.h"
#include "system/fd.h"
#include "system/poller.h"

namespace pplaunch {

class Doorway {
 public:
  static constexpr std::size_t kMostPending = 256;

  explicit Doorway(Fd listener) : listener_(std::move(listener)) {}

  int fd() const { return listener_.get(); }

  // Call the first before each wait, and the second after it. It returns the new connections.
  // `agents` is how many streams the server has open.
  void watch(Poller& poller, int agents);
  std::vector<Fd> take();

  // The address that a waiting peer reached.
  std::optional<std::string> address_reached_by(const SocketName& peer) const;

  // The connection may stay.
  void admit(const SocketName& peer);

 private:
  struct Pending {
    SocketName peer;
    Fd socket;
    TimePoint since;
  };

  TimePoint next_eviction() const;
  bool has_room(TimePoint now) const;
  void forget(const SocketName& peer);
  void shut_oldest();

  Fd listener_;
  std::list<Pending> pending_;  // Oldest first.
  std::map<SocketName, std::list<Pending>::iterator> by_peer_;
  TimePoint admitted_at_;
  TimePoint paused_until_;
  int agents_ = 0;
  bool knocked_ = false;
};

}  // namespace pplaunch
