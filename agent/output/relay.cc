#include "agent/output/relay.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "agent/output/terminal.h"
#include "system/text.h"

namespace pplaunch {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kReadSize = 64 << 10;      // A pipe's usual capacity.
constexpr std::size_t kLargestPipe = 1 << 20;    // What a worker can raise that to.
constexpr std::size_t kMostBacklog = 256 << 10;  // Of one destination, before reading pauses.
constexpr std::size_t kTailSize = 64 << 10;

// How long other ranks wait for an unfinished line. A person wants liveliness, a file whole lines.
constexpr Duration kTerminalPatience = 1s;
constexpr Duration kFilePatience = 3s;

std::string_view stream_name(Stream stream) {
  return stream == Stream::kOut ? "stdout" : "stderr";
}

}  // namespace

Relay::Console::Console(int descriptor, std::string name, std::shared_ptr<const Fd> doorbell)
    : fd(descriptor),
      is_terminal(::isatty(fd) != 0),
      sink(duplicate(fd), std::move(name), std::move(doorbell)),
      mixer(is_terminal ? kTerminalPatience : kFilePatience,
            [this](std::string_view bytes) { sink.write(bytes); }) {}

Relay::Relay(const LogOptions& options, LogFolder& folder, bool stdout_is_result)
    : options_(options),
      folder_(folder),
      doorbell_(
          std::make_shared<Fd>(check(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd"))),
      diversion_([this](std::string_view message) {
        LineMixer& mixer = console(Stream::kErr).mixer;
        mixer.feed(own_words_, message, Clock::now());
        mixer.advance(Clock::now());
      }),
      watch_stdout_reader_(is_pipe(STDOUT_FILENO)),
      stdout_is_result_(stdout_is_result) {
  consoles_.emplace_back(STDOUT_FILENO, "stdout", doorbell_);
  if (!same_file(STDOUT_FILENO, STDERR_FILENO)) {
    consoles_.emplace_back(STDERR_FILENO, "stderr", doorbell_);
  }
  own_words_ = console(Stream::kErr).mixer.add_source("");
}

std::pair<Fd, Fd> Relay::connect(int local_rank, const std::string& prefix) {
  Fd err = open_tap(local_rank, Stream::kErr, prefix);
  // Streams that end in the same place share one pipe, which keeps them in the order written.
  const bool shared = consoles_.size() == 1 && !is_logged(local_rank, Stream::kOut) &&
                      !is_logged(local_rank, Stream::kErr);
  Fd out = shared ? duplicate(err.get()) : open_tap(local_rank, Stream::kOut, prefix);
  return {std::move(out), std::move(err)};
}

std::string Relay::last_words(int local_rank) {
  std::string words;
  for (const Stream stream : {Stream::kOut, Stream::kErr}) {
    const auto found = taps_.find({local_rank, stream});
    if (found == taps_.end()) continue;
    catch_up(found->second);
    if (!found->second.tail.empty()) words = found->second.tail;
  }
  return words;
}

void Relay::end_attempt() {
  for (auto& [key, tap] : taps_) {
    catch_up(tap);
    close(tap);
  }
  taps_.clear();
  advance();
}

void Relay::watch(Poller& poller) {
  poller.on_input(doorbell_->get(), [this] {
    eventfd_t rings = 0;
    ::eventfd_read(doorbell_->get(), &rings);
  });
  // Without this, `| head -1` would end the job only when a worker next printed.
  if (watch_stdout_reader_ && !closed_) {
    poller.on_reader_gone(STDOUT_FILENO, [this] { closed_ = true; });
  }
  for (Console& each : consoles_) each.held_up = false;
  for (auto& entry : taps_) {
    Tap& tap = entry.second;
    if (!tap.source) continue;
    if (is_held_up(tap)) {
      progress_ = true;
      if (tap.console != nullptr) tap.console->held_up = true;
    } else if (tap.console == nullptr || !tap.console->mixer.is_full(tap.id)) {
      poller.on_input(tap.source.get(), [this, &tap] { read_some(tap); });
    }
  }
  for (const Console& each : consoles_) {
    if (!each.held_up) poller.wake_by(each.mixer.deadline());
  }
}

void Relay::advance() {
  const TimePoint now = Clock::now();
  for (Console& each : consoles_) {
    if (each.held_up) each.mixer.postpone(now);
    each.mixer.advance(now);
  }
  note_failures();
}

bool Relay::take_progress() {
  return std::exchange(progress_, false);
}

void Relay::give_up_on(const Sink& sink) {
  log(LogLevel::kWarning, concat(sink.name(), " is not being read, so the last ", sink.backlog(),
                                 " bytes for it are lost."));
  if (carries_result(sink)) lost_result_ = "it is not being read";
}

void Relay::resize_terminals() {
  for (const auto& [key, tap] : taps_) {
    if (tap.is_terminal) copy_window_size(tap.console->fd, tap.source.get());
  }
}

std::vector<Sink*> Relay::unfinished() {
  std::vector<Sink*> sinks;
  for (const auto& [path, file] : files_) {
    if (file->holds_more_than(0)) sinks.push_back(file.get());
  }
  for (Console& each : consoles_) {
    if (each.sink.holds_more_than(0)) sinks.push_back(&each.sink);
  }
  return sinks;
}

Relay::Console& Relay::console(Stream stream) {
  return stream == Stream::kOut ? consoles_.front() : consoles_.back();
}

bool Relay::is_logged(int local_rank, Stream stream) const {
  return options_.tee.has(local_rank, stream) || options_.redirects.has(local_rank, stream);
}

Fd Relay::open_tap(int local_rank, Stream stream, const std::string& prefix) {
  const bool teed = options_.tee.has(local_rank, stream);
  const bool logged = is_logged(local_rank, stream);
  const bool shown = (teed || !logged) &&
                     (options_.shown_ranks.empty() || options_.shown_ranks.contains(local_rank));
  const auto& needles = stream == Stream::kOut ? options_.stdout_filters : options_.stderr_filters;
  const std::string file_name = concat(stream_name(stream), ".log");

  Tap& tap = taps_[{local_rank, stream}];
  if (logged) tap.file = open_file(folder_.rank_file(local_rank, file_name));
  if (shown) {
    tap.console = &console(stream);
    tap.id = tap.console->mixer.add_source(teed ? prefix : "");
    tap.is_terminal = tap.console->is_terminal && !logged;  // No colour codes in log files.
  }
  if (shown && teed && !needles.empty()) {
    tap.filtered_file = open_file(folder_.attempt_file(concat("filtered_", file_name)));
    tap.filter.emplace(needles, prefix);
  }
  Pipe ends = open_source(tap);
  tap.source = std::move(ends.read);
  return std::move(ends.write);
}

Pipe Relay::open_source(Tap& tap) {
  if (!tap.is_terminal) return open_pipe();
  if (auto ends = open_pseudo_terminal(tap.console->fd)) return std::move(*ends);
  const int error = errno;
  tap.is_terminal = false;
  if (!std::exchange(warned_of_no_terminal_, true)) {
    log(LogLevel::kWarning, concat("cannot open a pseudo-terminal (", error_text(error),
                                   "), so workers write to pipes, and may show no colours."));
  }
  return open_pipe();
}

std::shared_ptr<Sink> Relay::open_file(const std::string& path) {
  if (files_.contains(path)) return files_.at(path);
  Fd file = folder_.create(path);
  if (!file) return nullptr;
  return files_[path] = std::make_shared<Sink>(std::move(file), path, doorbell_);
}

bool Relay::is_held_up(const Tap& tap) {
  const auto behind = [](Sink* sink) { return sink && sink->holds_more_than(kMostBacklog); };
  return (tap.console != nullptr && behind(&tap.console->sink)) || behind(tap.file.get()) ||
         behind(tap.filtered_file.get());
}

std::size_t Relay::read_some(Tap& tap) {
  if (!tap.source) return 0;
  char buffer[kReadSize];
  const ssize_t count = ::read(tap.source.get(), buffer, sizeof buffer);
  if (count <= 0) {
    if (count == 0 || errno != EAGAIN) close(tap);  // A pseudo-terminal ends with EIO.
    return 0;
  }
  const std::string_view bytes(buffer, count);
  progress_ = true;
  if (tap.console != nullptr) tap.console->mixer.feed(tap.id, bytes, Clock::now());
  if (tap.file) tap.file->write(bytes);
  if (tap.filtered_file) tap.filtered_file->write(tap.filter->feed(bytes));
  if (bytes.size() >= kTailSize) tap.tail.clear();
  if (tap.tail.size() > 2 * kTailSize) tap.tail.erase(0, tap.tail.size() - kTailSize);
  tap.tail += bytes;
  return bytes.size();
}

// Disregards back-pressure, and is bounded because the worker, or a child, may still be writing.
void Relay::catch_up(Tap& tap) {
  for (std::size_t total = 0, count = 1; count > 0 && total < kLargestPipe; total += count) {
    count = read_some(tap);
  }
}

void Relay::close(Tap& tap) {
  if (!tap.source) return;
  tap.source.reset();
  if (tap.console != nullptr) tap.console->mixer.close(tap.id);
  if (tap.filtered_file) tap.filtered_file->write(tap.filter->feed("\n"));
}

bool Relay::carries_result(const Sink& sink) const {
  return stdout_is_result_ && &sink == &consoles_.front().sink;
}

void Relay::note_failures() {
  for (Console& each : consoles_) {
    const std::optional<int> error = each.sink.take_error();
    if (error == EPIPE) {
      closed_ = true;
    } else if (error && carries_result(each.sink)) {
      lost_result_ = error_text(*error);
    } else if (error) {
      log(LogLevel::kWarning, concat("cannot write to ", each.sink.name(), ": ", error_text(*error),
                                     ". The job goes on, and that output is lost."));
    }
  }
  for (auto entry = files_.begin(); entry != files_.end();) {
    const auto& [path, file] = *entry;
    // In this order, so that a last write that fails is not missed.
    const bool finished = file.use_count() == 1 && !file->holds_more_than(0);
    if (const auto error = file->take_error()) folder_.warn_once(path, *error);
    entry = finished ? files_.erase(entry) : std::next(entry);
  }
}

}  // namespace pplaunch
