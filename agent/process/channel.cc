#include "agent/process/channel.h"

#include <sys/socket.h>

#include <cerrno>
#include <cstring>

#include "system/sockets.h"

namespace pplaunch {
namespace {

// A command can be larger than the socket's buffer, so it follows its header in pieces.
constexpr std::size_t kPieceSize = 32 << 10;

struct Header {
  Request::Kind kind;
  int signal;
  TimePoint kill_at;
  int local_rank;
  std::size_t command_size;
};

using Stdio = std::array<int, 3>;

// A header, with room for the descriptors that travel beside it.
struct Envelope {
  Header header{};
  iovec data{.iov_base = &header, .iov_len = sizeof header};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(Stdio))] = {};
  msghdr message{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

void check_sent(ssize_t result) {
  if (result < 0 && errno != EPIPE && errno != ECONNRESET) check(-1, "reach the guardian");
}

}  // namespace

std::pair<Channel, Channel> Channel::make_pair() {
  auto [first, second] = open_socket_pair();
  check(first.get(), "make a socket pair");
  return {Channel(std::move(first)), Channel(std::move(second))};
}

void Channel::send(const Request& request) {
  if (!socket_) return;
  const std::string_view command = request.command;
  const Header header{request.kind, request.signal, request.kill_at, request.local_rank,
                      command.size()};
  const Stdio stdio{request.stdio[0].get(), request.stdio[1].get(), request.stdio[2].get()};
  check_sent(send_with_descriptors(fd(), {reinterpret_cast<const char*>(&header), sizeof header},
                                   std::span(stdio).first(request.has_command() ? 3 : 0)));
  for (std::size_t at = 0; at < command.size(); at += kPieceSize) {
    const std::string_view piece = command.substr(at, kPieceSize);
    check_sent(::send(fd(), piece.data(), piece.size(), MSG_NOSIGNAL));
  }
}

void Channel::send(const Notice& notice) {
  ::send(socket_.get(), &notice, sizeof notice, MSG_NOSIGNAL);
}

std::optional<Request> Channel::receive_request() {
  Envelope envelope;
  if (::recvmsg(fd(), &envelope.message, MSG_CMSG_CLOEXEC) != sizeof(Header)) return std::nullopt;
  const Header& header = envelope.header;
  Request request{.kind = header.kind,
                  .signal = header.signal,
                  .kill_at = header.kill_at,
                  .local_rank = header.local_rank};
  if (!request.has_command()) return request;

  const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.message);
  if (rights == nullptr || (envelope.message.msg_flags & MSG_CTRUNC) != 0) return std::nullopt;
  Stdio stdio{};
  std::memcpy(stdio.data(), CMSG_DATA(rights), sizeof stdio);
  request.stdio = {Fd(stdio[0]), Fd(stdio[1]), Fd(stdio[2])};

  std::string& command = request.command;
  command.resize(header.command_size);
  for (std::size_t at = 0; at < command.size(); at += kPieceSize) {
    if (::recv(fd(), &command[at], command.size() - at, 0) <= 0) return std::nullopt;
  }
  return request;
}

std::optional<Notice> Channel::receive_notice() {
  Notice notice;
  const ssize_t size = ::recv(fd(), &notice, sizeof notice, MSG_DONTWAIT);
  if (size == sizeof notice) return notice;
  if (size >= 0 || errno != EAGAIN) close();
  return std::nullopt;
}

}  // namespace pplaunch
