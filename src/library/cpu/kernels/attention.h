// Attention for one block of queries, over a list of the keys that any of them sees.
#pragma once

#include <cmath>

#include "cpu/attention_job.h"
#include "cpu/kernels/copy.h"
#include "cpu/kernels/matmul/loaders.h"
#include "cpu/simd/lane_sums.h"
#include "cpu/simd/math.h"

namespace plait::cpu::PLAIT_ISA {

inline constexpr int kAttentionRows =
    kTileTokens * kTileRows > 12 ? 8 : kTileTokens * kTileRows / 2;

// sums[r] += factors[r][k] times the panel's next pair, for k in order, from zero at k = 0.
// Both of attention's products are this.
template <int kHeight = kAttentionRows>
[[gnu::noinline]] void add_weighted(const float* factors, int64_t factors_stride, int64_t height,
                                    Range steps, const Pair* panel, float* sums,
                                    int64_t sums_stride) {
  if constexpr (kHeight > 1) {
    if (height < kHeight)
      return add_weighted<kHeight - 1>(factors, factors_stride, height, steps, panel, sums,
                                       sums_stride);
  }
  Pair held[kHeight] = {};
  PLAIT_UNROLL
  for (int r = 0; r < kHeight; ++r) {
    if (steps.begin > 0) held[r] = FullAccess{}.read(sums + r * sums_stride);
  }
  for (int64_t k = steps.begin; k < steps.end; ++k) {
    const Vec low = panel->low;  // GCC would copy a whole Pair in pieces, through the stack
    const Vec high = panel++->high;
    PLAIT_UNROLL
    for (int r = 0; r < kHeight; ++r) {
      const Vec factor = splat(factors[r * factors_stride + k]);
      accumulate(held[r].low, factor, low);
      accumulate(held[r].high, factor, high);
    }
  }
  PLAIT_UNROLL
  for (int r = 0; r < kHeight; ++r) FullAccess{}.write(sums + r * sums_stride, held[r]);
}

class BlockAttention {
 public:
  static int64_t workspace_floats(const AttentionJob& job, int64_t rows) {
    return rows * (pitch(job.key_width) + pitch(job.keys) + pitch(job.value_width) + 1) +
           2 * pitch(job.keys) + panel_pairs(job) * kPairLanes;
  }

  BlockAttention(const AttentionJob& job, const QueryBlock& block, float* workspace)
      : job_(job),
        block_(block),
        rows_(length(block.positions) * length(block.heads)),
        panel_(reinterpret_cast<Pair*>(workspace)),
        queries_(workspace + panel_pairs(job) * kPairLanes),
        sums_(queries_ + rows_ * pitch(job.key_width)),
        biases_(sums_ + rows_ * pitch(job.value_width)),
        listed_(reinterpret_cast<int32_t*>(biases_ + pitch(job.keys))),
        scores_(biases_ + 2 * pitch(job.keys)),
        totals_(scores_ + rows_ * pitch(job.keys)) {}

  // Returns whether every result is finite.
  bool run() {
    list_keys();
    core::with_type(job_.q.dtype, [&]<class T>() {
      multiply_keys<T>();
      for (int64_t row = 0; row < rows_; ++row) exponentiate(row);
      multiply_values<T>();
    });
    return store_results();
  }

  // Whether all the rows see the same keys.
  [[nodiscard]] bool is_uniform() const {
    return length(block_.positions) == 1 && (job_.mask.stream_stride == 0 || rows_ == 1);
  }

 private:
  static constexpr int64_t kValueKeys = 128;  // whose values are widened at once

  // Whole pairs, and rows that do not compete for the same cache sets.
  static int64_t pitch(int64_t count) { return core::round_up(count, 64) + 32; }
  static int64_t panel_pairs(const AttentionJob& job) { return pitch(job.key_width) + kValueKeys; }

  [[nodiscard]] int64_t position_of(int64_t row) const {
    return block_.positions.begin + row / length(block_.heads);
  }
  [[nodiscard]] int64_t head_of(int64_t row) const {
    return block_.heads.begin + row % length(block_.heads);
  }
  [[nodiscard]] bool has_own_biases(int64_t row) const {
    return job_.mask.stream_stride != 0 || row % length(block_.heads) == 0;
  }
  [[nodiscard]] float* scores_of(int64_t row) const { return scores_ + row * pitch(count_); }

