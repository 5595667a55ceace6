#include "worker/train/signals.h"

#include <atomic>
#include <csignal>

namespace pplaunch {
namespace {

std::atomic<bool> save_asked = false;
std::atomic<int> stop_asked = 0;

void handle(int signal, void (*handler)(int)) {
  struct sigaction action{};
  ::sigaction(signal, nullptr, &action);
  if (action.sa_handler == SIG_IGN) return;
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  ::sigaction(signal, &action, nullptr);
}

}  // namespace

void catch_save_signal() {
  handle(SIGUSR1, [](int) { save_asked = true; });
}

bool take_save_signal() {
  return save_asked.exchange(false);
}

void unblock_save_signal() {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGUSR1);
  ::pthread_sigmask(SIG_UNBLOCK, &set, nullptr);
}

void catch_stop_signals() {
  for (const int signal : {SIGTERM, SIGINT, SIGHUP}) {
    handle(signal, [](int number) { stop_asked = number; });
  }
}

int stop_signal() {
  return stop_asked;
}

}  // namespace pplaunch
