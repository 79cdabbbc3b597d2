// Stages the parameters of a pre, which all tokens share, for the forward and the backward pass.
#pragma once

#include "core/calls.h"
#include "cuda/staging.h"

namespace plait::cuda {

// fn [rows, n * D], or its gradient, as [rows, n, D].
inline core::View by_stream(core::View fn, const Extent& extent) {
  if (!fn) return fn;
  fn.shape = {fn.shape[0], extent.streams, extent.true_width};
  fn.strides = {fn.strides[0], extent.true_width * fn.strides[1], fn.strides[1]};
  return fn;
}

inline Rows stage_fn(const core::View& fn, const Extent& extent, Queue& queue) {
  return Staging(queue, 1).read_rows(by_stream(fn, extent));
}

inline Gates stage_gates(const core::PreCall& call, Queue& queue) {
  Staging staging(queue, 0);
  return {call.fn ? static_cast<int>(call.fn.shape[0]) : 0, staging.read_numbers(call.scale),
          staging.read_numbers(call.base), call.variant};
}

inline Norm stage_norm(const core::Norm& norm, Queue& queue) {
  return {Staging(queue, 0).read_rows(norm.weight), norm.eps};
}

}  // namespace plait::cuda
