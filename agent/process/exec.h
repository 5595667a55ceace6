// Starts a packed command as the guardian's child.
#pragma once

#include <sys/types.h>

#include <functional>
#include <span>
#include <string>

namespace pplaunch {

// The child leads a session, has `descriptors` as 0, 1, 2 and so on, and dies with its parent.
// Returns its pid, or -1. If the fork fails, or in the child the exec, `on_error` gets the error
// number there, and returns the status that a shell would give.
pid_t fork_and_exec(std::string& packed, std::span<const int> descriptors,
                    const std::function<int(int)>& on_error);

}  // namespace pplaunch
