// The agent's local sockets: the claim on MASTER_PORT, pairs, and the inbox for heartbeats.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "system/fd.h"

namespace pplaunch {

// A free TCP port that no other pplaunch on this host will choose while the claim lasts.
//
// Rank 0 binds the port seconds later, so it cannot be held. Instead it is drawn from outside the
// range that the kernel hands out, and claimed by an abstract socket named after it.
struct PortClaim {
  std::uint16_t port = 0;
  Fd claim;
};

PortClaim claim_free_port();

// Throws if the port that the user named is taken.
PortClaim claim_port(std::uint16_t port);

// Closed if another process on this host holds the name.
Fd claim_name(std::string_view name);

// Two connected sockets that keep messages apart. Both are closed on failure, and errno says why.
std::pair<Fd, Fd> open_socket_pair();

// Receives the datagrams of Python's pplaunch.heartbeat().
class HeartbeatInbox {
 public:
  HeartbeatInbox();

  int fd() const { return socket_.get(); }

  // The socket's abstract name, without the leading zero byte.
  const std::string& name() const { return name_; }

  void discard_one();

 private:
  Fd socket_;
  std::string name_;
};

std::string host_name();

}  // namespace pplaunch
