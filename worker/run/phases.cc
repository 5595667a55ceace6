#include "worker/run/phases.h"

#include <iomanip>

#include "worker/base/error.h"

namespace pplaunch {
namespace {

void pass_plan(Rank& rank, Message message, const Gpus& gpus) {
  rank.ring()->send(std::move(message));
  if (!gpus.empty()) rank.ring()->use(transport_from(gpus, rank.index()));
}

// Each rank has had the last word of its back ring before any rank exits.
void end_back_ring(Rank& rank) {
  if (rank.back() == nullptr) return;
  rank.back()->send({Message::Kind::kEnd});
  rank.back()->flush();
  rank.back()->receive();
}

}  // namespace

void send_plan(Rank& rank, const Model& model, const Plan& plan) {
  if (rank.ring() == nullptr) return;
  std::ostringstream text;
  text << std::quoted(model.fingerprint) << std::quoted(task_name(rank.options.task))
       << std::quoted(to_text(plan.gpus)) << std::quoted(plan.details);
  for (const size_t bound : plan.bounds) text << bound << ' ';
  pass_plan(rank, {Message::Kind::kPlan, text.str()}, plan.gpus);
}

std::pair<Model, Plan> receive_plan(Rank& rank) {
  std::optional<Model> model;
  std::string problem;
  try {
    model = load_model(rank.options.model, rank.device.torch());
  } catch (const InputError& error) {
    problem = error.what();
  }
  // Rank 0 most likely has the same problem. Then it reports that, and no plan comes.
  Message message = rank.ring()->receive();
  if (message.kind != Message::Kind::kPlan)
    throw Error("expected the plan from the previous stage");
  if (!model) throw InputError("on the node of rank ", rank.index(), ", ", problem);

  std::istringstream text(message.header);
  std::string fingerprint;
  std::string task;
  std::string gpus;
  Plan plan;
  text >> std::quoted(fingerprint) >> std::quoted(task) >> std::quoted(gpus) >>
      std::quoted(plan.details);
  plan.gpus = gpus_from_text(gpus);
  for (size_t bound = 0; text >> bound;) plan.bounds.push_back(bound);
  if (fingerprint != model->fingerprint) {
    throw InputError(rank.options.model, " is not the same file for rank ", rank.index(),
                     " as for rank 0. Copy one file to every node.");
  }
  if (task != task_name(rank.options.task)) {
    throw InputError("rank 0 was started for ", task, ", but rank ", rank.index(), " for ",
                     task_name(rank.options.task), ". Give every node the same model options.");
  }
  pass_plan(rank, std::move(message), plan.gpus);
  return {std::move(*model), std::move(plan)};
}

void await_stages(Rank& rank) {
  Ring* ring = rank.ring();
  if (ring == nullptr) return;
  if (!rank.leads()) return ring->send(ring->receive());
  ring->receive();  // the plan, back from the last rank
  ring->send({Message::Kind::kLoaded});
  ring->receive();
}

void end_run(Rank& rank) {
  std::string spans = rank.trace.spans();
  if (Ring* ring = rank.ring()) {
    ring->send({Message::Kind::kEnd});
    end_back_ring(rank);
    for (const Buffer& part : ring->receive().buffers) spans.append(part.data.get(), part.size);
  }
  if (rank.options.trace && !rank.options.plan_only) {
    write_trace(*rank.options.trace, spans, rank.job.world_size);
  }
}

void pass_end(Rank& rank, Message end) {
  if (end.kind != Message::Kind::kEnd) throw Error("the previous stage is out of step");
  const std::string& spans = rank.trace.spans();
  spans.copy(end.buffers.emplace_back(Buffer::allocate(spans.size())).data.get(), spans.size());
  rank.ring()->send(std::move(end));
  rank.ring()->flush();
  end_back_ring(rank);
}

}  // namespace pplaunch
