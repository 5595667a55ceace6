#include "agent/process/command.h"

#include <algorithm>
#include <cstring>

#include "system/text.h"

namespace pplaunch {

std::string pack(const Command& command) {
  std::string packed = concat(command.executable, '\0', command.blocked_signal, '\0');
  for (const int cpu : command.cpus) packed += concat(cpu, ' ');
  packed += concat('\0', command.argv.size());
  for (const auto* list : {&command.argv, &command.environment}) {
    for (const std::string& item : *list) packed.append(1, '\0').append(item);
  }
  return packed;
}

std::string_view for_fork_server(std::string_view packed) {
  return packed.substr(packed.find('\0', packed.find('\0') + 1) + 1);
}

UnpackedCommand::UnpackedCommand(std::string& packed) {
  std::size_t at = 0;
  const auto next = [&] {
    char* item = &packed[at];
    at += std::strlen(item) + 1;
    return item;
  };
  executable = next();
  blocked_signal = to_number<int>(next()).value();
  for (const std::string_view number : split(next(), ' ')) {
    if (!number.empty()) cpus.insert(to_number<int>(number).value());
  }
  argv.resize(to_number<std::size_t>(next()).value() + 1);
  std::generate(argv.begin(), argv.end() - 1, next);
  environment.reserve(std::ranges::count(packed, '\0'));
  while (at <= packed.size()) environment.push_back(next());
  environment.push_back(nullptr);
}

}  // namespace pplaunch
