// The messages between the agent and its guardian, and the socket that carries them. Both ends are
// the same executable, so a message is its bytes in memory.
#pragma once

#include <sys/types.h>

#include <array>
#include <optional>
#include <string>
#include <utility>

#include "system/clock.h"
#include "system/fd.h"

namespace pplaunch {

struct Request {
  enum class Kind {
    kSpawn,
    kStartForkServer,  // Which then forks every worker, for as long as it lives.
    kSignalWorkers,    // The workers themselves, and none of their children.
    kSignalTree,
    kStopTree,  // The signal, and SIGCONT so that it is acted on.
    kStopDeaf,  // SIGTERM, to those that ignore the signal.
    kKillTree,  // Again and again, until the tree is empty.
    kDumpStacks,
    kLease,  // Kill the tree at `kill_at`, unless another lease has come by then.
  };

  Kind kind{};
  int signal = 0;
  TimePoint kill_at;
  // For the first two kinds:
  int local_rank = 0;
  std::string command;  // Packed.
  std::array<Fd, 3> stdio;

  bool has_command() const { return kind == Kind::kSpawn || kind == Kind::kStartForkServer; }
};

struct Notice {
  enum class Kind {
    kSpawned,
    kSpawnFailed,  // kExited follows.
    kExited,
    kTreeEmpty,
    kForkServerReady,
    kForkServerEnded,
    kLeaseExpired,  // The tree is being killed.
  };

  Kind kind{};
  int local_rank = 0;
  pid_t pid = 0;
  int error = 0;
  int wait_status = 0;
  int stopped = 0;  // Not 0 if the worker was still there when the guardian began to stop it.
};

// Sending to a peer that has gone does nothing: its end shows on the next receive.
class Channel {
 public:
  static std::pair<Channel, Channel> make_pair();

  int fd() const { return socket_.get(); }
  void close() { socket_.reset(); }

  void send(const Request& request);
  void send(const Notice& notice);

  // Waits for a request. Empty once the agent has gone.
  std::optional<Request> receive_request();

  // Does not wait. Closes the channel once the guardian has gone.
  std::optional<Notice> receive_notice();

 private:
  explicit Channel(Fd socket) : socket_(std::move(socket)) {}

  Fd socket_;
};

}  // namespace pplaunch
