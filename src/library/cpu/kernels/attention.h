// Attention for one block of queries, over a list of the keys that any of them sees.
#pragma once

#include <array>
#include <cfloat>
#include <cmath>

#include "cpu/attention_job.h"
#include "cpu/kernels/copy.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/tile.h"
#include "cpu/kernels/transpose.h"
#include "cpu/simd/lane_sums.h"
#include "cpu/simd/math.h"

namespace plait::cpu::PLAIT_ISA {

inline constexpr int kAttentionRows = core::min(kTallTile, 8);

struct Matrix {
  float* data;
  int64_t stride;

  [[nodiscard]] PLAIT_INLINE float* at(int64_t row) const { return data + row * stride; }
};

// Both of attention's products: sums[r] += factors[r][k] * columns[k], for each k of `steps` in
// order, from zero at k = 0. read(k) returns an array with the columns of some steps from k on.
template <int kHeight, class Read>
[[gnu::noinline]] void add_weighted(Matrix factors, Range steps, Read read, Matrix sums) {
  RegisterTile<kHeight, 2> tile;
  if (steps.begin > 0)
    tile.for_each([=](int r, int v, Vec& sum)
                      PLAIT_INLINE_LAMBDA { sum = load(sums.at(r) + v * kLanes); });
  constexpr int kSteps = std::tuple_size_v<decltype(read(0))> / 2;
#pragma GCC unroll 2
  for (int64_t k = steps.begin; k < steps.end; k += kSteps) {
    const auto columns = read(k);
    PLAIT_UNROLL
    for (int j = 0; j < kSteps; ++j) {
      tile.add([=](int r) PLAIT_INLINE_LAMBDA { return factors.at(r)[k + j]; },
               [&](int v) PLAIT_INLINE_LAMBDA { return columns[2 * j + v].lanes; });
    }
  }
  tile.for_each([=](int r, int v, Vec sum)
                    PLAIT_INLINE_LAMBDA { store_one(sums.at(r) + v * kLanes, sum); });
}

// std::array would drop a Vec's attributes.
struct Column {
  Vec lanes;
};

// For any number of rows.
PLAIT_INLINE void add_weighted(Matrix factors, int64_t rows, Range steps, const auto& read,
                               Matrix sums) {
  for (int64_t row = 0; row < rows; row += kAttentionRows) {
    with_height<kAttentionRows>(core::min(rows - row, kAttentionRows),
                                [&]<int kHeight>() PLAIT_INLINE_LAMBDA {
                                  add_weighted<kHeight>({factors.at(row), factors.stride}, steps,
                                                        read, {sums.at(row), sums.stride});
                                });
  }
}

// Reads widened columns, from those of step `first` on.
struct PanelReader {
  const Pair* panel;
  int64_t first;

  PLAIT_INLINE std::array<Column, 2> operator()(int64_t k) const {
    return {{{panel[k - first].low}, {panel[k - first].high}}};
  }
};

// Its stages, in order: `list_keys`, `score`, `exponentiate`, `weigh`. Threads may share each of
// the last three out, if they have the same `shared` memory.
class BlockAttention {
 public:
  static int64_t shared_floats(const AttentionJob& job, int64_t rows) {
    return rows * (pitch(job.key_width) + pitch(job.keys)) + pitch(job.keys) + pitch(rows);
  }
  static int64_t own_floats(const AttentionJob& job, int64_t rows) {
    return panel_pairs(job) * kPairLanes + rows * pitch(job.value_width) + pitch(job.keys);
  }

  BlockAttention(const AttentionJob& job, const QueryBlock& block, float* shared, float* own)
      : job_(job),
        block_(block),
        rows_(length(block.positions) * length(block.heads)),
        span_(keys_between(block.positions.begin, block.positions.end - 1)),
        head_(block.heads.begin / job.group),
        queries_{shared, pitch(job.key_width)},
        totals_(queries_.at(rows_)),
        count_(*reinterpret_cast<int32_t*>(totals_ + rows_)),
        listed_(reinterpret_cast<int32_t*>(totals_ + pitch(rows_))),
        scores_(totals_ + pitch(rows_) + pitch(job.keys)),
        panel_(reinterpret_cast<Pair*>(own)),
        sums_{own + panel_pairs(job) * kPairLanes, pitch(job.value_width)},
        biases_(sums_.at(rows_)) {}

  // Does one of `shares` equal parts of a stage. Returns false if some result is not finite.
  bool run(AttentionStage stage, int64_t share, int64_t shares) {
    bool is_finite = true;
    core::with_type(job_.q.dtype, [&]<class T>() {
      if (stage == AttentionStage::kListKeys) {
        list_keys<T>();
      } else if (stage == AttentionStage::kScore) {
        score<T>(core::share_of(count_, shares, share, 2 * kSumLanes));
      } else if (stage == AttentionStage::kExponentiate) {
        const Range rows = core::share_of(rows_, shares, share);
        for (int64_t row = rows.begin; row < rows.end; ++row) exponentiate(row, row == rows.begin);
      } else {
        const Range columns = core::share_of(job_.value_width, shares, share, kAttentionColumns);
        weigh<T>(columns);
        is_finite = store_results(columns);
      }
    });
    return is_finite;
  }

