#include "cli/flags/command_line.h"

#include <algorithm>

#include <CLI/CLI.hpp>

#include "cli/accelerate/refusals.h"
#include "cli/flags/completion.h"
#include "cli/flags/help.h"
#include "cli/options/names.h"
#include "system/error.h"
#include "system/text.h"

namespace pplaunch {
namespace {

constexpr std::string_view kAbout = "About";

constexpr Option kAnswers[] = {
    {.group = kAbout, .name = "help", .letter = 'h', .help = "Print the help"},
    {.group = kAbout, .name = "version", .help = "Print the version"},
};

constexpr Option kHelpAll{.group = kAbout,
                          .name = "help-all",
                          .help = "The same, with the options of torchrun and accelerate"};

[[noreturn]] void refuse_unknown(std::string_view flag, const Syntax& syntax,
                                 const std::vector<Option>& options) {
  const std::string name = with_dashes(flag.substr(flag.starts_with("--") ? 2 : 1));
  if (syntax.job_options) refuse_if_unsupported(name, flag);
  std::vector<std::string_view> names;
  names.reserve(options.size());
  for (const Option& option : options) names.push_back(option.name);
  const auto meant = nearest(name, names);
  throw Error(concat("unknown option ", flag, ". ",
                     meant ? concat("Did you mean --", *meant, '?') : "--help lists them.",
                     syntax.takes_words ? " A script's or model's own go after its name." : ""));
}

// Takes pplaunch's own arguments off the front of `arguments`, and respells them as "--name" and
// "value". CLI11 is never shown the rest, so no version of it can reinterpret the program's.
std::vector<std::string> take_flags(std::span<const std::string>& arguments, const Syntax& syntax,
                                    const std::vector<Option>& options) {
  const auto take = [&]() -> std::string_view {
    return std::exchange(arguments, arguments.subspan(1)).front();
  };
  std::vector<std::string> flags;
  while (!arguments.empty() && arguments.front().starts_with('-') && arguments.front() != "-") {
    const std::string_view argument = take();
    if (argument == "--") break;
    const bool is_long = argument.starts_with("--");
    const std::string_view flag = argument.substr(0, is_long ? argument.find('=') : 2);
    const Option* option = find_flag(flag, options);
    // One dash before a long name is a slip, even where the name starts with an option's letter.
    if (option == nullptr || (!is_long && find_flag(concat('-', argument), options) != nullptr)) {
      refuse_unknown(is_long ? flag : argument, syntax, options);
    }
    flags.push_back(concat("--", option->name));
    const std::string_view attached = argument.substr(flag.size());
    if (option->value_name.empty()) {
      if (!attached.empty())
        throw Error(concat(flag, " takes no value, but found ", argument, '.'));
    } else if (!attached.empty()) {
      flags.emplace_back(attached.substr(attached.starts_with('=') ? 1 : 0));
    } else if (!arguments.empty() && !arguments.front().starts_with("--")) {
      flags.emplace_back(take());
    } else {
      throw Error(concat(flag, " needs a value: ", flag, ' ', option->value_name));
    }
  }
  return flags;
}

std::map<std::string, std::string> parse_flags(std::vector<std::string> flags,
                                               std::vector<Option> options) {
  // CLI11 compares each new option with all others, which is slow for those of accelerate.
  std::erase_if(options, [&](const Option& option) {
    return std::ranges::count(flags, concat("--", option.name)) == 0;
  });
  CLI::App app;
  app.set_help_flag();
  for (const Option& option : options) {
    const std::string flag = concat("--", option.name);
    (option.value_name.empty() ? app.add_flag(flag) : app.add_option(flag))->take_last();
  }
  std::ranges::reverse(flags);  // As CLI11 wants them.
  try {
    app.parse(flags);
  } catch (const CLI::ParseError& error) {
    throw Error(error.what());
  }
  std::map<std::string, std::string> values;
  for (const Option& option : options) {
    const auto& given = app.get_option(concat("--", option.name))->results();
    if (given.empty()) continue;
    values.emplace(option.name, option.value_name.empty() ? "1" : given.back());
  }
  return values;
}

}  // namespace

std::vector<Option> options_of(const Syntax& syntax) {
  std::vector<Option> options;
  const auto add = [&](std::span<const Option> more) {
    options.insert(options.end(), more.begin(), more.end());
  };
  add(syntax.own_options);
  if (syntax.job_options) {
    add(all_options());
    add(alias_options());
  }
  add(kAnswers);
  if (syntax.job_options) options.insert(options.end() - 1, kHelpAll);
  return options;
}

const Option* find_flag(std::string_view flag, const std::vector<Option>& options) {
  const bool is_long = flag.starts_with("--");
  if (!is_long && (flag.size() != 2 || !flag.starts_with('-'))) return nullptr;
  const std::string name = with_dashes(flag.substr(2));
  const auto found = std::ranges::find_if(options, [&](const Option& each) {
    return is_long ? each.name == name : each.letter != 0 && each.letter == flag[1];
  });
  return found == options.end() ? nullptr : &*found;
}

CommandLine parse_command_line(std::span<const std::string> arguments, const Syntax& syntax) {
  const std::vector<Option> options = options_of(syntax);
  if (!arguments.empty() && arguments.front() == kCompleteFlag) {
    return {.answer = complete(arguments.subspan(1), syntax)};
  }
  CommandLine line{.flags = parse_flags(take_flags(arguments, syntax, options), options)};
  line.program.assign(arguments.begin(), arguments.end());
  if (line.flags.contains("help") || line.flags.contains("help-all")) {
    line.answer = help_text(syntax, line.flags.contains("help-all"));
  } else if (line.flags.contains("version")) {
    line.answer = "pplaunch " PPLAUNCH_VERSION "\n";
  } else if (!syntax.takes_words && !line.program.empty()) {
    throw Error(concat("expected only options, but found '", line.program.front(),
                       "'. --help lists them."));
  }
  return line;
}

}  // namespace pplaunch
