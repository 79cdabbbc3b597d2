#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <span>
#include <vector>

namespace plait::core {
namespace {

// An axis adds `stride` bytes to an address from 0 to `steps` times.
struct Axis {
  int64_t stride;
  int64_t steps;
};

struct Bounds {
  uintptr_t first;
  uintptr_t last;
};

Bounds bounds_of(const View& view) {
  const auto start = reinterpret_cast<uintptr_t>(view.data);
  Bounds bounds{start, start + size_of(view.dtype) - 1};
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] == 1) continue;
    const int64_t reach = (view.shape[axis] - 1) * view.strides[axis] * size_of(view.dtype);
    (reach < 0 ? bounds.first : bounds.last) += reach;
  }
  return bounds;
}

// Adds the view's axes, merging those of equal stride. An element's own bytes are one more axis.
void add_axes(const View& view, std::vector<Axis>& axes) {
  const auto add = [&](Axis axis) {
    const auto same = std::ranges::find(axes, axis.stride, &Axis::stride);
    if (same == axes.end()) {
      axes.push_back(axis);
    } else {
      same->steps += axis.steps;
    }
  };
  add({1, size_of(view.dtype) - 1});
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] == 1 || view.strides[axis] == 0) continue;
    add({std::abs(view.strides[axis]) * size_of(view.dtype), view.shape[axis] - 1});
  }
}

// Whether steps along `axes`, sorted by falling stride, can add up to `distance`.
// NOLINTNEXTLINE(misc-no-recursion): one level for each axis
bool can_reach(std::span<const Axis> axes, int64_t distance, int64_t& budget) {
  if (axes.empty()) return distance == 0;
  if (--budget < 0) return true;
  const auto rest = axes.subspan(1);
  int64_t rest_reach = 0;
  for (const Axis& axis : rest) rest_reach += axis.stride * axis.steps;
  const int64_t stride = axes.front().stride;
  for (int64_t steps = std::min(axes.front().steps, distance / stride);
       steps >= 0 && distance - steps * stride <= rest_reach; --steps) {
    if (can_reach(rest, distance - steps * stride, budget)) return true;
  }
  return false;
}

}  // namespace

bool is_same_view(const View& a, const View& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.shape != b.shape) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool overlaps(const View& a, const View& b) {
  if (a.count() == 0 || b.count() == 0) return false;
  const Bounds of_a = bounds_of(a);
  const Bounds of_b = bounds_of(b);
  if (of_a.last < of_b.first || of_b.last < of_a.first) return false;

  // Walk up from a's first byte and down from b's last: they share a byte if the walks can meet.
  std::vector<Axis> axes;
  add_axes(a, axes);
  add_axes(b, axes);
  std::ranges::sort(axes, std::greater{}, &Axis::stride);
  int64_t budget = 1 << 20;
  return can_reach(axes, static_cast<int64_t>(of_b.last - of_a.first), budget);
}

bool overlaps_itself(const View& view) {
  if (view.count() == 0) return false;
  for (int outer = 0; outer < view.rank(); ++outer) {
    if (view.shape[outer] == 1) continue;
    const int64_t stride = std::abs(view.strides[outer]);
    int64_t inner_reach = 0;
    for (int inner = 0; inner < view.rank(); ++inner) {
      if (inner == outer || view.shape[inner] == 1) continue;
      const int64_t inner_stride = std::abs(view.strides[inner]);
      if (inner_stride <= stride) inner_reach += inner_stride * (view.shape[inner] - 1);
    }
    if (stride <= inner_reach) return true;
  }
  return false;
}

}  // namespace plait::core
