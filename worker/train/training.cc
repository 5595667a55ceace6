#include "worker/train/training.h"

#include <iostream>

#include "worker/base/error.h"
#include "worker/data/atomic_file.h"
#include "worker/data/inputs.h"
#include "worker/run/phases.h"
#include "worker/run/planning.h"
#include "worker/train/leader.h"
#include "worker/train/passes.h"
#include "worker/train/signals.h"
#include "worker/train/trainable.h"
#include "worker/train/weight_files.h"

namespace pplaunch {
namespace {

class Trainer {
 public:
  // `leader` and `feed` are null on every rank but the first.
  Trainer(Rank& rank, Model model, const Plan& plan, Leader* leader, Passes::Feed feed)
      : rank_(rank), leader_(leader), settings_(Settings::from_text(plan.details)) {
    const std::string& dir = settings_.checkpoint_dir;
    rank.open_back(plan.gpus);
    if (!dir.empty()) check_shared(dir, settings_.token, rank.index());
    const Cuts cuts(model.graph);
    variables_.emplace(model, cuts, plan.bounds, rank, settings_);
    if (settings_.done > 0) restore(*variables_, checkpoint_path(dir, settings_.done));
    passes_.emplace(model, cuts, plan.bounds, rank.index(), settings_, *variables_,
                    std::move(feed));
  }

  const Variables& variables() const { return *variables_; }

  // As train().
  int run() {
    if (!settings_.checkpoint_dir.empty()) catch_stop_signals();
    await_stages(rank_);
    if (leader_ != nullptr) leader_->start();
    const Schedule schedule(settings_.schedule, rank_.job.world_size, settings_.micro_batches,
                            rank_.job.rank);
    Executor executor(rank_, *passes_);
    for (int64_t step = settings_.done + 1; step <= settings_.steps; ++step) {
      rank_.trace.begin_step(step);
      passes_->begin_step(step);
      executor.run(schedule);
      const Verdict verdict = agree(step);
      timed("update", [&] { variables_->update(verdict.gradient_scale); });
      if (verdict.save) timed("checkpoint", [&] { save(step); });
      if (verdict.stop_signal != 0) return verdict.stop_signal;
    }
    return 0;
  }

 private:
  void timed(std::string_view name, const std::function<void()>& action) {
    const int64_t start = Trace::now();
    action();
    if (rank_.trace.is_on()) rank_.device.wait();
    rank_.trace.add(name, start);
  }

  Verdict agree(int64_t step) {
    double squares = 0;
    timed("sum gradients", [&] { squares = variables_->sum_gradients(); });
    const auto tally = gather<Tally>(rank_.ring(), rank_.leads(), [&](Tally& so_far) {
      so_far.squares += squares;
      if (take_save_signal()) so_far.save = true;
      if (stop_signal() != 0) so_far.stop_signal = stop_signal();
    });
    const Verdict verdict = leader_ != nullptr ? leader_->judge(step, passes_->loss(), tally)
                                               : from_message<Verdict>(rank_.ring()->receive());
    if (!rank_.is_last()) rank_.ring()->send(to_message(verdict));
    return verdict;
  }

  // A failure goes to rank 0, which clears away what the others wrote.
  void save(int64_t step) {
    Part part;
    std::string failure;
    try {
      part = save_part(*variables_,
                       checkpoint_path(settings_.checkpoint_dir, step) / part_name(rank_.index()));
    } catch (const Error& error) {
      failure = error.what();
    }
    auto receipts = gather<Receipts>(rank_.ring(), rank_.leads(), [&](Receipts& so_far) {
      so_far.parts.push_back(part);
      if (so_far.failure.empty()) so_far.failure = failure;
    });
    if (leader_ != nullptr) leader_->record(std::move(receipts));
  }

