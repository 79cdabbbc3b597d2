// Compiled once for each instruction-set level, into the namespace that PLAIT_ISA names.
#include "cpu/kernels.h"
#include "cpu/kernels/activation.h"
#include "cpu/kernels/attention.h"
#include "cpu/kernels/backward/blend.h"
#include "cpu/kernels/backward/outer.h"
#include "cpu/kernels/backward/pre.h"
#include "cpu/kernels/backward/sinkhorn.h"
#include "cpu/kernels/copy.h"
#include "cpu/kernels/finish.h"
#include "cpu/kernels/gated_mix.h"
#include "cpu/kernels/indexer.h"
#include "cpu/kernels/mix.h"
#include "cpu/kernels/norm.h"
#include "cpu/kernels/post.h"
#include "cpu/kernels/probe.h"
#include "cpu/kernels/project.h"
#include "cpu/kernels/sinkhorn.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/sum_ranks.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

// The kernels take turns with the same memory.
int64_t workspace_floats(int64_t streams, int64_t logits) {
  const int64_t for_post = (kBlended + streams) * kStripStride;
  const int64_t for_pre =
      kGroupTokens * (kPanelStride + core::round_up(logits + 1, kLanes) * kSumLanes);
  return for_post > for_pre ? for_post : for_pre;
}

}  // namespace

const Kernels kKernels = {
    .group_tokens = kGroupTokens,
    .stores_whole_lines = kStoresWholeLines,
    .workspace_floats = workspace_floats,
    .mix = mix,
    .post = post,
    .sinkhorn = sinkhorn,
    .project = project,
    .finish = finish,
    .blend_backward = blend_backward,
    .blend_backward_floats = blend_backward_floats,
    .sinkhorn_backward = sinkhorn_backward,
    .sinkhorn_backward_floats = sinkhorn_backward_floats,
    .pre_backward = pre_backward,
    .pre_backward_floats = pre_backward_floats,
    .backward_tokens = kBackwardTokens,
    .pack_panels = pack_panels,
    .panel_floats = panel_floats,
    .outer_sum = outer_sum,
    .rms_norm = rms_norm,
    .rms_norm_backward = rms_norm_backward,
    .add_terms = add_terms,
    .attend = attend,
    .attend_in_stages = attend_in_stages,
    .attention_shared_floats = BlockAttention::shared_floats,
    .attention_own_floats = BlockAttention::own_floats,
    .score_keys = score_keys,
    .exponentiate = exponentiate,
    .add_scaled = add_scaled,
    .activate = activate,
    .gated_mix = gated_mix,
    .gated_mix_backward = gated_mix_backward,
    .sum_ranks = sum_ranks,
    .copy_bytes = copy_bytes,
    .copy_row = copy_row,
    .probe_read = probe_read,
    .probe_copy = probe_copy,
    .probe_arithmetic = probe_arithmetic,
};

}  // namespace plait::cpu::PLAIT_ISA
