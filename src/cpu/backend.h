// The CPU back end: runs checked calls.
#pragma once

#include "core/calls.h"
#include "core/executor.h"
#include "core/memory.h"

namespace plait::cpu {

void mix(const core::MixCall& call, const core::Context& context);
void post(const core::PostCall& call, const core::Context& context);
// `first`, if given, is a post to fuse in front. Its out is the call's x.
void pre(const core::PostCall* first, const core::PreCall& call, const core::Context& context);
void sinkhorn(const core::SinkhornCall& call, const core::Context& context);

void blend_backward(const core::BlendGradCall& call, const core::Context& context);
// `first`, if given, is the post that was fused in front. It takes the place of call.grad_x.
void pre_backward(const core::BlendGradCall* first, const core::PreGradCall& call,
                  const core::Context& context);
void sinkhorn_backward(const core::SinkhornGradCall& call, const core::Context& context);

// A copy of a weight matrix in the layout that the kernels like best.
struct Prepared {
  core::Buffer memory;
  core::View view;
};
Prepared prepare(const core::View& weights, const core::Executor& executor);

double measure_limit(plait_limit limit, const core::Executor& executor);

}  // namespace plait::cpu
