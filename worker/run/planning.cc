#include "worker/run/planning.h"

#include <iostream>

#include "worker/graph/plan_table.h"

namespace pplaunch {
namespace {

std::vector<double> needs(const Setting& setting, const Bounds& bounds) {
  return stage_needs(setting.model.graph, setting.cuts, setting.shapes, bounds, setting.room);
}

}  // namespace

Bounds choose_bounds(const Options& options, const Setting& setting) {
  const Graph& graph = setting.model.graph;
  if (options.split_at.empty()) {
    return plan_stages(graph, setting.cuts, setting.shapes, setting.stages, setting.room);
  }
  Bounds bounds = split_at(graph, setting.cuts, options.split_at, setting.stages);
  check_split_fits(needs(setting, bounds), setting.room);
  return bounds;
}

void print_plan(const Options& options, const Setting& setting, const Bounds& bounds,
                const std::string& batches) {
  const Graph& graph = setting.model.graph;
  std::cout << options.model << ": " << setting.model.format << ", "
            << counted(std::ssize(graph.steps), "operator") << ", "
            << format_bytes(weight_bytes(graph, 0, graph.steps.size())) << " of weights\n"
            << batches << "\n\n"
            << plan_table(graph, setting.cuts, setting.shapes, bounds,
                          setting.room.training.has_value())
            << '\n';
  if (!setting.gpus.empty()) std::cout << gpu_table(setting.gpus, needs(setting, bounds)) << '\n';
  std::cout.flush();
}

void print_notes(const std::vector<std::string>& notes) {
  for (const std::string& note : notes) std::cerr << cat("pplaunch: note: ", note, ".\n");
}

}  // namespace pplaunch
