#include "worker/graph/planner.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "worker/base/error.h"
#include "worker/graph/cost.h"

namespace pplaunch {
namespace {

// How much slower than necessary the slowest stage may be, for the sake of better cuts.
constexpr double kSlack = 1.02;
// How many more weights than necessary the largest stage may have, for the sake of speed. A stage
// with no more than kFewWeights bytes strains no machine, however unequal the shares are.
constexpr double kWeightSlack = 4.0 / 3;
constexpr double kFewWeights = 1e9;
// The search is quadratic in the number of cuts that it considers.
constexpr size_t kMostCandidates = 1500;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Candidate {
  size_t position = 0;
  double traffic = 0;
  double penalty = 0;
};

// Zero between layers. Inside one, it grows with the depth of the module that the cut runs through.
double depth_penalty(const std::string& before, const std::string& after) {
  const std::string layer = layer_of(before);
  if (layer != layer_of(after)) return 0;
  const auto left = split(before, '.');
  const auto right = split(after, '.');
  const auto shared = std::ranges::mismatch(left, right).in1 - left.begin();
  return 2 + 0.5 * static_cast<double>(shared - std::ranges::count(layer, '.') - 1);
}

// The allowed cuts, between the two ends of the graph.
std::vector<Candidate> candidates_of(const Graph& graph, const Cuts& cuts, const Shapes& shapes,
                                     size_t stages) {
  std::vector<Candidate> found;
  for (const size_t position : cuts.allowed()) {
    found.push_back({position, bytes_in(cuts.live(position), shapes)});
  }
  if (found.size() + 1 < stages) {
    throw InputError("this model can be cut into at most ", counted(std::ssize(found) + 1, "stage"),
                     ", but the job has ", stages, " ranks. Use --nproc-per-node ",
                     found.size() + 1, found.empty() ? "." : " or fewer.");
  }
  std::ranges::sort(found, {}, &Candidate::traffic);
  const double usual = found.empty() ? 1 : std::max(1.0, found[found.size() / 2].traffic);
  for (Candidate& cut : found) {
    const size_t at = cut.position;
    cut.penalty = depth_penalty(graph.steps[at - 1].module, graph.steps[at].module) +
                  0.5 * cut.traffic / usual + 0.01 * static_cast<double>(cuts.live(at).size());
  }
  std::ranges::sort(found, {}, &Candidate::position);

  // Of each run of neighbours keep the best, so that what remains still covers the whole graph.
  const size_t run = found.size() / std::max(kMostCandidates, 2 * stages) + 1;
  std::vector<Candidate> kept{{.position = 0}};
  for (size_t i = 0; i < found.size(); ++i) {
    if (i % run == 0) kept.push_back(found[i]);
    if (found[i].penalty < kept.back().penalty) kept.back() = found[i];
  }
  kept.push_back({.position = graph.steps.size()});
  return kept;
}

// A possible stage.
struct Span {
  float load = 0;  // its time, where the whole model's is 1
  float weights = 0;
  double bytes = 0;  // as stage_bytes
};

// spans[i][j - i] runs from candidate i to candidate j.
using Spans = std::vector<std::vector<Span>>;

Spans spans_between(const std::vector<Candidate>& candidates, const Graph& graph,
                    const Shapes& shapes, const Activations& activations) {
  const std::vector<double> costs = step_costs(graph, shapes, activations.is_training());
  const double all_compute = std::max(1.0, std::accumulate(costs.begin(), costs.end(), 0.0));
  Spans spans(candidates.size());
  for (size_t i = 0; i < candidates.size(); ++i) {
    WeightCounter weights(graph);
    double compute = 0;
    double peak = 0;
    size_t step = candidates[i].position;
    for (size_t j = i; j < candidates.size(); ++j) {
      for (; step < candidates[j].position; ++step) {
        compute += costs[step];
        peak = std::max(peak, activations.during(step));
        weights.add(graph.steps[step]);
      }
      const double copying = kFlopsPerSentByte * (candidates[i].traffic + candidates[j].traffic);
      spans[i].push_back({static_cast<float>((compute + copying) / all_compute),
                          static_cast<float>(weights.bytes()),
                          activations.with_state(weights.bytes()) + peak +
                              activations.queued(candidates[i].position, step)});
    }
  }
  return spans;
}

struct Path {
  double score = 0;
  std::vector<size_t> candidates;
};

// The way through the candidates, in exactly `stages` hops that fit the room, with the lowest
// score. That is infinite if there is none.
// `extend(score so far, the next stage, candidate that ends it)` gives the new score.
template <typename Extend>
Path best_path(const Spans& spans, size_t stages, const Room& room, Extend extend) {
  const size_t count = spans.size();
  std::vector<std::vector<size_t>> previous(stages, std::vector<size_t>(count));
  std::vector<double> scores(count, kInfinity);
  scores[0] = 0;
  for (size_t stage = 0; stage < stages; ++stage) {
    std::vector<double> next(count, kInfinity);
    for (size_t from = 0; from < count; ++from) {
      if (scores[from] == kInfinity) continue;
      for (size_t to = from + 1; to < count; ++to) {
        const Span& span = spans[from][to - from];
        if (!room.stages.empty() && span.bytes > room.stages[stage]) continue;
        const double score = extend(scores[from], span, to);
        if (score >= next[to]) continue;
        next[to] = score;
        previous[stage][to] = from;
      }
    }
    scores = std::move(next);
  }
  Path path{scores.back(), std::vector<size_t>(stages + 1, count - 1)};
  for (size_t stage = stages; stage-- > 0;) {
    path.candidates[stage] = previous[stage][path.candidates[stage + 1]];
  }
  return path;
}

// How few stages of at most `bytes` each can hold the model. Infinite if no number can.
double fewest_stages(const Spans& spans, double bytes) {
  std::vector<double> fewest(spans.size(), kInfinity);
  fewest[0] = 0;
  for (size_t from = 0; from < spans.size(); ++from) {
    for (size_t to = from + 1; to < spans.size(); ++to) {
      if (spans[from][to - from].bytes <= bytes)
        fewest[to] = std::min(fewest[to], fewest[from] + 1);
    }
  }
  return fewest.back();
}

// More stages make longer queues, which may call for more stages still.
std::string gpus_that_would_do(const std::vector<Candidate>& candidates, const Graph& graph,
                               const Cuts& cuts, const Shapes& shapes, const Room& room) {
  const std::string each = cat("with room for ", format_bytes(room.whole_gpu));
  for (size_t stages = 1;;) {
    const Activations activations(graph, cuts, shapes, stages, room.micro_batches, room.training);
    const double fewest =
        fewest_stages(spans_between(candidates, graph, shapes, activations), room.whole_gpu);
    if (fewest == kInfinity) {
      return cat("No number of GPUs ", each, " would do: a part that cannot be cut needs more");
    }
    if (static_cast<size_t>(fewest) <= stages) {
      return cat(counted(std::llround(fewest), "GPU"), " ", each,
                 " would do, with one rank on each");
    }
    stages = static_cast<size_t>(fewest);
  }
}

bool is_inside(const std::string& module, const std::string& outer) {
  return module == outer || module.starts_with(outer + ".");
}

std::string layer_names(const Graph& graph) {
  std::vector<std::string> layers;
  for (const Step& step : graph.steps) {
    std::string layer = layer_of(step.module);
    if (!layer.empty() && std::ranges::find(layers, layer) == layers.end()) {
      layers.push_back(std::move(layer));
    }
  }
  if (layers.empty()) return "This file names no modules: leave the option out.";
  return cat("Its layers are ", join_some(layers, 12), ".");
}

}  // namespace

Bounds plan_stages(const Graph& graph, const Cuts& cuts, const Shapes& shapes, size_t stages,
                   const Room& room) {
  const Activations activations(graph, cuts, shapes, stages, room.micro_batches, room.training);
  const size_t steps = graph.steps.size();
  if (stages == 1 &&
      (room.stages.empty() || stage_bytes(graph, activations, 0, steps) <= room.stages[0])) {
    return {0, steps};
  }
  const std::vector<Candidate> candidates = candidates_of(graph, cuts, shapes, stages);
  const Spans spans = spans_between(candidates, graph, shapes, activations);

  const auto largest = [](double score, const Span& span, size_t) {
    return std::max<double>(score, span.weights);
  };
  const double most_weights =
      std::max(kFewWeights, kWeightSlack * best_path(spans, stages, room, largest).score);
  if (most_weights == kInfinity) {
    throw DoesNotFit("the model does not fit: it needs ", format_bytes(spans[0].back().bytes),
                     " of GPU memory, with ", format_bytes(weight_bytes(graph, 0, steps)),
                     " of weights, and the job has room for ",
                     format_bytes(std::accumulate(room.stages.begin(), room.stages.end(), 0.0)),
                     " in ", counted(std::ssize(room.stages), "stage"), ".\n",
                     gpus_that_would_do(candidates, graph, cuts, shapes, room),
                     ". Or free some memory, or pass --device cpu.");
  }
  const auto slowest = [&](double score, const Span& span, size_t) {
    return span.weights > most_weights ? kInfinity : std::max<double>(score, span.load);
  };
  const double most_load = kSlack * best_path(spans, stages, room, slowest).score;
  const auto awkwardness = [&](double score, const Span& span, size_t end) {
    if (span.weights > most_weights || span.load > most_load) return kInfinity;
    const double relative = span.load * static_cast<double>(stages);
    return score + candidates[end].penalty + relative * relative;
  };

  Bounds bounds;
  for (const size_t index : best_path(spans, stages, room, awkwardness).candidates) {
    bounds.push_back(candidates[index].position);
  }
  return bounds;
}

Bounds split_at(const Graph& graph, const Cuts& cuts, const std::vector<std::string>& modules,
                size_t stages) {
  Bounds bounds{0, graph.steps.size()};
  for (const std::string& module : modules) {
    const auto first = std::ranges::find_if(
        graph.steps, [&](const Step& step) { return is_inside(step.module, module); });
    if (first == graph.steps.end()) {
      throw InputError("--split-at: the model runs no module named ", module, ". ",
                       layer_names(graph));
    }
    const auto position = static_cast<size_t>(first - graph.steps.begin());
    if (std::ranges::find(bounds, position) != bounds.end()) {
      throw InputError("--split-at: a stage already starts where ", module,
                       " does, so one would be empty. Name a later module.");
    }
    if (!cuts.obstacle(position).empty()) {
      throw InputError("--split-at: cannot cut before ", module, ": ", cuts.obstacle(position),
                       ". Name another module, or leave the option out.");
    }
    bounds.push_back(position);
  }
  if (modules.size() + 1 != stages) {
    throw InputError("--split-at makes ", modules.size() + 1, " stages, but the job has ",
                     counted(static_cast<int64_t>(stages), "rank"), ". Use --nproc-per-node ",
                     modules.size() + 1, ", or name one module for each rank after the first.");
  }
  std::ranges::sort(bounds);
  return bounds;
}

std::vector<double> stage_needs(const Graph& graph, const Cuts& cuts, const Shapes& shapes,
                                const Bounds& bounds, const Room& room) {
  const Activations activations(graph, cuts, shapes, bounds.size() - 1, room.micro_batches,
                                room.training);
  std::vector<double> needs;
  for (size_t stage = 0; stage + 1 < bounds.size(); ++stage) {
    needs.push_back(stage_bytes(graph, activations, bounds[stage], bounds[stage + 1]));
  }
  return needs;
}

void check_split_fits(const std::vector<double>& needs, const Room& room) {
  for (size_t stage = 0; stage < room.stages.size(); ++stage) {
    if (needs.at(stage) <= room.stages[stage]) continue;
    throw DoesNotFit("--split-at: stage ", stage, " needs ", format_bytes(needs[stage]),
                     " of GPU memory, but has ", format_bytes(room.stages[stage]),
                     ". Move its ends, or leave the option out.");
  }
}

std::string layer_of(const std::string& module) {
  std::string layer;
  for (const std::string& part : split(module, '.')) {
    layer = dotted(layer, part);
    if (is_number(part)) break;
  }
  return layer;
}

}  // namespace pplaunch
