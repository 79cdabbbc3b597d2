// A weight of `linear` in the layout that the kernels read: its cells, and then its scales.
#pragma once

#include <span>

#include "core/executor.h"
#include "cpu/product_job.h"

namespace plait::cpu {

// `stored` is along K. These two need only its sizes. The count is a multiple of a cache line.
int64_t packed_bytes(const WeightMatrix& stored);
WeightMatrix as_packed(const WeightMatrix& stored, const std::byte* memory);

// Packs matrices of one shape, each `packed_bytes` after the last.
void pack_weights(std::span<const WeightMatrix> stored, std::byte* memory,
                  const core::Context& context);

// Copies a packed matrix back to where `stored` points.
void unpack_weight(const WeightMatrix& packed, const WeightMatrix& stored);

}  // namespace plait::cpu