  Rank& rank_;
  Leader* leader_;
  Settings settings_;
  std::optional<Variables> variables_;
  std::optional<Passes> passes_;
};

std::string describe(const Batching& step) {
  const int64_t largest = step.at(0).rows;
  return cat("each step has ", counted(step.rows, "row"), ", in ",
             counted(step.count, "micro-batch"), " of ",
             step.rows % step.count == 0 ? "" : "up to ", largest);
}

Room room_for(const Options& options, const Gpus& gpus, const Batching& step) {
  Room room = room_on(gpus);
  room.micro_batches = step.count;
  room.training = {.weight_copies = options.training.optimizer == Optimizer::kAdamW ? 4 : 2,
                   .holds_all = options.training.schedule == Order::kGpipe};
  return room;
}

// Where their size is ours to choose, halves the micro-batches until the stages fit their GPUs.
std::pair<Batches, Bounds> divide_and_cut(const Rank& rank, const Model& model, const Gpus& gpus,
                                          const Inputs& inputs, const std::string& mixes_rows) {
  const Options& options = rank.options;
  const Cuts cuts(model.graph);
  const auto infer = [&](const Arguments& arguments) { return model.infer(model, arguments); };
  BatchingRequest request{inputs.arguments(), model.example_shapes, options.micro_batches,
                          rank.stages()};
  while (true) {
    const Batches batches =
        plan_batches(model.graph, infer, request, options.training.batch_size, mixes_rows);
    const Batching& step = batches.step;
    const Setting setting{model,         cuts, step.shapes,
                          rank.stages(), gpus, room_for(options, gpus, step)};
    try {
      const Bounds bounds = choose_bounds(options, setting);
      print_notes(model.notes);
      print_notes(step.notes);
      if (options.plan_only) print_plan(options, setting, bounds, describe(step));
      return {batches, bounds};
    } catch (const DoesNotFit& error) {
      const int64_t rows = std::min(step.at(0).rows, request.most_rows);
      if (rows <= 1) throw;
      if (request.count || !mixes_rows.empty())
        throw InputError(error.what(), " More --micro-batches would need less.");
      request.most_rows = rows / 2;
    }
  }
}

int lead(Rank& rank) {
  const Options& options = rank.options;
  const Gpus gpus = rank.device.gather(rank.ring());
  Model model = load_model(options.model, rank.device.torch());
  check_trainable(model, options.model);
  const std::string mixes_rows = how_rows_mix(model);
  keep_only_loss(model);
  const Inputs inputs(model, options.input);
  auto [batches, bounds] = divide_and_cut(rank, model, gpus, inputs, mixes_rows);
  if (options.plan_only) {
    end_run(rank);
    return 0;
  }

  if (!options.input) print_notes({"training on the model's stored example: add --input FILE"});
  Leader leader(options, model.identity, std::move(batches), rank.job.is_restart);
  // Only now, since the file may lie in the folder for checkpoints.
  if (options.output) const AtomicFile probe(*options.output);
  print_notes(leader.notes());
  const Plan plan{std::move(bounds), gpus, leader.settings().to_text()};
  send_plan(rank, model, plan);
  const std::vector<StateEntry> state_dict = state_dict_of(model);
  Trainer trainer(rank, std::move(model), plan, &leader,
                  [&](const std::vector<ValueId>& wanted, int64_t micro_batch) {
                    return inputs.slice(wanted, leader.batches().step.split,
                                        leader.rows_of(micro_batch));
                  });
  const int stop_signal = trainer.run();
  leader.print_summary(stop_signal);
  if (options.output && stop_signal == 0) {
    write_weights(rank, trainer.variables(), state_dict);
    std::cout << "wrote " << *options.output << '\n';
  }
  end_run(rank);
  return stop_signal;
}

int follow(Rank& rank) {
  auto [model, plan] = receive_plan(rank);
  keep_only_loss(model);
  Trainer trainer(rank, std::move(model), plan, nullptr, nullptr);
  const int stop_signal = trainer.run();
  pass_end(rank, serve_weights(rank, trainer.variables()));
  return stop_signal;
}

}  // namespace

int train(Rank& rank) {
  return rank.leads() ? lead(rank) : follow(rank);
}

}  // namespace pplaunch
