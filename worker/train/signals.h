// Signals that ask for a checkpoint at the next step boundary. One that is ignored stays ignored.
#pragma once

namespace pplaunch {

// SIGUSR1: save, and go on.
void catch_save_signal();
// Whether one has come since the last call.
bool take_save_signal();
// The launcher starts a worker with it blocked, so that an early one waits for the handler.
void unblock_save_signal();

// SIGTERM, SIGINT and SIGHUP: save, and stop.
void catch_stop_signals();
// The last one that came, or zero.
int stop_signal();

}  // namespace pplaunch
