#include "rendezvous/net/server.h"

#include <unistd.h>

#include <map>

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "rendezvous/net/doorway.h"
#include "rendezvous/net/grpc_stream.h"
#include "rendezvous/net/wire.h"
#include "system/error.h"

namespace pplaunch {
namespace {

constexpr int kIdleMilliseconds = 10'000;

std::shared_ptr<grpc::ServerCredentials> for_server(const std::optional<Credentials>& credentials) {
  if (!credentials) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = credentials->certificate;
  options.pem_key_cert_pairs.push_back({credentials->private_key, credentials->certificate});
  return grpc::SslServerCredentials(options);
}

}  // namespace

struct Server::State {
  struct Link : Pump<Link> {
    explicit Link(State& owner) : state(owner) {}

    void on_message(std::string bytes) {
      if (state.links.contains(id)) {
        state.events.push_back({LinkEvent::Kind::kMessage, id, std::move(bytes), route});
      }
    }
    void on_end() {
      if (state.links.erase(id) == 0) return;
      state.events.push_back({LinkEvent::Kind::kClosed, id});
      hang_up();
    }
    void hang_up() {
      ++state.hanging_up;
      end();
    }
    void finish() {
      stream->Finish(grpc::Status::OK, Completions::then([link = shared_from_this()](bool) {
                       --link->state.hanging_up;
                     }));
    }

    State& state;
    LinkId id = 0;
    SocketName peer;
    Route route;
    grpc::GenericServerContext context;
    std::optional<grpc::GenericServerAsyncReaderWriter> stream{&context};
  };

  explicit State(Fd listener) : doorway(std::move(listener)) {}

  void await_stream() {
    const auto link = std::make_shared<Link>(*this);
    service.RequestCall(&link->context, &*link->stream, queue, queue,
                        Completions::then([this, link](bool ok) {
                          if (!ok) return;
                          await_stream();
                          welcome(link);
                        }));
  }

  void welcome(const std::shared_ptr<Link>& link) {
    link->peer = parse_peer(link->context.peer()).value_or(SocketName());
    const std::optional<std::string> reached = doorway.address_reached_by(link->peer);
    if (!reached || link->context.method() != kMethod) return link->context.TryCancel();
    link->id = ++last_id;
    link->route = {link->peer.address, *reached};
    links[link->id] = link;
    link->read_next();
  }

  Link* find(LinkId id) {
    const auto found = links.find(id);
    return found == links.end() ? nullptr : found->second.get();
  }

  Doorway doorway;
  grpc::AsyncGenericService service;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor;
  std::unique_ptr<grpc::Server> server;
  grpc::ServerCompletionQueue* queue = nullptr;
  std::optional<Completions> completions;
  std::map<LinkId, std::shared_ptr<Link>> links;
  std::vector<LinkEvent> events;
  LinkId last_id = 0;
  int hanging_up = 0;
  bool has_work = false;
};

Server::Server(Fd listener, const std::optional<Credentials>& credentials) {
  start_grpc();
  state_ = std::make_unique<State>(std::move(listener));
  grpc::ServerBuilder builder;
  builder.RegisterAsyncGenericService(&state_->service);
  builder.SetMaxReceiveMessageSize(kLargestMessage);
  // A compressed message would be measured before it is unpacked.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 1);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kIdleMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  state_->acceptor = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      for_server(credentials));
  std::unique_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
  state_->queue = queue.get();
  state_->server = builder.BuildAndStart();
  state_->completions.emplace(std::move(queue));
  if (!state_->server) {
    throw Error("gRPC could not start a server. GRPC_VERBOSITY=debug shows why.", kExitFailure);
  }
  // All that wait are let in at once, since a turn of the loop can be long in a large job.
  for (std::size_t i = 0; i < Doorway::kMostPending; ++i) state_->await_stream();
}

Server::~Server() {
  state_->server->Shutdown(std::chrono::system_clock::now());
}

void Server::watch(Poller& poller) {
  state_->doorway.watch(poller, static_cast<int>(state_->links.size()));
  poller.on_input(state_->completions->fd(), [this] { state_->has_work = true; });
}

std::vector<LinkEvent> Server::take() {
  if (std::exchange(state_->has_work, false)) state_->completions->run_sequels();
  for (Fd& socket : state_->doorway.take()) {
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
    connection.listener_fd = state_->doorway.fd();
    connection.fd = socket.release();
    state_->acceptor->HandleNewConnection(&connection);
  }
  return std::exchange(state_->events, {});
}

void Server::admit(LinkId id) {
  if (const State::Link* link = state_->find(id)) state_->doorway.admit(link->peer);
}

void Server::send(LinkId id, std::string bytes) {
  if (State::Link* link = state_->find(id)) link->send(std::move(bytes));
}

void Server::hang_up(LinkId id) {
  if (const auto link = state_->links.extract(id)) link.mapped()->hang_up();
}

bool Server::is_hanging_up() const {
  return state_->hanging_up > 0;
}

}  // namespace pplaunch