  [[nodiscard]] Range keys_between(int64_t first_position, int64_t last_position) const {
    const auto within = [&](int64_t key) { return key < 0 ? 0 : core::min(key, job_.keys); };
    return {within(first_position + job_.first_offset), within(last_position + job_.end_offset)};
  }

  // What a row adds to its score for each key that the block might see: -inf hides the key.
  void read_biases(int64_t row) const {
    const int64_t position = position_of(row);
    const Range own = keys_between(position, position);
    float* const biases = biases_;
    for (int64_t j = span_.begin; j < own.begin; ++j) biases[j] = -INFINITY;
    for (int64_t j = own.end; j < span_.end; ++j) biases[j] = -INFINITY;
    const Rows& mask = job_.mask;
    if (mask.data == nullptr) {
      for (int64_t j = own.begin; j < own.end; ++j) biases[j] = 0;
    } else if (mask.dtype == PLAIT_BOOL) {
      const uint8_t* const from = mask.at<uint8_t>(position, head_of(row));
      for (int64_t j = own.begin; j < own.end; ++j) biases[j] = from[j] != 0 ? 0 : -INFINITY;
    } else {
      const float lowest = mask.dtype == PLAIT_FP32   ? -FLT_MAX
                           : mask.dtype == PLAIT_FP16 ? -65504
                                                      : -0x1.fep127F;
      core::with_type(mask.dtype, [&]<class T>() {
        convert(mask.at<T>(position, head_of(row)) + own.begin, biases + own.begin, length(own));
      });
      for (int64_t j = own.begin; j < own.end; ++j)
        biases[j] = biases[j] <= lowest ? -INFINITY : biases[j];
    }
  }

  void list_keys() {
    span_ = keys_between(block_.positions.begin, block_.positions.end - 1);
    int32_t* const is_seen = listed_;
    const auto [begin, end] = span_;
    for (int64_t j = begin; j < end; ++j) is_seen[j] = job_.mask.data == nullptr ? 1 : 0;
    for (int64_t row = 0; row < rows_ && job_.mask.data != nullptr; ++row) {
      if (!has_own_biases(row)) continue;
      read_biases(row);
      for (int64_t j = begin; j < end; ++j) is_seen[j] |= biases_[j] != -INFINITY ? 1 : 0;
    }
    int64_t count = 0;
    for (int64_t j = begin; j < end; ++j) {
      if (is_seen[j] != 0) listed_[count++] = static_cast<int32_t>(j);
    }
    count_ = count;
  }

  template <class T>
  void multiply_keys() const {
    const int64_t width = job_.key_width;
    const int64_t head = block_.heads.begin / job_.group;
    for (int64_t row = 0; row < rows_; ++row) {
      convert(job_.q.at<T>(position_of(row), head_of(row)), queries_ + row * pitch(width), width);
    }
    const auto key_at = [&](int64_t index) PLAIT_INLINE_LAMBDA {
      return job_.k.at<T>(listed_[core::min(index, count_ - 1)], head);
    };
    for (int64_t first = 0; first < count_; first += kPairLanes) {
      for (int half = 0; half < 2; ++half) {
        Vec* const to = reinterpret_cast<Vec*>(panel_) + half;
        TransposedLoader<T>([&](int lane) PLAIT_INLINE_LAMBDA {
          return key_at(first + half * kLanes + lane);
        }).template read_all<1>(width, [=](int64_t d, Vec keys) PLAIT_INLINE_LAMBDA {
          to[2 * d] = keys;
        });
      }
      for (int64_t next = first + kPairLanes; next < core::min(first + 2 * kPairLanes, count_);
           ++next) {
        for (int64_t d = 0; d < width; d += 64 / sizeof(T)) prefetch(key_at(next) + d);
      }
      for (int64_t row = 0; row < rows_; row += kAttentionRows) {
        add_weighted(queries_ + row * pitch(width), pitch(width), rows_ - row, {0, width}, panel_,
                     scores_of(row) + first, pitch(count_));
      }
    }
  }

