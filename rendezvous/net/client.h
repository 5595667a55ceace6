// The agent's end of the transport: gRPC streams, each on a connection of its own.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/net/addresses.h"
#include "rendezvous/net/credentials.h"
#include "rendezvous/net/link_event.h"
#include "system/clock.h"

namespace pplaunch {

class Client {
 public:
  // Starts threads. With credentials, it speaks mutual TLS and nothing else.
  explicit Client(const std::optional<Credentials>& credentials);
  ~Client();

  // Readable when take() has work.
  int fd() const;
  std::vector<LinkEvent> take();

  // Tries once. The link then opens, or closes with the reason. The caller hangs up if it has
  // had no answer within `patience`.
  void dial(LinkId id, const std::string& host, std::uint16_t port, Duration patience);
  void send(LinkId id, std::string bytes);

  // No event follows.
  void hang_up(LinkId id);

  // The address that the link reached, once it has had a message.
  std::optional<SocketName> peer(LinkId id) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace pplaunch
