#include "worker/generate/layout.h"

#include <algorithm>

namespace pplaunch {
namespace {

// For micro-batches whose size is automatic. Beyond so many rows, a token gets little cheaper.
constexpr int64_t kMostRows = 32;
// All caches together may take as much as the weights do, or else this.
constexpr double kLeastCacheBytes = 1e9;

int64_t divide_up(int64_t count, int64_t parts) {
  return (count + parts - 1) / parts;
}

// Attention turns a mask of booleans into one of numbers, which is no value of the graph.
double bytes_of_mask_copy(const Step& step, const Shapes& shapes) {
  if (step.op != "aten::scaled_dot_product_attention") return 0;
  const DType* boolean = dtype_from_safetensors("BOOL");
  for (const ValueId id : step.inputs) {
    const std::optional<Shape>& shape = shapes.values.at(id);
    if (shape && shape->dtype == boolean) return shape->elements() * sizeof(float);
  }
  return 0;
}

// The most that a run can ask of the model.
struct Demand {
  int64_t prompts = 0;
  int64_t longest_prompt = 0;
  int64_t longest = 0;  // with its text
};

class Planner {
 public:
  Planner(const Options& options, const Model& model, const Decoder& decoder, Demand demand,
          size_t stages, const Gpus& gpus)
      : options_(options),
        model_(model),
        decoder_(decoder),
        demand_(demand),
        stages_(stages),
        gpus_(gpus) {}

  // Where their size is ours to choose, halves the micro-batches until the stages fit their GPUs.
  Layout plan() const {
    for (int64_t most_rows = rows_that_memory_allows();;) {
      const Lanes lanes = lanes_of(most_rows);
      try {
        return {lanes, cut(lanes)};
      } catch (const DoesNotFit& error) {
        if (lanes.rows == 1 || options_.micro_batches) {
          throw DoesNotFit(error.what(), " The caches would need less with ",
                           lanes.rows == 1 ? "" : "more --micro-batches or ",
                           "fewer --max-new-tokens.");
        }
        most_rows = lanes.rows / 2;
      }
    }
  }

 private:
  int64_t most_lanes() const { return stages_ == 1 ? 1 : most_in_flight(stages_); }

  int64_t rows_that_memory_allows() const {
    double bytes = 1;  // of one row in every lane
    for (const Resident& cache : decoder_.residents(most_lanes() * demand_.longest)) {
      bytes += cache.bytes;
    }
    const Graph& graph = model_.graph;
    const double allowed = std::max(kLeastCacheBytes, weight_bytes(graph, 0, graph.steps.size()));
    return static_cast<int64_t>(std::clamp<double>(allowed / bytes, 1, kMostRows));
  }

  // Each turn reads all the weights, so there are no more micro-batches than keep the stages busy.
  Lanes lanes_of(int64_t most_rows) const {
    const int64_t automatic =
        std::max(static_cast<int64_t>(stages_), divide_up(demand_.prompts, most_rows));
    const int64_t pieces = std::min(demand_.prompts, options_.micro_batches.value_or(automatic));
    return {std::min(pieces, most_lanes()), divide_up(demand_.prompts, pieces)};
  }

  Shapes shapes_of(int64_t rows, int64_t past, int64_t length) const {
    Shapes shapes = model_.infer(model_, decoder_.arguments(rows, past, length));
    if (shapes.rejection.empty()) return shapes;
    throw InputError(options_.model, " cannot continue ", counted(rows, "prompt"), " of ",
                     counted(past + length, "token"), ": ", shapes.rejection,
                     ". Export the model again.");
  }

  // The most that the tensors of a turn that reads prompts take, with those waiting for theirs.
  double bytes_to_read_prompts(const Lanes& lanes) const {
    const int64_t length = std::min(demand_.longest_prompt, kMostPromptTokens);
    const int64_t rows = std::min(lanes.rows, divide_up(kMostPromptTokens, length));
    const Graph& graph = model_.graph;
    const Cuts cuts(graph, decoder_.residents());
    const Shapes shapes = shapes_of(rows, demand_.longest_prompt - length, length);
    const Activations activations(graph, cuts, shapes, stages_, lanes.count);
    double peak = 0;
    double queued = 0;
    for (size_t step = 0; step < graph.steps.size(); ++step) {
      peak =
          std::max(peak, activations.during(step) + bytes_of_mask_copy(graph.steps[step], shapes));
      if (cuts.obstacle(step).empty()) queued = std::max(queued, activations.queued(step, step));
    }
    return peak + queued;
  }

  Bounds cut(const Lanes& lanes) const {
    const Cuts cuts(model_.graph, decoder_.residents(lanes.count * lanes.rows * demand_.longest));
    const int64_t halfway = (demand_.longest_prompt + demand_.longest - 1) / 2;
    const Shapes shapes = shapes_of(lanes.rows, halfway, 1);
    Setting setting{model_, cuts, shapes, stages_, gpus_, room_on(gpus_)};
    setting.room.micro_batches = lanes.count;
    if (!gpus_.empty()) {
      const double reserved = bytes_to_read_prompts(lanes);
      for (double& bytes : setting.room.stages) bytes = std::max(0.0, bytes - reserved);
      setting.room.whole_gpu = std::max(0.0, setting.room.whole_gpu - reserved);
    }
    Bounds bounds = choose_bounds(options_, setting);
    if (options_.plan_only) {
      print_plan(
          options_, setting, bounds,
          cat(counted(demand_.prompts, "prompt"), ", in ", counted(lanes.count, "micro-batch"),
              " of up to ", lanes.rows, " at a time; caches of up to ",
              format_bytes(cuts.resident_bytes(0, bounds.back()))));
    }
    return bounds;
  }

  const Options& options_;
  const Model& model_;
  const Decoder& decoder_;
  Demand demand_;
  size_t stages_;
  const Gpus& gpus_;
};

}  // namespace

Layout lay_out(const Options& options, const Model& model, const Decoder& decoder,
               const std::vector<Tokens>& prompts, size_t stages, const Gpus& gpus) {
  const int64_t longest = std::ssize(*std::ranges::max_element(prompts, {}, &Tokens::size));
  // The last token of a text is never fed to the model.
  const int64_t growth = std::min(options.generation.max_new_tokens - 1, decoder.context - longest);
  const Demand demand{std::ssize(prompts), longest, longest + growth};
  return Planner(options, model, decoder, demand, stages, gpus).plan();
}

}  // namespace pplaunch
