// Whether strided views share memory.
#pragma once

#include "core/view.h"

namespace plait::core {

// Both name the same elements in the same order.
bool is_same_view(const View& a, const View& b);

// Some byte belongs to both. Views that interleave without touching, such as two halves of each
// row, do not overlap. The general question is NP-hard: a layout that defeats a bounded search
// counts as overlapping.
bool overlaps(const View& a, const View& b);

// The axes do not nest, so two indices may name one element, as they do in an expanded view.
bool overlaps_itself(const View& view);

}  // namespace plait::core
