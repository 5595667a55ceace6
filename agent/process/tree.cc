#include "agent/process/tree.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>
#include <map>

#include "system/error.h"
#include "system/fd.h"
#include "system/text.h"

namespace pplaunch {
namespace {

namespace fs = std::filesystem;

std::optional<Process> read_process(pid_t pid) {
  const auto stat = read_file(concat("/proc/", pid, "/stat"));
  if (!stat) return std::nullopt;
  // "pid (name) state ...", where the name may hold anything, brackets too.
  const std::size_t open = stat->find('(');
  const std::size_t close = stat->rfind(") ");
  if (open == std::string::npos || close == std::string::npos) return std::nullopt;
  const auto fields = split(std::string_view(*stat).substr(close + 2), ' ');
  const auto number = [&](std::size_t in_proc_5) {
    const std::size_t index = in_proc_5 - 3;
    return index < fields.size() ? to_number<long>(fields[index]).value_or(0) : 0;
  };
  return Process{.pid = pid,
                 .parent = static_cast<pid_t>(number(4)),
                 .group = static_cast<pid_t>(number(5)),
                 .session = static_cast<pid_t>(number(6)),
                 .state = (*stat)[close + 2],
                 .ignored_signals = number(33),
                 .caught_signals = number(34),
                 .name = stat->substr(open + 1, close - open - 1)};
}

// By its executable, since libraries rename the process.
bool is_python(pid_t pid) {
  std::error_code gone;
  const fs::path executable = fs::read_symlink(concat("/proc/", pid, "/exe"), gone);
  return executable.filename().string().starts_with("python");
}

// Returns whether any child is left.
bool reap_children() {
  pid_t reaped = 0;
  while ((reaped = ::waitpid(-1, nullptr, WNOHANG)) > 0) continue;
  return reaped == 0;
}

}  // namespace

ExitStatus decode_wait_status(int wait_status) {
  if (WIFSIGNALED(wait_status)) return {.signal = WTERMSIG(wait_status)};
  return {.code = WEXITSTATUS(wait_status)};
}

void become_subreaper() {
  std::error_code missing;
  if (fs::read_symlink("/proc/self", missing) != std::to_string(::getpid())) {
    throw Error(
        "/proc does not show this PID namespace, so the job's processes could not be found. "
        "Mount it, as `unshare --mount-proc` does.",
        kExitFailure);
  }
  check(::prctl(PR_SET_CHILD_SUBREAPER, 1), "become a subreaper");
}

// Reads all of /proc, because not every kernel is built with /proc/PID/task/TID/children.
std::vector<Process> descendants(Scope scope) {
  const pid_t self = ::getpid();
  const pid_t own_session = ::getsid(0);
  std::multimap<pid_t, Process> by_parent;
  std::error_code error;
  for (fs::directory_iterator entry("/proc", error), end; entry != end; entry.increment(error)) {
    const auto pid = to_number<pid_t>(entry->path().filename().native());
    // Kernel threads, often the most, have no session. Asking is far cheaper than reading.
    auto process = pid && ::getsid(*pid) != 0 ? read_process(*pid) : std::nullopt;
    if (!process || (scope == Scope::kOtherSessions && process->session == own_session)) continue;
    by_parent.emplace(process->parent, std::move(*process));
  }
  std::vector<Process> found;
  const auto adopt_children_of = [&](pid_t parent) {
    while (auto child = by_parent.extract(parent)) found.push_back(std::move(child.mapped()));
  };
  adopt_children_of(self);
  for (std::size_t next = 0; next < found.size();) adopt_children_of(found[next++].pid);
  return found;
}

void signal_each(const std::vector<Process>& processes, std::set<pid_t> groups, int signal) {
  // Signalling whole groups also reaches what was forked since the list was made. A group cannot
  // span sessions, so one in a descendant's session holds nothing but descendants.
  const pid_t own_session = ::getsid(0);
  for (const Process& process : processes) {
    if (process.session == own_session) {  // A worker that has yet to call setsid.
      groups.erase(process.pid);
      ::kill(process.pid, signal);
    } else if (process.group > 1) {  // Never 0 or 1, which kill(2) reads as "ours" and "all".
      groups.insert(process.group);
    }
  }
  for (const pid_t group : groups) ::kill(-group, signal);
}

std::optional<pid_t> find_python(const std::vector<Process>& processes, pid_t root) {
  std::set<pid_t> family;
  for (const Process& process : processes) {
    if (process.pid != root && !family.contains(process.parent)) continue;
    if (process.catches(SIGABRT) && is_python(process.pid)) return process.pid;
    family.insert(process.pid);
  }
  return std::nullopt;
}

void sweep(Scope scope, Duration limit) {
  const TimePoint deadline = Clock::now() + limit;
  sigset_t child_ended;
  sigemptyset(&child_ended);
  sigaddset(&child_ended, SIGCHLD);
  while (reap_children()) {
    const std::vector<Process> left = descendants(scope);
    if (left.empty()) return;
    signal_each(left, {}, SIGKILL);
    // Whatever the list missed becomes our child by the time its ancestors have been reaped.
    const auto wait = std::chrono::nanoseconds(deadline - Clock::now()).count();
    const timespec timeout{.tv_sec = wait / std::nano::den, .tv_nsec = wait % std::nano::den};
    if (wait <= 0 || (::sigtimedwait(&child_ended, nullptr, &timeout) < 0 && errno != EINTR))
      return;
  }
}

}  // namespace pplaunch
