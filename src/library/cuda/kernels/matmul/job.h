// What the matmul kernels share: the job, how it is cut up, and how results leave.
//
// K is cut into chunks. Each is summed from zero, and the chunks are added in order, either in the
// registers of a block that has them all, or by `add_chunks_kernel`. The bits are the same.
#pragma once

#include "cuda/device/pack.h"
#include "cuda/device/threads.h"

namespace plait::cuda {

// a, or the transpose of b: [lines, K]. One axis is adjacent, and the other steps by 16 bytes or
// more.
struct Operand {
  const std::byte* data;
  int64_t lines;
  int64_t stride;   // in elements
  bool is_along_k;  // which axis is adjacent
};

struct MatmulJob {
  Operand a, b;
  int64_t depth;  // K
  int64_t chunk;
  int64_t shares;  // of the chunks, for each tile. Above 1, every chunk's sums go to `partial`
  Numbers bias;
  Numbers out;  // its rows take the place of tokens
  bool has_aligned_out;
  float* partial = nullptr;  // [chunk][M][N in whole packs]

  [[nodiscard]] PLAIT_INLINE int64_t chunks() const { return core::divide_up(depth, chunk); }
  [[nodiscard]] PLAIT_INLINE int64_t padded_columns() const {
    return core::round_up(b.lines, kPack);
  }
  [[nodiscard]] PLAIT_INLINE int64_t tiles(int rows, int columns) const {
    return core::divide_up(a.lines, rows) * core::divide_up(b.lines, columns);
  }
};

// One share of one tile. Tiles go down bands of a few, so that those that run at once share
// operands.
template <int kRows, int kColumns>
struct Task {
  PLAIT_DEVICE Task(const MatmulJob& job, int index) {
    constexpr int kBand = 16;
    const int shares = static_cast<int>(job.shares);
    const int down = static_cast<int>(core::divide_up(job.a.lines, kRows));
    const int across = static_cast<int>(core::divide_up(job.b.lines, kColumns));
    const int tile = index / shares;
    const int top = tile / across / kBand * kBand;
    const int height = down - top < kBand ? down - top : kBand;
    row = (top + (tile - top * across) % height) * kRows;
    column = (tile - top * across) / height * kColumns;
    const int chunks = static_cast<int>(job.chunks());
    const int share = index % shares;
    const int extra = chunks % shares;
    first_chunk = share * (chunks / shares) + (share < extra ? share : extra);
    end_chunk = first_chunk + chunks / shares + (share < extra ? 1 : 0);
  }

  int row, column, first_chunk, end_chunk;
};

PLAIT_DEVICE void put_result(const MatmulJob& job, int64_t row, int64_t column, float total) {
  put(job.out, row, column, 0, total + (job.bias ? get(job.bias, 0, column) : 0));
}

// A warp's sums for 16 rows lie as the tensor cores leave them: [8 columns][c of `mma`]. They pass
// through shared memory, 32 columns at a time, so that each lane can store a whole pack.
using Exit = float[16][40];

// `chunk` says where the sums go if the job has several shares.
PLAIT_DEVICE void store_packs(const MatmulJob& job, int64_t top, int64_t left, int columns,
                              int chunk, const Exit& exit) {
  const int own = lane_index() % 4 * kPack;
  const int64_t column = left + own;
  if (own >= columns || column >= job.b.lines) return;
  const bool is_whole = job.has_aligned_out && column + kPack <= job.b.lines;
  Floats<> bias = {};  // +0, so that the padding of K cannot change a zero's sign
  if (is_whole && job.bias) get_all(job.bias.from(column), 0, stream_count<kPack>(0), 1, bias.at);
  for (int line = lane_index() / 4; line < 16 && top + line < job.a.lines; line += 8) {
    const int64_t row = top + line;
    const Pack<float> sums = load(&exit[line][own]);
    if (job.partial != nullptr) {
      store(job.partial + (chunk * job.a.lines + row) * job.padded_columns() + column, sums);
    } else if (is_whole) {
      Floats<> values = widen(sums);
      accumulate(values, 1, bias);
      write(Rows{job.out.data, job.out.dtype, job.out.token_stride, 0}, row, 0, column, values);
    } else {
      for (int k = 0; k < kPack && column + k < job.b.lines; ++k) {
        put_result(job, row, column + k, exit[line][own + k]);
      }
    }
  }
}

template <int kTiles>
PLAIT_DEVICE void store_sums(const MatmulJob& job, int64_t top, int64_t left, int chunk,
                             const float (&sums)[kTiles][4], Exit& exit) {
  constexpr int kAtOnce = kTiles < 4 ? kTiles : 4;
  if (top >= job.a.lines) return;
  PLAIT_NO_UNROLL
  for (int first = 0; first < kTiles && left + 8 * first < job.b.lines; first += kAtOnce) {
    PLAIT_UNROLL
    for (int k = 0; k < 2 * kTiles; ++k) {  // registers cannot be indexed
      if (k / 2 / kAtOnce * kAtOnce != first) continue;
      const float* const pair = sums[k / 2] + k % 2 * 2;
      float* const line = exit[lane_index() / 4 + k % 2 * 8];
      *reinterpret_cast<float2*>(line + k / 2 % kAtOnce * 8 + lane_index() % 4 * 2) = {pair[0],
                                                                                       pair[1]};
    }
    __syncwarp();
    store_packs(job, top, left + 8 * first, 8 * kAtOnce, chunk, exit);
    __syncwarp();
  }
}

template <int kTiles>
PLAIT_DEVICE void add_sums(float (&totals)[kTiles][4], const float (&sums)[kTiles][4]) {
  PLAIT_UNROLL
  for (int k = 0; k < 4 * kTiles; ++k) totals[k / 4][k % 4] += sums[k / 4][k % 4];
}

}  // namespace plait::cuda
