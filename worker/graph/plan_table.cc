#include "worker/graph/plan_table.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <numeric>

#include "worker/base/text.h"
#include "worker/graph/cost.h"

namespace pplaunch {
namespace {

// "first .. last", leaving out modules that merely contain the others.
std::string layers_in(const Graph& graph, size_t begin, size_t end) {
  std::vector<std::string> layers;
  for (size_t i = begin; i < end; ++i) {
    const std::string layer = layer_of(graph.steps[i].module);
    if (!layer.empty() && (layers.empty() || layers.back() != layer)) layers.push_back(layer);
  }
  const std::vector<std::string> all = layers;
  std::erase_if(layers, [&](const std::string& layer) {
    return std::ranges::any_of(all,
                               [&](const auto& other) { return other.starts_with(layer + "."); });
  });
  if (layers.empty()) {
    return begin == end ? "none" : cat("operators ", begin + 1, " .. ", end);
  }
  const auto label = [&](const std::string& layer) {
    const auto continues = [&](size_t outside, size_t inside) {
      return layer_of(graph.steps[outside].module) == layer &&
             layer_of(graph.steps[inside].module) == layer;
    };
    const bool partial = (begin > 0 && continues(begin - 1, begin)) ||
                         (end < graph.steps.size() && continues(end, end - 1));
    return partial ? layer + " (part)" : layer;
  };
  if (layers.size() == 1) return label(layers.front());
  return cat(label(layers.front()), " .. ", label(layers.back()));
}

// A value with no known size, such as a list, makes the figure a lower bound.
std::string traffic(const Graph& graph, const std::vector<ValueId>& values, const Shapes& shapes) {
  const bool partial = std::ranges::any_of(values, [&](ValueId id) {
    return graph.values[id].kind != Kind::kScalar && !shapes.values.at(id);
  });
  const double bytes = bytes_in(values, shapes);
  if (partial && bytes == 0) return "unknown";
  return cat(partial ? "over " : "", format_bytes(bytes));
}

}  // namespace

std::string plan_table(const Graph& graph, const Cuts& cuts, const Shapes& shapes,
                       const Bounds& bounds, bool with_backward) {
  const std::vector<double> costs = step_costs(graph, shapes, with_backward);
  const auto compute = [&](size_t begin, size_t end) {
    return std::accumulate(costs.data() + begin, costs.data() + end, 0.0);
  };
  std::ostringstream table;
  const auto row = [&](const auto& stage, const auto& weights, const auto& share, const auto& sends,
                       const auto& layers) {
    table << std::setw(7) << stage << std::setw(10) << weights << std::setw(9) << share
          << std::setw(14) << sends << "  " << layers << '\n';
  };
  row("stage", "weights", "compute", "sends", "layers");
  for (size_t stage = 0; stage + 1 < bounds.size(); ++stage) {
    const size_t begin = bounds[stage];
    const size_t end = bounds[stage + 1];
    const double share = compute(begin, end) / std::max(1.0, compute(0, costs.size()));
    row(stage, format_bytes(weight_bytes(graph, begin, end)), cat(std::lround(100 * share), "%"),
        bounds.size() == 2 ? "-" : traffic(graph, cuts.live(end), shapes),
        layers_in(graph, begin, end));
  }
  return table.str();
}

}  // namespace pplaunch
