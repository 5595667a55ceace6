// pplaunch-worker: one rank of a pipeline. It learns its place from torchrun's variables, so it
// runs under pplaunch, under torchrun, or alone as a pipeline of one.
#include <unistd.h>

#include <csignal>
#include <future>
#include <iostream>
#include <optional>

#include <ATen/Parallel.h>
#include <c10/core/InferenceMode.h>

#include "worker/base/allocator.h"
#include "worker/base/error.h"
#include "worker/base/tensor.h"
#include "worker/data/atomic_file.h"
#include "worker/generate/generation.h"
#include "worker/run/failure.h"
#include "worker/run/inference.h"
#include "worker/run/phases.h"
#include "worker/train/signals.h"
#include "worker/train/training.h"

namespace pplaunch {
namespace {

constexpr std::chrono::seconds kTimeToClose{5};

void share_cores(const Environment& job) {
  if (variable("OMP_NUM_THREADS")) return;
  at::set_num_threads(std::max(1, usable_cores() / job.local_world_size));
}

// Returns the exit status.
int run(const std::vector<std::string>& arguments, std::optional<Rank>& owner) {
  const Options options = parse_options(arguments);
  const Environment job = Environment::read();
  if (options.help) {
    if (job.rank == 0) std::cout << options_help();
    return 0;
  }
  if (options.task == Task::kTraining) catch_save_signal();
  unblock_save_signal();
  pool_tensor_memory();
  Rank& rank = owner.emplace(options, job);
  share_cores(job);
  // A path that cannot be written should fail now, not after the run.
  if (rank.leads() && options.trace) const AtomicFile probe(*options.trace, "trace");
  if (!rank.leads()) rank.device.answer(*rank.ring());
  if (!rank.leads() && options.plan_only) {
    pass_end(rank, rank.ring()->receive());
  } else if (options.task == Task::kTraining) {
    if (const int signal = train(rank)) return 128 + signal;
  } else {
    const c10::InferenceMode inference;
    options.task == Task::kGeneration ? generate(rank) : infer(rank);
  }
  return 0;
}

[[noreturn]] void leave(std::optional<Rank>& rank, int status) {
  std::cout.flush();
  std::future<void> closed;
  if (rank && rank->device.is_gpu()) {
    // Closing the rings aborts their communicators, which ends their kernels. The outcome is
    // settled, so neither a launcher that has lost a neighbour meanwhile nor a stuck NCCL may
    // change it.
    std::signal(SIGTERM, SIG_IGN);
    closed = std::async(std::launch::async, [&] { rank->close(); });
    closed.wait_for(kTimeToClose);
  }
  // Unregistering LibTorch's thousands of operators would take longer than a small run.
  ::_exit(status);
}

}  // namespace
}  // namespace pplaunch

int main(int argc, char** argv) {
  // A file size limit should be an error with a message, like a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  const bool launcher_prints = argc > 1 && std::string_view(argv[1]) == "--errors-to-file";
  // Its rings stay open until a failure has been reported. Otherwise the neighbours could fail
  // first, and the launcher stop this rank before it has said why.
  std::optional<pplaunch::Rank> rank;
  int status = 0;
  try {
    status = pplaunch::run({argv + (launcher_prints ? 2 : 1), argv + argc}, rank);
  } catch (const std::bad_alloc& error) {
    status = pplaunch::report_failure(error, "out of memory. Use more --micro-batches.",
                                      launcher_prints);
  } catch (const pplaunch::Error& error) {
    status = pplaunch::report_failure(error, error.what(), launcher_prints);
  } catch (const std::exception& error) {
    status = pplaunch::report_failure(error, pplaunch::plain_message(error), launcher_prints);
  }
  pplaunch::leave(rank, status);
}
