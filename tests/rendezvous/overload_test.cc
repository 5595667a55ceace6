// What keeps a coordinator that has fallen behind from falling further.
#include <arpa/inet.h>

#include <algorithm>

#include "rendezvous/member/member.h"
#include "rendezvous/net/doorway.h"
#include "tests/support/catch.h"

namespace pplaunch {
namespace {

using namespace std::chrono_literals;

// So many that nobody's stay ends for want of room.
constexpr int kManyAgents = kMostNodes;

struct Port {
  Fd connect() const {
    Fd socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const sockaddr_in address{AF_INET, htons(number), {htonl(INADDR_LOOPBACK)}};
    check(::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
          "connect");
    return socket;
  }

  std::vector<Fd> turn() {
    Poller poller;
    doorway.watch(poller, kManyAgents);
    poller.wait();
    return doorway.take();
  }

  int error = 0;
  Fd listener = listen_on("127.0.0.1", 0, error);
  std::uint16_t number = own_name(listener).port;
  Doorway doorway{std::move(listener)};
};

long statuses_in(const Member::Effects& effects) {
  return std::ranges::count_if(
      effects, [](const auto& effect) { return std::holds_alternative<Member::Tell>(effect); });
}

TEST_CASE("a heartbeat waits for the answer to the last, and then goes at once") {
  const TimePoint start;
  Member member({.node_timeout = 30s}, 1, {}, start);
  member.step(Member::Tick{}, start);
  CHECK(statuses_in(member.step(Member::Opened{1}, start)) == 1);
  CHECK(statuses_in(member.step(Member::Tick{}, start + 2s)) == 0);
  CHECK(member.deadline() > start + 2s);
  const Directive answer{.epoch = 7, .serial = 1, .acknowledged = 1};
  CHECK(statuses_in(member.step(Member::Heard{1, answer}, start + 2s)) == 1);
}

TEST_CASE("a connection that was closed in the backlog is passed over") {
  Port port;
  for (int i = 0; i < 10; ++i) port.connect();
  const Fd patient = port.connect();
  std::size_t taken = 0;
  while (!port.doorway.address_reached_by(own_name(patient))) taken += port.turn().size();
  CHECK(taken == 1);
}

TEST_CASE("a connection that is closed in a full doorway makes room, and evicts nobody") {
  Port port;
  std::vector<Fd> waiting(Doorway::kMostPending);
  for (Fd& socket : waiting) {
    socket = port.connect();
    REQUIRE(port.turn().size() == 1);
  }
  const Fd newcomer = port.connect();
  waiting.pop_back();
  while (!port.doorway.address_reached_by(own_name(newcomer))) port.turn();
  CHECK(port.doorway.address_reached_by(own_name(waiting.front())));
}

}  // namespace
}  // namespace pplaunch
