#include "worker/generate/tokenizer.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <cerrno>
#include <csignal>
#include <filesystem>

#include "worker/base/environment.h"
#include "worker/base/error.h"

namespace pplaunch {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSource =
#include "tokenizer.inc"
    ;

// Python may start slowly from a network file system.
constexpr timeval kPatience{.tv_sec = 120};

constexpr std::string_view kRemedy =
    "Name a Python that has the tokenizers package in PYTHON_EXEC, or pass --token-ids.";

// $PYTHON_EXEC, which pplaunch sets. Else the Python beside this program, else the one on PATH.
std::string find_python(const std::optional<std::string>& named) {
  std::vector<fs::path> places;
  if (named && named->find('/') != std::string::npos) {
    places.emplace_back(*named);
  } else {
    std::error_code unknown;
    if (!named)
      places.push_back(fs::read_symlink("/proc/self/exe", unknown).replace_filename("python3"));
    for (const std::string& folder : split(variable("PATH").value_or("/bin:/usr/bin"), ':')) {
      places.push_back(fs::path(folder.empty() ? "." : folder) / named.value_or("python3"));
    }
  }
  for (const fs::path& place : places) {
    if (::access(place.c_str(), X_OK) == 0 && fs::is_regular_file(place)) return place;
  }
  return {};
}

}  // namespace

Tokenizer::Tokenizer(const std::string& model) {
  const auto named = variable("PYTHON_EXEC");
  python_ = find_python(named);
  if (python_.empty()) {
    why_no_python_ =
        named ? cat(*named, " (from PYTHON_EXEC) is not a program") : "there is no python3 on PATH";
    return;
  }
  int ends[2];
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    throw Error("cannot start the tokenizer: ", error_text(errno));
  }
  socket_ = Fd(ends[0]);
  const Fd childs_end(ends[1]);
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    ::setsockopt(socket_.get(), SOL_SOCKET, option, &kPatience, sizeof kPatience);
  }

  const std::string descriptor = cat(childs_end.get());
  const char* const argv[] = {python_.c_str(),    "-c",   kSource, model.c_str(),
                              descriptor.c_str(), nullptr};
  const pid_t parent = ::getpid();
  child_ = ::fork();
  if (child_ < 0) throw Error("cannot start the tokenizer: ", error_text(errno));
  if (child_ > 0) return;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != parent) ::_exit(1);
  // Ctrl-C reaches the whole process group, and Python would print a stack.
  std::signal(SIGINT, SIG_IGN);
  ::dup2(STDERR_FILENO, STDOUT_FILENO);
  ::fcntl(childs_end.get(), F_SETFD, 0);
  ::execv(argv[0], const_cast<char* const*>(argv));
  ::_exit(127);
}

Tokenizer::~Tokenizer() {
  if (child_ < 0) return;
  ::kill(child_, SIGKILL);
  ::waitpid(child_, nullptr, 0);
}

Tokens Tokenizer::encode(const Prompt& prompt) {
  return ask({{"place", prompt.place}, {"text", prompt.record.at("prompt")}}).get<Tokens>();
}

Tokens Tokenizer::encode(const Prompt& prompt, const ChatFormat& format) {
  const Record& given = prompt.record;
  const Record messages =
      given.contains("messages")
          ? given.at("messages")
          : Record::array({{{"role", "user"}, {"content", given.at("prompt")}}});
  return ask({{"place", prompt.place},
              {"messages", messages},
              {"template", format.chat_template},
              {"special_tokens", format.special_tokens}})
      .get<Tokens>();
}

std::string Tokenizer::decode(const Tokens& before, const Tokens& tokens) {
  return ask({{"before", before}, {"ids", tokens}}).get<std::string>();
}

Record Tokenizer::ask(const Record& request) {
  if (child_ < 0) throw InputError("text needs Python, and ", why_no_python_, ". ", kRemedy);
  // A file's name need not be UTF-8.
  const std::string line = request.dump(-1, ' ', false, Record::error_handler_t::replace) + '\n';
  for (size_t done = 0; done < line.size();) {
    const ssize_t count =
        ::send(socket_.get(), line.data() + done, line.size() - done, MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) fail(errno);
    if (count > 0) done += static_cast<size_t>(count);
  }
  std::string text;
  while (!text.ends_with('\n')) {
    char bytes[16384];
    const ssize_t count = ::recv(socket_.get(), bytes, sizeof bytes, 0);
    if (count == 0 || (count < 0 && errno != EINTR)) fail(count == 0 ? EPIPE : errno);
    if (count > 0) text.append(bytes, static_cast<size_t>(count));
  }
  has_answered_ = true;
  Record answer = Record::parse(text);
  if (answer.contains("error")) throw InputError(answer["error"].get<std::string>());
  return std::move(answer.at("result"));
}

void Tokenizer::fail(int code) {
  const std::string who = cat("the tokenizer's process (", python_, ")");
  if (code == EAGAIN) throw Error(who, " has not answered for ", kPatience.tv_sec, " s");
  if (has_answered_) throw Error(who, " ended unexpectedly");
  throw InputError(who, " ended as it started. ", kRemedy);
}

}  // namespace pplaunch
