#include "worker/base/environment.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <limits>
#include <thread>

#include "worker/base/cgroup.h"
#include "worker/base/error.h"

namespace pplaunch {
namespace {

namespace fs = std::filesystem;

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

int number(const char* name, int least, int most, std::optional<int> fallback = std::nullopt) {
  const auto text = variable(name);
  if (!text && fallback) return *fallback;
  const auto value = text ? parse_integer(*text) : std::nullopt;
  if (!value || *value < least || *value > most) {
    throw InputError(name, " must be a number from ", least, " to ", most, ", but is ",
                     text.value_or("unset"), ". Start the worker with pplaunch or torchrun.");
  }
  return static_cast<int>(*value);
}

DeviceChoice device_choice() {
  const auto name = variable("PPLAUNCH_WORKER_DEVICE");
  if (!name) return DeviceChoice::kAuto;
  if (name == "cpu") return DeviceChoice::kCpu;
  if (name == "cuda") return DeviceChoice::kCuda;
  throw InputError("PPLAUNCH_WORKER_DEVICE must be cuda or cpu, but is ", *name, ".");
}

// In cores. Version 2 has "QUOTA PERIOD" in one file and version 1 a file for each; no quota reads
// "max" or -1.
double quota_of(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : kUnlimited;
}

double cgroup_quota(const fs::path& root) {
  double least = kUnlimited;
  for (const fs::path& group : cgroups(root, "cpu")) least = std::min(least, quota_of(group));
  return least;
}

}  // namespace

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? std::nullopt : std::optional<std::string>(value);
}

Environment Environment::read() {
  Environment job;
  job.device = device_choice();
  job.world_size = number("WORLD_SIZE", 1, 1 << 20, 1);
  job.local_rank = number("LOCAL_RANK", 0, 1 << 20, 0);
  job.is_restart = variable("TORCHELASTIC_RESTART_COUNT").value_or("0") != "0";
  if (job.world_size == 1) return job;
  job.rank = number("RANK", 0, job.world_size - 1);
  job.local_world_size = number("LOCAL_WORLD_SIZE", 1, job.world_size);
  if (!job.is_single_node()) job.node = number("GROUP_RANK", 0, job.world_size - 1);
  job.master_addr = variable("MASTER_ADDR").value_or("localhost");
  job.master_port = static_cast<uint16_t>(number("MASTER_PORT", 1, 65535));
  job.agent_hosts_store = variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  job.attempt = cat(variable("TORCHELASTIC_RUN_ID").value_or(""), '/', job.master_port, '/',
                    variable("TORCHELASTIC_RESTART_COUNT").value_or("0"));
  return job;
}

int usable_cores(const std::string& root) {
  cpu_set_t mask;
  const int allowed = ::sched_getaffinity(0, sizeof mask, &mask) == 0
                          ? CPU_COUNT(&mask)
                          : static_cast<int>(std::thread::hardware_concurrency());
  return static_cast<int>(std::max(1.0, std::min<double>(allowed, std::ceil(cgroup_quota(root)))));
}

}  // namespace pplaunch
