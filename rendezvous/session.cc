#include "rendezvous/session.h"

#include <cerrno>

#include "rendezvous/net/addresses.h"
#include "rendezvous/net/wire.h"
#include "rendezvous/timing.h"
#include "rendezvous/verdict/conclusion.h"
#include "system/log.h"
#include "system/sockets.h"
#include "system/text.h"

namespace pplaunch {
namespace {

bool is_at_address(const std::optional<Cluster>& cluster) {
  if (!cluster || cluster->hosting == Hosting::kAlways) return true;
  return cluster->hosting != Hosting::kNever && is_this_host(cluster->host);
}

Member::Destination destination(const Cluster& cluster) {
  return {.name = with_port(cluster.host, cluster.ports.front()),
          .patience = cluster.reach_timeout,
          .searching = cluster.ports.size() > 1};
}

bool is_tls_refusal(std::string_view grpc_words) {
  return contains(grpc_words, "CERTIFICATE_VERIFY_FAILED") ||
         contains(grpc_words, "certificate verify failed") ||
         contains(to_upper(replace_all(grpc_words, "_", " ")), "WRONG VERSION NUMBER");
}

std::string in_plain_words(std::string_view grpc_words, const Cluster& cluster) {
  if (grpc_words.empty()) return "";  // The coordinator has said why.
  if (contains(grpc_words, "DNS resolution failed")) {
    return "that name does not resolve here. An address would do";
  }
  if (contains(grpc_words, "Connection refused")) return "nothing listens there yet";
  if (contains(grpc_words, "No route to host") || contains(grpc_words, "unreachable")) {
    return "there is no route to it";
  }
  if (cluster.credentials) {
    return concat("it does not take the credentials in ", cluster.credentials->path,
                  ". Every node needs the same file");
  }
  return "it hangs up. Either it requires --credentials, or another program has that port";
}

}  // namespace

Session::Session(const Identity& who, const std::optional<Cluster>& cluster,
                 std::uint16_t free_port)
    : who_(who),
      cluster_(cluster),
      is_at_address_(is_at_address(cluster)),
      member_(who, free_port, cluster ? destination(*cluster) : Member::Destination(),
              Clock::now()) {}

void Session::watch(Poller& poller) {
  if (switchboard_) switchboard_->watch(poller);
  if (client_) poller.on_input(client_->fd(), [this] { client_has_work_ = true; });
  poller.wake_by(member_.deadline());
}

void Session::advance() {
  if (std::exchange(client_has_work_, false)) {
    for (const LinkEvent& event : client_->take()) on_link_event(event);
  }
  if (switchboard_) switchboard_->advance();
  settle();
  tell(Member::Tick{});
  // It listened in case the address led here, and the address led elsewhere.
  if (switchboard_ && !is_at_address_ && member_.admitted() && !member_.done() &&
      !switchboard_->has_agents()) {
    switchboard_.reset();
  }
}

void Session::tell(const Member::Event& event) {
  if (switchboard_ && std::holds_alternative<Member::Resumed>(event)) switchboard_->resumed();
  events_.push_back(event);
  settle();
}

std::optional<Member::Order> Session::next_order() {
  if (orders_.empty()) return std::nullopt;
  Member::Order order = std::move(orders_.front());
  orders_.pop_front();
  return order;
}

// Passes messages between the member and a coordinator in this process until neither has more.
void Session::settle() {
  while (true) {
    for (auto& reply : switchboard_ ? switchboard_->take_for_host() : Coordinator::Replies()) {
      if (reply.directive) events_.emplace_back(Member::Heard{reply.link, *reply.directive});
      if (reply.hang_up) events_.emplace_back(Member::Closed{reply.link});
    }
    if (events_.empty()) return;
    Member::Effects effects = member_.step(events_.front(), Clock::now());
    events_.pop_front();
    for (Member::Effect& effect : effects) {
      std::visit([this](auto& wanted) { carry_out(std::move(wanted)); }, effect);
    }
  }
}

void Session::on_link_event(const LinkEvent& event) {
  if (event.kind == LinkEvent::Kind::kOpened) {
    events_.emplace_back(Member::Opened{event.link});
  } else if (event.kind == LinkEvent::Kind::kClosed) {
    log(LogLevel::kDebug, concat("connection ", event.link, " ended: ", event.bytes));
    // Of several ports, the coordinator nearly always has the first.
    const bool is_telling = (event.link - 1) % cluster_->ports.size() == 0;
    std::string why = is_telling ? in_plain_words(event.bytes, *cluster_) : "";
    if (switchboard_ && !why.empty())
      why += ". This node is the first, so that should be its address";
    events_.emplace_back(Member::Closed{event.link, why});
    if (!member_.admitted() && cluster_->ports.size() == 1 && is_tls_refusal(event.bytes)) {
      give_up(
          concat("cannot join the coordinator at ", destination(*cluster_).name, ": ", why, '.'));
    }
  } else if (std::optional<Directive> directive = decode_directive(event.bytes)) {
    port_taken_since_.reset();
    if (directive->epoch != 0 && !reached_) reached_ = client_->peer(event.link);
    events_.emplace_back(Member::Heard{event.link, std::move(*directive)});
  }
}

void Session::try_to_host() {
  if (!cluster_) {
    switchboard_.emplace(who_, std::vector<std::string>());
    return;
  }
  if (!is_at_address_ && cluster_->hosting != Hosting::kAsFirstNode) return;
  // With several ports to choose from, a second agent of this job here would hold a second one.
  if (cluster_->ports.size() > 1 && !claim_) {
    claim_ = claim_name(concat("pplaunch-job-", who_.job_id, '-', cluster_->ports.front()));
    if (!claim_) return;
  }
  int error = 0;
  for (const std::uint16_t port : cluster_->ports) {
    if (Fd listener = listen_on("", port, error)) {
      switchboard_.emplace(who_, cluster_->scheduler_hosts);
      return switchboard_->listen(std::move(listener), cluster_->credentials);
    }
  }
  if (!is_at_address_) return;
  // The port's owner may be a standalone coordinator, or another agent on this machine.
  if (!port_taken_since_) port_taken_since_ = Clock::now();
  if (error != EADDRINUSE || Clock::now() - *port_taken_since_ >= timing::kFirstDial) {
    give_up(concat("cannot hold the coordinator on port ", cluster_->ports.front(), ": ",
                   error == EADDRINUSE ? "another program has it, or a job with other credentials"
                                       : error_text(error),
                   ". Name another port on every node."));
  }
}

void Session::give_up(const std::string& why) {
  events_.emplace_back(Member::GiveUp{no_rendezvous(why)});
}

void Session::carry_out(Member::Dial dial) {
  if (!switchboard_ && !member_.admitted()) try_to_host();
  if (switchboard_ && is_at_address_) {
    local_links_.insert(dial.link);
    events_.emplace_back(Member::Opened{dial.link});
    return;
  }
  if (!client_) client_.emplace(cluster_->credentials);
  const std::uint16_t port = cluster_->ports[(dial.link - 1) % cluster_->ports.size()];
  const SocketName target = reached_.value_or(SocketName{cluster_->host, port});
  log(LogLevel::kDebug, concat("dialling ", with_port(target.address, target.port)));
  client_->dial(dial.link, target.address, target.port, dial.patience);
}

void Session::carry_out(Member::HangUp hang_up) {
  if (local_links_.erase(hang_up.link) > 0) return switchboard_->hang_up_host(hang_up.link);
  client_->hang_up(hang_up.link);
}

void Session::carry_out(Member::Tell tell) {
  if (local_links_.contains(tell.link)) {
    return switchboard_->hear_host(tell.link, std::move(tell.status));
  }
  client_->send(tell.link, encode(tell.status));
}

void Session::carry_out(const Member::Say& say) {
  log(say.is_warning ? LogLevel::kWarning : LogLevel::kInfo, say.message);
}

}  // namespace pplaunch
