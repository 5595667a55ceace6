#include "worker/run/rank.h"

namespace pplaunch {

Rank::Rank(Options asked, Environment place)
    : options(std::move(asked)),
      job(std::move(place)),
      device(job),
      trace(options.trace.has_value(), job.rank) {
  if (stages() == 1) return;
  ring_.emplace(connector_.emplace(job).connect(Direction::kForward),
                device.carriers(Direction::kForward));
}

void Rank::open_back(const Gpus& gpus) {
  if (stages() == 1) return;
  back_.emplace(connector_->connect(Direction::kBackward), device.carriers(Direction::kBackward));
  // A link suits the same transport in both directions.
  if (!gpus.empty()) back_->use(transport_from(gpus, static_cast<size_t>(job.previous_rank())));
}

void Rank::check() {
  if (ring_) ring_->check();
  if (back_) back_->check();
}

void Rank::close() {
  back_.reset();
  ring_.reset();
}

}  // namespace pplaunch
