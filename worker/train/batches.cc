#include "worker/train/batches.h"

#include <algorithm>

#include "worker/base/error.h"

namespace pplaunch {
namespace {

constexpr int64_t kDefaultBatch = 32;
// With this many, filling and draining the pipeline wastes under 20% of a step.
constexpr int64_t kPiecesPerStage = 4;

int64_t divide_up(int64_t total, int64_t part) {
  return (total + part - 1) / part;
}

std::optional<int64_t> rows_of(const Argument& argument) {
  if (!argument.shape || argument.shape->sizes.empty()) return std::nullopt;
  return argument.shape->sizes.front();
}

class Divider {
 public:
  Divider(const Graph& graph, const InferShapes& infer, const BatchingRequest& request)
      : infer_(infer), request_(request), split_(request.given.size()) {
    // An input has rows if it had as many as the first one when the model was captured.
    const Arguments& example = request.example ? *request.example : request.given;
    std::optional<size_t> leader;
    for (size_t i = 0; i < split_.size(); ++i) {
      const auto rows = rows_of(request.given[i]);
      if (!rows) continue;
      if (!leader) leader = i;
      if (rows_of(example[i]) != rows_of(example[*leader])) continue;
      if (i == leader) all_rows_ = *rows;
      split_[i] = *rows == all_rows_;
      if (split_[i]) continue;
      if (!uneven_.empty()) continue;
      uneven_ = cat("input ", graph.inputs[i].name, " has ", counted(*rows, "row"), ", but ",
                    graph.inputs[*leader].name, " has ", all_rows_);
    }
    if (!leader) return;
    if (all_rows_ == 0) throw InputError("the input has no rows. Pass --input a file with some.");
    example_rows_ = rows_of(example[*leader]).value_or(1);
    // The input with another number of rows may have matched by chance, but then it does not vary.
    const bool varies = takes(example_rows_) && takes(2 * example_rows_);
    if (!uneven_.empty() && !varies) {
      throw InputError(uneven_, ". Save the input again, with one row of each for every example.");
    }
  }

  int64_t all_rows() const { return all_rows_; }
  int64_t example_rows() const { return example_rows_; }
  bool takes(int64_t rows) { return shapes_at(rows).rejection.empty(); }

  const Shapes& shapes_at(int64_t rows) {
    const auto [entry, is_new] = inferred_.try_emplace(rows);
    if (!is_new) return entry->second;
    Arguments arguments = request_.given;
    for (size_t i = 0; i < split_.size(); ++i) {
      if (split_[i]) arguments[i].shape->sizes.front() = rows;
    }
    return entry->second = infer_(arguments);
  }

  // The count that is nearest to `wanted`, with a preference for more, of which the model takes
  // both sizes.
  std::optional<int64_t> count_near(int64_t wanted, int64_t batch) {
    const auto suits = [&](int64_t count) {
      return takes(batch / count) && takes(divide_up(batch, count));
    };
    for (int64_t count = wanted; count <= batch; ++count) {
      if (suits(count)) return count;
    }
    for (int64_t count = wanted - 1; count > 0; --count) {
      if (suits(count)) return count;
    }
    return std::nullopt;
  }

  [[noreturn]] void refuse(int64_t batch) {
    if (!takes(example_rows_)) {
      throw InputError(shapes_at(example_rows_).rejection,
                       ".\nChange the input to match, or export the model again for such inputs.");
    }
    throw InputError("a batch of ", counted(batch, "row"),
                     " cannot be divided into pieces that the model takes. Make --batch-size a ",
                     "multiple of ", example_rows_, ", or export the model for any batch size.");
  }

  Batches in(int64_t batch, int64_t count) {
    Batches batches{all_rows_, {.rows = batch, .split = split_, .count = count}};
    batches.step.shapes = shapes_at(batches.step.at(0).rows);
    return batches;
  }

 private:
  const InferShapes& infer_;
  const BatchingRequest& request_;
  std::vector<bool> split_;
  int64_t all_rows_ = 0;
  int64_t example_rows_ = 1;
  std::string uneven_;
  std::map<int64_t, Shapes> inferred_;
};

}  // namespace

MicroBatch Batches::at(int64_t first_row, int64_t index) const {
  MicroBatch batch = step.at(index);
  batch.first_row = (first_row + batch.first_row) % std::max<int64_t>(all_rows, 1);
  return batch;
}

int64_t Batches::row_after(int64_t first_row) const {
  return (first_row + step.rows) % std::max<int64_t>(all_rows, 1);
}

int64_t Batches::steps_in_one_pass() const {
  return std::max<int64_t>(1, divide_up(all_rows, step.rows));
}

Batches plan_batches(const Graph& graph, const InferShapes& infer, const BatchingRequest& request,
                     std::optional<int64_t> batch_size, const std::string& mixes_rows) {
  Divider divider(graph, infer, request);
  const int64_t all_rows = std::max<int64_t>(divider.all_rows(), 1);
  if (batch_size > all_rows) {
    throw InputError("--batch-size is ", *batch_size, ", but the input has ",
                     counted(all_rows, "row"), ". Use a smaller batch, or more data.");
  }
  int64_t batch = batch_size.value_or(std::min(kDefaultBatch, all_rows));
  const int64_t unit = divider.example_rows();
  if (!batch_size && !divider.count_near(1, batch) && unit <= all_rows) {
    batch = std::max(unit, batch / unit * unit);
  }

  const auto stages = static_cast<int64_t>(request.stages);
  const int64_t automatic =
      std::max(stages == 1 ? 1 : kPiecesPerStage * stages, divide_up(batch, request.most_rows));
  const int64_t wanted = request.count.value_or(mixes_rows.empty() ? automatic : 1);
  const auto count = divider.count_near(std::min(wanted, batch), batch);
  if (!count) divider.refuse(batch);

  Batches batches = divider.in(batch, *count);
  auto& notes = batches.step.notes;
  if (request.count && request.count != count) {
    notes.push_back(
        cat("using ", counted(*count, "micro-batch"), ", not ", *request.count, ", because ",
            *count == batch && wanted > batch
                ? cat("a batch has ", counted(batch, "row"))
                : cat("the model takes ", counted(batch / *count, "row"), " at a time")));
  }
  if (!mixes_rows.empty() && *count > 1) {
    notes.push_back(cat(mixes_rows, ", and sees one micro-batch at a time"));
  } else if (!mixes_rows.empty() && !request.count && automatic > 1 && batch > 1) {
    notes.push_back(cat("each batch runs in one piece, because ", mixes_rows,
                        "; pass --micro-batches to keep the stages busy"));
  }
  return batches;
}

}  // namespace pplaunch
