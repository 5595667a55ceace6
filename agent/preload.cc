#include "agent/preload.h"

#include <unistd.h>

#include <utility>

#include "agent/environment.h"
#include "agent/process/tree.h"
#include "rendezvous/verdict/plain_text.h"
#include "system/log.h"
#include "system/signals.h"
#include "system/text.h"

namespace pplaunch {
namespace {

// The server's source is the first message on descriptor 3. The current folder, which -c puts on
// the path, must not shadow its imports, and __main__ must be left as a script expects it.
constexpr char kBootstrap[] =
    R"py(exec("import os, sys\nif sys.path[0] == '': del sys.path[0]\n)py"
    R"py(exec(compile(os.read(3, 1 << 17), '<pplaunch fork server>', 'exec'))", )py"
    R"py({"__name__": "pplaunch._fork_server"}))py";

constexpr std::size_t kMostKept = 64 << 10;

}  // namespace

Preload::Preload(const Job& job, Guardian& guardian) {
  const std::vector<std::string>& argv = job.program.argv;
  Command command{.executable = job.program.executable,
                  .argv = {argv.begin(), argv.begin() + (argv.at(1) == "-u" ? 2 : 1)}};
  command.argv.insert(command.argv.end(), {"-c", kBootstrap, join(job.preload, ",")});
  command.argv.insert(command.argv.end(), argv.begin(), argv.end());
  command.environment = common_environment(job);
  Pipe pipe = open_pipe();
  output_ = std::move(pipe.read);
  guardian.send({.kind = Request::Kind::kStartForkServer,
                 .command = pack(command),
                 .stdio = {open_null(), duplicate(pipe.write.get()), std::move(pipe.write)}});
}

void Preload::watch(Poller& poller) {
  poller.on_input(output_.get(), [this] { read_output(); });
}

void Preload::read_output() {
  char buffer[kMostKept];
  const ssize_t size = ::read(output_.get(), buffer, sizeof buffer);
  if (size == 0) output_.reset();
  if (size > 0) printed_.append(buffer, size);
  if (printed_.size() > kMostKept) printed_.erase(0, printed_.size() - kMostKept);
}

void Preload::on_notice(const Notice& notice) {
  const bool has_ended = notice.kind == Notice::Kind::kForkServerEnded;
  if (!has_ended && notice.kind != Notice::Kind::kForkServerReady) return;
  read_output();
  const std::string printed = std::exchange(printed_, {});
  const std::size_t refusal = has_ended ? printed.rfind('\0') : std::string::npos;
  if (const std::string text = plain_text(trim(printed.substr(0, refusal))); !text.empty()) {
    log(LogLevel::kInfo, concat("the preloaded modules printed:\n", text));
  }
  if (!has_ended) return;
  const ExitStatus status = decode_wait_status(notice.wait_status);
  const std::string why = refusal != std::string::npos ? plain_text(printed.substr(refusal + 1))
                          : status.signal != 0
                              ? concat("the fork server was killed by ", signal_name(status.signal))
                              : concat("the fork server exited with status ", status.code);
  log(LogLevel::kWarning, concat("--preload: ", why, ". Workers start the ordinary way."));
}

}  // namespace pplaunch
