#include "worker/run/inference.h"

#include <iostream>

#include "worker/base/error.h"
#include "worker/data/inputs.h"
#include "worker/data/outputs.h"
#include "worker/run/executor.h"
#include "worker/run/inference_stage.h"
#include "worker/run/phases.h"
#include "worker/run/planning.h"
#include "worker/run/progress.h"

namespace pplaunch {
namespace {

std::string describe_batching(const Graph& graph, const Batching& batching) {
  if (batching.rows == 0) return "1 micro-batch";
  const int64_t largest = batching.at(0).padded_rows;
  const bool even = batching.at(batching.count - 1).padded_rows == largest;
  std::vector<std::string> whole;
  for (size_t i = 0; batching.count > 1 && i < graph.inputs.size(); ++i) {
    if (!batching.split[i] && graph.inputs[i].type == Input::Type::kTensor &&
        !graph.inputs[i].has_default) {
      whole.push_back(graph.inputs[i].name);
    }
  }
  return cat(counted(batching.rows, "row"), " in ", counted(batching.count, "micro-batch"), " of ",
             even ? "" : "up to ", largest, whole.empty() ? "" : "; not split: ", join_some(whole));
}

// The last stage's results for one micro-batch, less the rows that were padding.
std::vector<OutputPiece> pieces_of(const Stack& named, const Batching& batching, int64_t index) {
  const MicroBatch batch = batching.at(index);
  std::vector<OutputPiece> pieces;
  for (size_t i = 0; i + 1 < named.size(); i += 2) {
    const std::string& name = named[i].toStringRef();
    at::Tensor tensor = named[i + 1].toTensor().cpu();
    const auto axis = batching.axis_of(name);
    if (axis && batch.padded_rows != batch.rows) {
      const auto dim = static_cast<int64_t>(*axis);
      tensor =
          tensor.narrow(dim, 0, tensor.size(dim) / batch.padded_rows * batch.rows).contiguous();
    }
    pieces.push_back({name, shape_of(tensor), bytes_of(tensor, tensor.nbytes()), axis});
  }
  return pieces;
}

// Rank 0's two ends of the pipeline.
struct Stream {
  Inputs inputs;
  Batching batching;
  Outputs& outputs;
  std::optional<Progress> progress;
  int64_t done = 0;
};

class Inference final : public Work {
 public:
  // `stream` is null on every rank but the first.
  Inference(const Model& model, const Cuts& cuts, const Bounds& bounds, size_t index,
            Stream* stream)
      : stage_(model, cuts, bounds, index), stream_(stream) {}

  Stack feed(int64_t micro_batch) override {
    return stream_->inputs.slice(stage_.in(), stream_->batching.split,
                                 stream_->batching.at(micro_batch));
  }

  Stack forward(int64_t /*micro_batch*/, Stack values, const BetweenSteps& between_steps) override {
    return stage_.run(std::move(values), between_steps);
  }

  void collect(int64_t micro_batch, Stack results) override {
    stream_->outputs.add(pieces_of(results, stream_->batching, micro_batch));
    stream_->progress->show(++stream_->done);
  }

  void tick() override {
    if (stream_ != nullptr) stream_->progress->show(stream_->done);
  }

