// The CPU back end: runs checked calls.
#pragma once

#include "core/calls.h"
#include "core/executor.h"

namespace plait::cpu {

void mix(const core::MixCall& call, const core::Context& context);
void post(const core::PostCall& call, const core::Context& context);
void pre(const core::PostCall* first, const core::PreCall& call, const core::Context& context);
void sinkhorn(const core::SinkhornCall& call, const core::Context& context);
void blend_backward(const core::BlendGradCall& call, const core::Context& context);
void pre_backward(const core::BlendGradCall* first, const core::PreGradCall& call,
                  const core::Context& context);
void sinkhorn_backward(const core::SinkhornGradCall& call, const core::Context& context);
void matmul(const core::MatmulCall& call, const core::Context& context);
core::Prepared prepare(const core::View& weights, const core::Context& context);
void rms_norm(const core::NormCall& call, const core::Context& context);
void rms_norm_backward(const core::NormGradCall& call, const core::Context& context);
void linear(const core::LinearCall& call, const core::Context& context);
void linear_backward(const core::LinearGradCall& call, const core::Context& context);
void attention(const core::AttentionCall& call, const core::Context& context);
void activation(const core::ActivationCall& call, const core::Context& context);
void stream_norm(const core::NormCall& call, const core::Context& context);
void stream_norm_backward(const core::NormGradCall& call, const core::Context& context);
void gated_mix(const core::GatedMixCall& call, const core::Context& context);
void gated_mix_backward(const core::GatedMixGradCall& call, const core::Context& context);

inline constexpr core::Backend kBackend = {mix,
                                           post,
                                           pre,
                                           sinkhorn,
                                           blend_backward,
                                           pre_backward,
                                           sinkhorn_backward,
                                           matmul,
                                           prepare,
                                           rms_norm,
                                           rms_norm_backward,
                                           linear,
                                           linear_backward,
                                           attention,
                                           activation,
                                           pre,
                                           pre_backward,
                                           stream_norm,
                                           stream_norm_backward,
                                           gated_mix,
                                           gated_mix_backward};

double measure_limit(plait_limit limit, const core::Executor& executor);

}  // namespace plait::cpu