  // Whether all the rows see the same keys.
  [[nodiscard]] bool is_uniform() const {
    return length(block_.positions) == 1 && (job_.mask.stream_stride == 0 || rows_ == 1);
  }

 private:
  static constexpr int64_t kValueKeys = 128;    // whose values are widened at once
  static constexpr int64_t kStreamedKeys = 32;  // or are read in place, while they stay in cache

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
  [[nodiscard]] Matrix scores() const { return {scores_, pitch(count_)}; }

  // The last key stands in for any beyond it.
  template <class T>
  [[nodiscard]] PLAIT_INLINE const T* row_of(const Heads& heads, int64_t paged_offset,
                                             int64_t index) const {
    const int64_t key = listed_[core::min(index, count_ - 1)];
    if (job_.paged.rows == nullptr) return heads.at<T>(key, head_);
    return reinterpret_cast<const T*>(job_.paged.rows[key] + paged_offset);
  }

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

  template <class T>
  void list_keys() {
    for (int64_t row = 0; row < rows_; ++row) {
      convert(job_.q.at<T>(position_of(row), head_of(row)), queries_.at(row), job_.key_width);
      queries_.at(row)[job_.key_width] = 0;  // an odd width ends in half a word
    }
    if (job_.mask.data == nullptr) {
      int32_t* const listed = listed_;
      const auto first = static_cast<int32_t>(span_.begin);
      const int32_t count = count_ = static_cast<int32_t>(std::max<int64_t>(length(span_), 0));
      for (int32_t j = 0; j < count; ++j) listed[j] = first + j;
      return;
    }
    int32_t* const is_seen = listed_;
    const auto [begin, end] = span_;
    for (int64_t j = begin; j < end; ++j) is_seen[j] = 0;
    for (int64_t row = 0; row < rows_; ++row) {
      if (!has_own_biases(row)) continue;
      read_biases(row);
      for (int64_t j = begin; j < end; ++j) is_seen[j] |= biases_[j] != -INFINITY ? 1 : 0;
    }
    int32_t count = 0;
    for (int64_t j = begin; j < end; ++j) {
      if (is_seen[j] != 0) listed_[count++] = static_cast<int32_t>(j);
    }
    count_ = count;
  }

  // With one tile of rows, the keys stay in their own type until the tile reads them.
  template <class T>
  void score(Range keys) const {
    constexpr int kPerWord = 4 / sizeof(T);
    const int64_t width = job_.key_width;
    const bool stays_narrow = rows_ <= kAttentionRows;
    for (int64_t first = keys.begin; first < keys.end; first += kPairLanes) {
      for (int half = 0; half < 2; ++half) {
        const auto key_of = [&](int lane) PLAIT_INLINE_LAMBDA {
          return row_of<T>(job_.k, job_.paged.key_offset, first + half * kLanes + lane);
        };
        const auto keep = [to = reinterpret_cast<Vec*>(panel_) + half](int64_t d, Vec values)
                              PLAIT_INLINE_LAMBDA { to[2 * d] = values; };
        stays_narrow ? for_each_word_across(key_of, width * sizeof(T), keep)
                     : for_each_value_across<T>(key_of, width, keep);
      }
      const std::byte* coming[kPairLanes];
      for (int k = 0; k < kPairLanes; ++k)
        coming[k] = reinterpret_cast<const std::byte*>(
            row_of<T>(job_.k, job_.paged.key_offset, first + 2 * kPairLanes + k));
      const Matrix to = {scores_ + first, pitch(count_)};
      if (!stays_narrow) {
        for (const std::byte* const key : coming) {
          for (size_t at = 0; at < width * sizeof(T); at += 64) prefetch(key + at);
        }
        add_weighted(queries_, rows_, {0, width}, PanelReader{panel_, 0}, to);
        continue;
      }
      const auto read = [panel = panel_, next = &coming[0]](uint64_t d) PLAIT_INLINE_LAMBDA {
        const uint64_t word = d / kPerWord;
        PLAIT_UNROLL
        for (int k = 0; k < (kPairLanes + 15) / 16; ++k) {
          const uint64_t line = word * kPairLanes / 16 + k;
          prefetch(next[line % kPairLanes] + line / kPairLanes * 64);
        }
        if constexpr (kPerWord == 1) {
          return PanelReader{panel, 0}(d);
        } else {
          const Pair low = widen_even_odd(panel[word].low, T{});
          const Pair high = widen_even_odd(panel[word].high, T{});
          return std::array<Column, 4>{{{low.low}, {high.low}, {low.high}, {high.high}}};
        }
      };
      add_weighted(queries_, rows_, {0, width}, read, to);
    }
  }

