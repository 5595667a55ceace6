// Hands the work to the Python package, which also checks the options' values.
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "cli/commands/commands.h"
#include "cli/flags/command_line.h"
#include "cli/flags/completion.h"
#include "cli/job/executables.h"
#include "system/error.h"
#include "system/fd.h"
#include "system/text.h"

namespace pplaunch {
namespace {

constexpr std::string_view kUsage =
    R"(Makes a file that pplaunch runs as a pipeline, and checks it against the model.

Usage:
  pplaunch export SOURCE -o FILE [options]

SOURCE is one of:
  openai-community/gpt2    a name on the Hugging Face hub
  ./my-model               a folder that save_pretrained() wrote
  model.py:build           a function that returns a module and example inputs
)";

constexpr std::string_view kGroup = "Options";

constexpr Option kOptions[] = {
    {.group = kGroup,
     .name = "output",
     .letter = 'o',
     .value_name = "FILE",
     .help = "The file to write, such as model.pt2"},
    {.group = kGroup,
     .name = "task",
     .value_name = "TASK",
     .default_value = "forward",
     .help = "forward, generate or train",
     .choices = "forward generate train"},
    {.group = kGroup,
     .name = "dtype",
     .value_name = "TYPE",
     .help = "float32, bfloat16 or float16, in place of the model's own",
     .choices = "float32 bfloat16 float16"},
    {.group = kGroup,
     .name = "weights",
     .value_name = "FILE",
     .help = "A state_dict or safetensors file, in place of the model's own"},
    {.group = kGroup,
     .name = "inputs",
     .value_name = "NAME,...",
     .help = "The inputs that the file takes, such as input_ids,labels"},
    {.group = kGroup, .name = "no-dropout", .help = "Train without dropout"},
    {.group = kGroup, .name = "verbose", .help = "Show torch's messages, and a failure's stack"},
};

// Its first argument is the folder above pplaunch's own. The package that was installed or checked
// out there matches this binary, and serves a Python that has none. The current folder, which -c
// puts on the path, must not shadow imports.
constexpr std::string_view kBootstrap = R"py(import sys
if sys.path[0] == "": del sys.path[0]
if sys.version_info < (3, 10):
    sys.stderr.write("pplaunch: export needs Python 3.10 or later, and %s is older. "
                     "Name another in PYTHON_EXEC.\n" % sys.executable)
    sys.exit(2)
import importlib.util, pathlib, runpy
prefix = pathlib.Path(sys.argv.pop(1))
for path in [*prefix.glob("lib/python3*/site-packages/pplaunch/__init__.py"),
             *prefix.parent.glob("worker/python/pplaunch/__init__.py")][:1]:
    spec = importlib.util.spec_from_file_location("pplaunch", path)
    sys.modules["pplaunch"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["pplaunch"])
if importlib.util.find_spec("pplaunch") is None:
    sys.stderr.write(f"pplaunch: export needs pplaunch's Python package, which {sys.executable} "
                     "lacks. Run `pip install 'pplaunch[export]'` there.\n")
    sys.exit(2)
runpy.run_module("pplaunch._export", run_name="__main__")
)py";

// Here options may follow the source, whereas the parser stops at the first word.
std::vector<std::string> take_sources(std::vector<std::string>& arguments, const Syntax& syntax) {
  const std::vector<Option> options = options_of(syntax);
  const bool is_completing = !arguments.empty() && arguments.front() == kCompleteFlag;
  std::vector<std::string> sources;
  std::vector<std::string> rest;
  bool is_value = false;
  for (const std::string& argument : arguments) {
    const bool is_unfinished = is_completing && &argument == &arguments.back();
    const bool is_source = !is_value && !argument.starts_with('-') && !is_unfinished;
    (is_source ? sources : rest).push_back(argument);
    const Option* option = is_value ? nullptr : find_flag(argument, options);
    is_value = option != nullptr && !option->value_name.empty();
  }
  arguments = std::move(rest);
  return sources;
}

}  // namespace

int run_export(const Invocation& invocation) {
  std::vector<std::string> flags(invocation.arguments.begin(), invocation.arguments.end());
  Syntax syntax{.usage = kUsage, .own_options = kOptions};
  const std::vector<std::string> sources = take_sources(flags, syntax);
  // So that the shell offers files as the source.
  syntax.takes_words = sources.empty() && !flags.empty() && flags.front() == kCompleteFlag;
  const CommandLine line = parse_command_line(flags, syntax);
  if (!line.answer.empty()) return print(line.answer);
  if (sources.size() != 1 || !line.flags.contains("output")) {
    throw Error(concat(sources.size() > 1 ? concat("found ", join(sources, " and "), ", but ") : "",
                       "export takes one source and an output, as in `pplaunch export ",
                       "openai-community/gpt2 -o gpt2.pt2`. --help says more."));
  }

  const std::string python = find_python(invocation.environment);
  std::vector<std::string> words{python, "-c", std::string(kBootstrap), own_folder().parent_path(),
                                 sources.front()};
  for (const Option& option : kOptions) {
    const auto given = line.flags.find(std::string(option.name));
    if (given == line.flags.end()) continue;
    words.push_back(
        concat("--", option.name, option.value_name.empty() ? "" : concat('=', given->second)));
  }
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  ::execv(python.c_str(), argv.data());
  const int error = errno;
  throw Error(concat("cannot run ", python, ": ", error_text(error), '.'), kExitCannotRun);
}

}  // namespace pplaunch