 private:
  InferenceStage stage_;
  Stream* stream_;
};

Room room_for(const Gpus& gpus, int64_t micro_batches) {
  Room room = room_on(gpus);
  room.micro_batches = micro_batches;
  return room;
}

// Where their size is ours to choose, halves the micro-batches until the stages fit their GPUs.
std::pair<Batching, Bounds> divide_and_cut(const Options& options, const Model& model,
                                           const Cuts& cuts, const Gpus& gpus,
                                           BatchingRequest request) {
  const auto infer = [&](const Arguments& arguments) { return model.infer(model, arguments); };
  while (true) {
    const Batching batching = plan_batching(model.graph, infer, request);
    try {
      return {batching, choose_bounds(options, {model, cuts, batching.shapes, request.stages, gpus,
                                                room_for(gpus, batching.count)})};
    } catch (const DoesNotFit& error) {
      const int64_t rows = std::min(batching.at(0).padded_rows, request.most_rows);
      if (rows <= 1) throw;
      if (request.count) throw InputError(error.what(), " More --micro-batches would need less.");
      request.most_rows = rows / 2;
    }
  }
}

// Checks everything that can be checked, plans, and fills `stream`. Empty for --plan.
std::optional<Inference> prepare(Rank& rank, Outputs& outputs, std::optional<Stream>& stream) {
  const Options& options = rank.options;
  const Gpus gpus = rank.device.gather(rank.ring());
  const Model model = load_model(options.model, rank.device.torch());
  if (model.manifest.task == "generate") {
    throw InputError(options.model, " was exported for generation, and needs something to ",
                     "continue. Pass --prompt TEXT or --prompts FILE.");
  }
  const Graph& graph = model.graph;
  const Cuts cuts(graph);
  if (options.plan_only && !options.input && !model.example) {
    const Shapes unknown{.values = std::vector<std::optional<Shape>>(graph.values.size())};
    const Setting setting{model, cuts, unknown, rank.stages(), gpus, room_for(gpus, 1)};
    print_plan(options, setting, choose_bounds(options, setting),
               "planned by weights alone: add --input for the plan that a run would use");
    return std::nullopt;
  }

  Inputs inputs(model, options.input);
  BatchingRequest request{inputs.arguments(), model.example_shapes, options.micro_batches,
                          rank.stages()};
  if (cuts.state()) request.state = graph.values[*cuts.state()].name;
  auto [batching, bounds] = divide_and_cut(options, model, cuts, gpus, request);
  print_notes(model.notes);
  print_notes(batching.notes);
  if (model.example_is_made_up && !options.input && !options.plan_only) {
    print_notes({"a traced file keeps only its example's shapes, so the input is all ones"});
  }
  if (options.plan_only || (!options.input && !options.output)) {
    print_plan(options,
               {model, cuts, batching.shapes, rank.stages(), gpus, room_for(gpus, batching.count)},
               bounds, describe_batching(graph, batching));
  }
  if (options.plan_only) return std::nullopt;
  send_plan(rank, model, {bounds, gpus});
  stream.emplace(std::move(inputs), std::move(batching), outputs);
  return Inference(model, cuts, bounds, 0, &*stream);
}

void print_summary(const Rank& rank, const std::vector<StoredTensor>& outputs, int64_t rows,
                   double seconds) {
  for (const StoredTensor& output : outputs)
    std::cout << output.name << ": " << output.shape.text() << '\n';
  std::cout << (rows > 0 ? counted(rows, "row") : "1 run") << " on "
            << counted(rank.job.world_size, "stage") << " in " << format_number(seconds) << " s, "
            << format_number(static_cast<double>(std::max<int64_t>(rows, 1)) / seconds)
            << (rows > 0 ? " rows/s\n" : " runs/s\n");
  if (rank.options.output) std::cout << "wrote " << *rank.options.output << '\n';
  if (rank.options.input && !rank.options.output)
    print_notes({"the outputs were not kept: add --output FILE"});
}

void lead(Rank& rank) {
  Outputs outputs(rank.options.plan_only ? std::nullopt : rank.options.output);
  std::optional<Stream> stream;
  std::optional<Inference> work = prepare(rank, outputs, stream);
  if (!work) return end_run(rank);
  await_stages(rank);
  const int64_t count = stream->batching.count;
  stream->progress.emplace(count);
  Executor(rank, *work).run({Order::kForwardOnly, rank.job.world_size, count, 0});
  const double seconds = stream->progress->seconds();
  stream->progress.reset();
  const std::vector<StoredTensor> written = outputs.finish();
  end_run(rank);
  print_summary(rank, written, stream->batching.rows, seconds);
}

void follow(Rank& rank) {
  Inference work = [&] {
    const auto [model, plan] = receive_plan(rank);
    return Inference(model, Cuts(model.graph), plan.bounds, rank.index(), nullptr);
  }();
  await_stages(rank);
  pass_end(rank, Executor(rank, work).follow());
}

}  // namespace

void infer(Rank& rank) {
  rank.leads() ? lead(rank) : follow(rank);
}

}  // namespace pplaunch
