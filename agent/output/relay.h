// Carries the workers' output, and pplaunch's own messages, to the console and the log files. It
// keeps each worker's last words for the report.
//
// Memory is bounded by back-pressure: while a destination is behind, the workers that write to it
// are not read, and so wait as they would if they wrote to it directly.
#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/job.h"
#include "agent/output/line_filter.h"
#include "agent/output/line_mixer.h"
#include "agent/output/log_folder.h"
#include "agent/output/sink.h"
#include "system/log.h"
#include "system/poller.h"

namespace pplaunch {

class Relay {
 public:
  // Starts threads when it is first used, so the guardian must have been forked by then.
  Relay(const LogOptions& options, LogFolder& folder, bool stdout_is_result);

  // Returns what a new worker is to have as stdout and stderr.
  std::pair<Fd, Fd> connect(int local_rank, const std::string& prefix);

  // Takes in all that a worker has written, and returns the end of its stderr, or else its stdout.
  std::string last_words(int local_rank);

  // Takes in what is left, and disconnects every worker.
  void end_attempt();

  // Call the first before each wait, and the second after it.
  void watch(Poller& poller);
  void advance();

  // Whether a worker has written since the last call, or is being kept from writing.
  bool take_progress();

  // Whether the pipe on stdout or stderr has lost its reader.
  bool closed() const { return closed_; }

  // Where stdout is the job's result, and some of it is lost: why.
  const std::optional<std::string>& lost_result() const { return lost_result_; }

  // Tells of the output that one of the unfinished destinations will never take.
  void give_up_on(const Sink& sink);

  void resize_terminals();

  // The destinations that still hold output, which wake the poller when they have written it.
  std::vector<Sink*> unfinished();

 private:
  // stdout or stderr; or both if they are the same file, where two writers would tear lines.
  struct Console {
    Console(int descriptor, std::string name, std::shared_ptr<const Fd> doorbell);

    int fd;
    bool is_terminal;
    Sink sink;
    LineMixer mixer;
    bool held_up = false;  // One of its streams is not being read in this round.
  };

  // One stream of one worker, and where it goes.
  struct Tap {
    Fd source;
    bool is_terminal = false;
    Console* console = nullptr;
    LineMixer::SourceId id = 0;
    std::shared_ptr<Sink> file;
    std::shared_ptr<Sink> filtered_file;
    std::optional<LineFilter> filter;
    std::string tail;
  };

  Console& console(Stream stream);
  bool is_logged(int local_rank, Stream stream) const;
  Fd open_tap(int local_rank, Stream stream, const std::string& prefix);
  Pipe open_source(Tap& tap);
  std::shared_ptr<Sink> open_file(const std::string& path);
  bool is_held_up(const Tap& tap);
  std::size_t read_some(Tap& tap);
  void catch_up(Tap& tap);
  void close(Tap& tap);
  void note_failures();
  bool carries_result(const Sink& sink) const;

  const LogOptions& options_;
  LogFolder& folder_;
  std::shared_ptr<const Fd> doorbell_;
  std::list<Console> consoles_;
  std::map<std::string, std::shared_ptr<Sink>> files_;  // By path, while in use or unwritten.
  std::map<std::pair<int, Stream>, Tap> taps_;
  LineMixer::SourceId own_words_;
  LogDiversion diversion_;
  bool watch_stdout_reader_;
  bool stdout_is_result_;
  std::optional<std::string> lost_result_;
  bool progress_ = false;
  bool closed_ = false;
  bool warned_of_no_terminal_ = false;
};

}  // namespace pplaunch