  // Turns a row's products into the softmax's numerators, and finds their total.
  void exponentiate(int64_t row) const {
    using Doubles = double __attribute__((vector_size(2 * sizeof(Vec))));
    if (has_own_biases(row)) {
      read_biases(row);
      if (count_ == length(span_)) {
        std::memmove(biases_, biases_ + span_.begin, count_ * sizeof(float));
      } else {
        for (int64_t j = 0; j < count_; ++j) biases_[j] = biases_[listed_[j]];
      }
      store_one(biases_ + count_, splat(-INFINITY));
    }
    float* const scores = scores_of(row);
    const float sink = job_.sinks == nullptr ? -INFINITY : job_.sinks[head_of(row)];
    const Vec scale = splat(job_.scale);
    Vec largest = maximum(splat(sink), splat(-FLT_MAX));
    for (int64_t j = 0; j < count_; j += kLanes) {
      const Vec bias = load(biases_ + j);
      const Vec score = bias == splat(-INFINITY) ? bias : fma(load(scores + j), scale, bias);
      store_one(scores + j, score);
      largest = maximum(score, largest);
    }
    float top = largest[0];
    for (int lane = 1; lane < kLanes; ++lane) top = largest[lane] > top ? largest[lane] : top;
    // Terms are rounded to multiples of 2^-32, two million of which add up exactly.
    Doubles sums = {};
    for (int64_t j = 0; j < count_; j += kLanes) {
      const Vec term = exp_of_negative(load(scores + j) - splat(top));
      store_one(scores + j, term);
      sums += (__builtin_convertvector(term, Doubles) + 0x1p20) - 0x1p20;
    }
    double total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
    totals_[row] = static_cast<float>(total + exp_of_negative(splat(sink - top))[0]);
  }

  template <class T>
  void multiply_values() const {
    const int64_t head = block_.heads.begin / job_.group;
    const int64_t stride = pitch(job_.value_width);
    for (int64_t first = 0; first == 0 || first < count_; first += kValueKeys) {
      const Range some = core::up_to(first, kValueKeys, count_);
      for_each_pair({0, job_.value_width}, [&](int64_t column, auto access) {
        for (int64_t j = some.begin; j < some.end; ++j) {
          panel_[j - first] = access.read(job_.v.at<T>(listed_[j], head) + column);
        }
        for (int64_t row = 0; row < rows_; row += kAttentionRows) {
          add_weighted(scores_of(row), pitch(count_), rows_ - row, some, panel_,
                       sums_ + row * stride + column, stride);
        }
      });
    }
  }

  // A query that sees nothing gets zeros.
  [[nodiscard]] bool store_results() const {
    Pair poison = {};
    core::with_type(job_.out.dtype, [&]<class T>() {
      for (int64_t row = 0; row < rows_; ++row) {
        const Vec factor = splat(totals_[row] == 0 ? 0 : 1 / totals_[row]);
        const float* const sums = sums_ + row * pitch(job_.value_width);
        T* const to = job_.out.at<T>(position_of(row), head_of(row));
        for_each_pair({0, job_.value_width}, [&](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
          const Pair result = factor * (FullAccess{}.read(sums + column) + Pair{});
          poison = fma(Vec{}, result, poison);
          access.write(to + column, result);
        });
      }
    });
    return sum_lanes(poison.low + poison.high) == 0;
  }

  const AttentionJob& job_;
  QueryBlock block_;
  int64_t rows_;
  Pair* panel_;
  float *queries_, *sums_, *biases_;
  int32_t* listed_;
  float *scores_, *totals_;
  Range span_{};       // of the keys, by their positions alone
  int64_t count_ = 0;  // of the listed ones
};

// A value that is not finite would spoil the rows from which it is hidden, so then each goes alone.
inline void attend(const AttentionJob& job, const QueryBlock& block, float* workspace) {
  BlockAttention together(job, block, workspace);
  if (together.run() || together.is_uniform()) return;
  for (int64_t position = block.positions.begin; position < block.positions.end; ++position) {
    for (int64_t head = block.heads.begin; head < block.heads.end; ++head) {
      BlockAttention(job, {{position, position + 1}, {head, head + 1}}, workspace).run();
    }
  }
}

}  // namespace plait::cpu::PLAIT_ISA
