// Compiled once for each instruction-set level, into the namespace that PLAIT_ISA names.
#include "cpu/kernels.h"
#include "cpu/kernels/copy.h"
#include "cpu/kernels/finish.h"
#include "cpu/kernels/mix.h"
#include "cpu/kernels/post.h"
#include "cpu/kernels/probe.h"
#include "cpu/kernels/project.h"
#include "cpu/kernels/sinkhorn.h"

namespace plait::cpu::PLAIT_ISA {
namespace {

// The kernels take turns with the same memory.
int64_t scratch_floats(int64_t streams, int64_t logits) {
  const int64_t for_post = streams * kStripStride;
  const int64_t for_pre = kGroupTokens * (kPanelStride + core::round_up(logits + 1, 16) * kLanes);
  return for_post > for_pre ? for_post : for_pre;
}

}  // namespace

const Kernels kKernels = {
    .group_tokens = kGroupTokens,
    .scratch_floats = scratch_floats,
    .mix = mix,
    .post = post,
    .sinkhorn = sinkhorn,
    .project = project,
    .finish = finish,
    .copy_row = copy_row,
    .probe_read = probe_read,
    .probe_copy = probe_copy,
    .probe_arithmetic = probe_arithmetic,
};

}  // namespace plait::cpu::PLAIT_ISA
