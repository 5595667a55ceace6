#include "cli/job/program.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "cli/job/executables.h"
#include "cli/worker/find.h"
#include "system/error.h"
#include "system/fd.h"
#include "system/text.h"

namespace pplaunch {
namespace {

// More than the worker can run: for the others it says what to do instead, which Python would not.
constexpr std::string_view kModelEndings[] = {".pt",          ".pt2",  ".pth", ".ckpt",
                                              ".safetensors", ".onnx", ".gguf"};

// PyTorch pads each record of its zip files with an extra field whose id is "FB".
bool is_torch_archive(std::string_view start) {
  constexpr std::size_t kNameLengthAt = 26;
  constexpr std::size_t kHeaderSize = 30;
  if (start.size() < kHeaderSize || !start.starts_with("PK\x03\x04")) return false;
  const auto little_endian = [&](std::size_t at) -> std::size_t {
    return static_cast<unsigned char>(start[at]) + 256U * static_cast<unsigned char>(start[at + 1]);
  };
  const std::size_t extra_at = kHeaderSize + little_endian(kNameLengthAt);
  return extra_at <= start.size() &&
         start.substr(extra_at, little_endian(kNameLengthAt + 2)).starts_with("FB");
}

bool is_model(const std::string& path) {
  if (std::ranges::any_of(kModelEndings, [&](auto ending) { return path.ends_with(ending); })) {
    return true;
  }
  // Reading from a pipe would take the script away from Python.
  const std::string start = is_regular(path) ? read_file(path, 4096).value_or("") : "";
  return is_torch_archive(start) || start.starts_with("version https://git-lfs.");
}

void require_readable(const std::string& path, std::string_view what, std::string_view remedy) {
  if (contains(path, "${local_rank}") || ::access(path.c_str(), R_OK) == 0) return;
  const int error = errno;
  throw Error(concat("cannot open the ", what, ' ', path, ": ", error_text(error), ". ", remedy));
}

Program run_through(std::vector<std::string> argv, const std::vector<std::string>& words) {
  argv.insert(argv.end(), words.begin(), words.end());
  return {.executable = argv.front(), .argv = argv};
}

}  // namespace

Program resolve_program(ProgramKind kind, const std::vector<std::string>& words,
                        const Environment& environment) {
  const std::string& name = words.front();
  if (kind == ProgramKind::kExecutable) {
    return {.executable = find_executable(name, name, environment), .argv = words};
  }
  if (kind == ProgramKind::kModule)
    return run_through({find_python(environment), "-u", "-m"}, words);
  if (is_model(name)) {
    if (!asks_for_help(words)) require_readable(name, "model", "Check the path.");
    Program program = run_through({find_worker(environment).executable, "--errors-to-file"}, words);
    program.is_model = true;
    return program;
  }
  const bool is_command = !contains(name, "/") && search_path(name, environment);
  require_readable(name, "script",
                   is_command ? "To run the program of that name, add --no-python."
                              : "Check the path, or add -m if it is a module. A Hugging Face model "
                                "needs `pplaunch export` first.");
  return run_through({find_python(environment), "-u"}, words);
}

bool is_on_path(const std::string& name, const Environment& environment) {
  return search_path(name, environment).has_value();
}

bool asks_for_help(const std::vector<std::string>& words) {
  return words.size() == 2 && (words[1] == "--help" || words[1] == "-h");
}

}  // namespace pplaunch
