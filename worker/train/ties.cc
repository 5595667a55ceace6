#include "worker/train/ties.h"

namespace pplaunch {

Arc Arc::over(const std::vector<size_t>& holders, size_t stages) {
  const auto hops = [&](const Arc& arc) { return (arc.owner + stages - arc.start) % stages; };
  const auto ending_at = [&](size_t i) {
    return Arc{holders.at((i + 1) % holders.size()), holders.at(i)};
  };
  Arc best = ending_at(0);
  for (size_t i = 1; i < holders.size(); ++i) {
    if (hops(ending_at(i)) < hops(best)) best = ending_at(i);
  }
  return best;
}

}  // namespace pplaunch
