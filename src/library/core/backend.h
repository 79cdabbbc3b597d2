// What a back end offers the ops layer: one function for each kind of checked call.
#pragma once

#include <memory>

#include "core/calls.h"
#include "core/executor.h"

namespace plait::core {

// A copy of a weight matrix in the layout that a back end's kernels like best.
struct Prepared {
  std::shared_ptr<void> memory;
  View view;
};

struct Backend {
  void (*mix)(const MixCall& call, const Context& context);
  void (*post)(const PostCall& call, const Context& context);
  // `first`, if given, is a post to fuse in front. Its out is the call's x.
  void (*pre)(const PostCall* first, const PreCall& call, const Context& context);
  void (*sinkhorn)(const SinkhornCall& call, const Context& context);

  void (*blend_backward)(const BlendGradCall& call, const Context& context);
  // `first`, if given, is the post that was fused in front. It takes the place of call.grad_x.
  void (*pre_backward)(const BlendGradCall* first, const PreGradCall& call, const Context& context);
  void (*sinkhorn_backward)(const SinkhornGradCall& call, const Context& context);

  void (*matmul)(const MatmulCall& call, const Context& context);

  Prepared (*prepare)(const View& weights, const Context& context);
};

}  // namespace plait::core
