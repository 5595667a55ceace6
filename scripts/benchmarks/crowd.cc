// Many agents without workers, each with the real Member and a gRPC connection of its own.
//
// Usage: pplaunch-crowd PORT AGENTS SECONDS. They meet at a coordinator on loopback and send
// heartbeats for that long; then one fails. Prints the times in milliseconds, as JSON.
#include <cstdio>
#include <queue>
#include <span>

#include "rendezvous/member/member.h"
#include "rendezvous/net/client.h"
#include "rendezvous/net/wire.h"
#include "system/fd.h"
#include "system/poller.h"
#include "system/text.h"

namespace pplaunch {
namespace {

using namespace std::chrono_literals;

constexpr int kLinkBits = 32;  // A link's number is its agent's, and then the agent's own for it.

class Crowd {
 public:
  Crowd(std::uint16_t port, int size) : port_(port), ticks_at_(size) {
    for (int i = 0; i < size; ++i) {
      const Identity who{.job_id = "crowd",
                         .host = concat("n", i),
                         .id = static_cast<AgentId>(i),
                         .terms = {.min_nodes = size, .max_nodes = size},
                         .workers = 8,
                         .node_rank = i,
                         .node_timeout = 30s,
                         .join_timeout = 600s};
      members_.emplace_back(who, 1, Member::Destination{.patience = 600s}, Clock::now());
      schedule(i);
    }
  }

  void run(Duration heartbeats) {
    const double meet = time_until([&] { return begun_ + ended_ >= members_.size(); });
    const TimePoint until = Clock::now() + heartbeats;
    time_until([&] { return Clock::now() >= until; });
    const std::size_t lost = ended_;
    finish(members_.size() / 2, Ending::kWorkerFailed);
    const double spread = time_until([&] { return ended_ == members_.size(); });
    std::printf("{\"meet\": %f, \"lost\": %zu, \"spread\": %f}\n", meet, lost, spread);
  }

 private:
  double time_until(const std::function<bool()>& is_reached) {
    const TimePoint began = Clock::now();
    while (!is_reached()) {
      Poller poller;
      poller.on_input(client_.fd(), [] {});
      if (!ticks_.empty()) poller.wake_by(ticks_.top().first);
      poller.wake_by(Clock::now() + 100ms);
      poller.wait();
      for (const LinkEvent& event : client_.take()) hear(event);
      for (const TimePoint now = Clock::now(); !ticks_.empty() && ticks_.top().first <= now;) {
        const auto [due, i] = ticks_.top();
        ticks_.pop();
        if (ticks_at_[i] != due) continue;
        ticks_at_[i].reset();
        step(i, Member::Tick{});
      }
    }
    return std::chrono::duration<double, std::milli>(Clock::now() - began).count();
  }

  void hear(const LinkEvent& event) {
    const std::size_t i = event.link >> kLinkBits;
    const LinkId own = event.link - (i << kLinkBits);
    if (event.kind == LinkEvent::Kind::kOpened) return step(i, Member::Opened{own});
    if (event.kind == LinkEvent::Kind::kClosed) return step(i, Member::Closed{own, event.bytes});
    step(i, Member::Heard{own, decode_directive(event.bytes).value()});
  }

  void step(std::size_t i, const Member::Event& event) {
    const LinkId base = i << kLinkBits;
    for (const Member::Effect& effect : members_[i].step(event, Clock::now())) {
      if (const auto* dial = std::get_if<Member::Dial>(&effect)) {
        client_.dial(base + dial->link, "127.0.0.1", port_, dial->patience);
      } else if (const auto* hang_up = std::get_if<Member::HangUp>(&effect)) {
        client_.hang_up(base + hang_up->link);
      } else if (const auto* tell = std::get_if<Member::Tell>(&effect)) {
        client_.send(base + tell->link, encode(tell->status));
      } else if (const auto* order = std::get_if<Member::Order>(&effect)) {
        begun_ += std::holds_alternative<Member::Begin>(*order) ? 1 : 0;
        ended_ += std::holds_alternative<Member::Concluded>(*order) ? 1 : 0;
        if (std::holds_alternative<Member::Halt>(*order)) finish(i, Ending::kOrdered);
      }
    }
    schedule(i);
  }

  void finish(std::size_t i, Ending ending) {
    AttemptResult result{.ending = ending};
    for (int local = 0; local < 8; ++local) {
      result.ranks.push_back({.rank = static_cast<int>(i) * 8 + local,
                              .stopped = ending == Ending::kOrdered || local > 0,
                              .status = {.code = 1}});
    }
    step(i, Member::Finished{result, 1});
  }

  void schedule(std::size_t i) {
    const Deadline due = members_[i].deadline();
    if (!due || (ticks_at_[i] && *ticks_at_[i] <= *due)) return;
    ticks_at_[i] = due;
    ticks_.emplace(*due, i);
  }

  using Tick = std::pair<TimePoint, std::size_t>;

  std::uint16_t port_;
  Client client_{std::nullopt};
  std::vector<Member> members_;
  std::vector<Deadline> ticks_at_;
  std::priority_queue<Tick, std::vector<Tick>, std::greater<>> ticks_;
  std::size_t begun_ = 0;
  std::size_t ended_ = 0;
};

}  // namespace
}  // namespace pplaunch

int main(int argc, char** argv) try {
  using namespace pplaunch;
  const std::vector<std::string_view> words(argv + 1, argv + argc);
  raise_descriptor_limit();
  Crowd(to_number<std::uint16_t>(words.at(0)).value(), to_number<int>(words.at(1)).value())
      .run(std::chrono::seconds(to_number<int>(words.at(2)).value()));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\nusage: pplaunch-crowd PORT AGENTS SECONDS\n", error.what());
  return 1;
}
