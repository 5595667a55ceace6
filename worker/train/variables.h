// The tensors that training changes, and this stage's copies of them with their optimizer.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "worker/graph/planner.h"
#include "worker/model/model.h"
#include "worker/run/rank.h"
#include "worker/train/control.h"
#include "worker/train/ties.h"

namespace pplaunch {

// A parameter that is trained, or anything stored that the model writes to. Tied names make one.
struct Variable {
  std::string name;             // the first of them
  std::vector<ValueId> values;  // one for each
  Shape shape;
  bool is_trained = false;
  Arc arc;  // over the stages that use it

  // These are defined only on such a stage, and the optimizer's state only on the owner.
  at::Tensor tensor;
  std::map<std::string, at::Tensor> state;
};

class Variables {
 public:
  // Makes the model load this stage's copies in place of the file's content, so it comes before the
  // Stage. Every rank gets the same list.
  Variables(Model& model, const Cuts& cuts, const Bounds& bounds, Rank& rank,
            const Settings& settings);

  const std::vector<Variable>& all() const { return all_; }
  bool owns(const Variable& variable) const { return variable.arc.owner == rank_.index(); }

  // After each backward pass. Autograd may have left a gradient sparse, or in the memory of another
  // parameter's or of one that is to be sent, where the next pass would add to both.
  void separate_gradients();

  // Every rank calls these two in each step. The first brings tied gradients to their owners, and
  // returns the sum of the squares of those that this stage owns.
  double sum_gradients();
  void update(double gradient_scale);

 private:
  bool is_on_arc(const Variable& variable) const;
  void optimize(Variable& variable, double gradient_scale) const;
  void send(Ring& ring, const at::Tensor& tensor) const;
  at::Tensor receive(Ring& ring) const;

  Rank& rank_;
  Optimizer optimizer_;
  double learning_rate_;
  std::vector<Variable> all_;
};

}  // namespace pplaunch
