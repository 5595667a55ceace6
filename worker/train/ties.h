// The way by which the stages that hold copies of one weight keep them equal.
//
// Their gradients are summed along an arc of the ring. The stage at its end owns the weight: it
// alone has the optimizer's state, and it sends the new value back along the arc. So the copies are
// equal bit for bit, whatever each stage computes on.
#pragma once

#include <cstddef>
#include <vector>

namespace pplaunch {

struct Arc {
  size_t start = 0;
  size_t owner = 0;

  // The shortest one over the stages in `holders`, which ascend. Of equal ones, that whose owner
  // comes first: it finishes its backward passes last, and starts the next step first.
  static Arc over(const std::vector<size_t>& holders, size_t stages);

  bool contains(size_t stage) const {
    return start <= owner ? start <= stage && stage <= owner : start <= stage || stage <= owner;
  }
};

}  // namespace pplaunch