  // Turns a row's products into the softmax's numerators, and finds their total.
  void exponentiate(int64_t row, bool is_first) const {
    if (is_first || has_own_biases(row)) {
      read_biases(row);
      if (count_ == length(span_)) {
        std::memmove(biases_, biases_ + span_.begin, count_ * sizeof(float));
      } else {
        for (int64_t j = 0; j < count_; ++j) biases_[j] = biases_[listed_[j]];
      }
      store_one(biases_ + count_, splat(-INFINITY));
    }
    float* const scores = this->scores().at(row);
    const float* const biases = biases_;
    const int64_t count = count_;
    const float sink = job_.sinks == nullptr ? -INFINITY : job_.sinks[head_of(row)];
    const Vec scale = splat(job_.scale);
    Vec largest = maximum(splat(sink), splat(-FLT_MAX));
    for (int64_t j = 0; j < count; j += kLanes) {
      const Vec bias = load(biases + j);
      const Vec score = bias == splat(-INFINITY) ? bias : fma(load(scores + j), scale, bias);
      store_one(scores + j, score);
      largest = maximum(score, largest);
    }
    float top = largest[0];
    for (int lane = 1; lane < kLanes; ++lane) top = largest[lane] > top ? largest[lane] : top;
#pragma GCC unroll 2
    for (int64_t j = 0; j < count; j += kLanes)
      store_one(scores + j, exp_of_negative(load(scores + j) - splat(top)));
    const double total = exact_sum(scores, count);
    totals_[row] = static_cast<float>(total + exp_of_negative(splat(sink - top))[0]);
  }

  template <class T>
  void weigh(Range columns) const {
    const int64_t step = rows_ <= kAttentionRows ? kStreamedKeys : kValueKeys;
    for (int64_t first = 0; first == 0 || first < count_; first += step) {
      const Range some = core::up_to(first, step, count_);
      const T* values[kValueKeys + 2 * kStreamedKeys];
      for (int64_t k = 0; k < length(some) + 2 * kStreamedKeys && count_ > 0; ++k)
        values[k] = row_of<T>(job_.v, job_.paged.value_offset, first + k);
      for_each_pair(columns, [&](int64_t column, auto access) {
        const Matrix to = {sums_.data + column, sums_.stride};
        if constexpr (std::is_same_v<decltype(access), FullAccess<>>) {
          const auto read = [rows = &values[0], first, column](int64_t k) PLAIT_INLINE_LAMBDA {
            const T* const from = rows[k - first] + column;
            const T* const later = rows[k - first + 2 * kStreamedKeys] + column;
            for (size_t at = 0; at < kPairLanes; at += 64 / sizeof(T)) prefetch(later + at);
            return std::array<Column, 2>{{{load(from)}, {load(from + kLanes)}}};
          };
          if (rows_ <= kAttentionRows) return add_weighted(scores(), rows_, some, read, to);
        }
        for (int64_t k = 0; k < length(some); ++k) panel_[k] = access.read(values[k] + column);
        add_weighted(scores(), rows_, some, PanelReader{panel_, first}, to);
      });
    }
  }

  // A query that sees nothing gets zeros.
  [[nodiscard]] bool store_results(Range columns) const {
    Pair poison = {};
    core::with_type(job_.out.dtype, [&]<class T>() {
      for (int64_t row = 0; row < rows_; ++row) {
        const Vec factor = splat(totals_[row] == 0 ? 0 : 1 / totals_[row]);
        const float* const sums = sums_.at(row);
        T* const to = job_.out.at<T>(position_of(row), head_of(row));
        for_each_pair(columns, [&](int64_t column, auto access) PLAIT_INLINE_LAMBDA {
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
  Range span_;    // of the keys, by their positions alone
  int64_t head_;  // of the keys and values
  Matrix queries_;
  float* totals_;
  int32_t& count_;  // of the listed keys
  int32_t* listed_;
  float* scores_;
  Pair* panel_;
  Matrix sums_;
  float* biases_;
};

inline bool attend_in_stages(const AttentionJob& job, const QueryBlock& block, AttentionStage stage,
                             int64_t share, int64_t shares, float* shared, float* own) {
  BlockAttention attention(job, block, shared, own);
  return attention.run(stage, share, shares) || attention.is_uniform();
}

// A value that is not finite would spoil the rows from which it is hidden, so then each goes alone.
inline void attend(const AttentionJob& job, const QueryBlock& block, float* shared, float* own) {
  const auto run = [&](const QueryBlock& some) {
    bool is_right = true;
    for (const AttentionStage stage : kAttentionStages)
      is_right = attend_in_stages(job, some, stage, 0, 1, shared, own);
    return is_right;
  };
  if (run(block)) return;
  for (int64_t position = block.positions.begin; position < block.positions.end; ++position) {
    for (int64_t head = block.heads.begin; head < block.heads.end; ++head)
      run({{position, position + 1}, {head, head + 1}});
  }
}

}  // namespace plait::cpu::PLAIT_ISA
