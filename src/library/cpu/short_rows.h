// Static operators on rows of a few values. Every token has the same weights, so a block of tokens
// can be gathered into one long row for each stream, which fills the vectors.
#pragma once

#include "cpu/dispatch.h"
#include "cpu/launch.h"

namespace plait::cpu {

inline bool has_short_rows(const Rows& weights, int64_t width, int64_t tokens) {
  return weights.token_stride == 0 && width < 8 && tokens >= 32;
}

struct ShortRows {
  const Rows* rows;
  int64_t streams;
};

// Calls kernel(in, out, width, workspace) on such blocks, each as one token.
template <class Kernel>
void run_across_tokens(ShortRows in, ShortRows out, int64_t width, int64_t tokens,
                       int64_t kernel_floats, const core::Context& context, const Kernel& kernel) {
  const int64_t streams = in.streams + out.streams;
  const int64_t block = std::clamp<int64_t>(4096 / (streams * width) / 32 * 32, 32, 512);
  const auto copy_row = kernels().copy_row;
  const auto run = [&](Range share, float* workspace) {
    auto* const memory = reinterpret_cast<std::byte*>(workspace + kernel_floats);
    const Rows long_in = {memory, in.rows->dtype, 0, block * width};
    const Rows long_out = {memory + in.streams * block * width * 4, out.rows->dtype, 0,
                           block * width};
    for (int64_t first = share.begin; first < share.end; first += block) {
      const int64_t count = core::min(block, share.end - first);
      const auto transfer = [&](ShortRows given, const Rows& gathered, bool is_output) {
        const Rows rows = given.rows->from(first);
        const int64_t size = core::size_of(rows.dtype);
        for (int64_t stream = 0; stream < given.streams; ++stream) {
          for (int64_t column = 0; column < width; ++column) {
            const Strided theirs = {rows.data + (stream * rows.stream_stride + column) * size,
                                    rows.dtype, rows.token_stride};
            const Strided ours = {
                gathered.data + (stream * gathered.stream_stride + column * count) * size,
                rows.dtype, 1};
            is_output ? copy_row(ours, theirs, count) : copy_row(theirs, ours, count);
          }
        }
      };
      transfer(in, long_in, false);
      kernel(long_in, long_out, count * width, workspace);
      transfer(out, long_out, true);
    }
  };
  for_each_share(tokens, block, tokens * streams * width * 16,
                 kernel_floats + streams * block * width, context, run);
}

}  // namespace plait::cpu
