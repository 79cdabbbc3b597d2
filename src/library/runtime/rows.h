// Small steps on one row of activations.
#pragma once

#include <cmath>
#include <span>

#include "cpu/dispatch.h"
#include "cpu/product_job.h"

namespace plait::runtime {

using core::Range;
using cpu::RowList;

// Adjacent values of one type.
struct Row {
  Row(std::byte* memory, plait_dtype type) : data(memory), dtype(type) {}
  Row(const float* values)
      : Row(reinterpret_cast<std::byte*>(const_cast<float*>(values)), PLAIT_FP32) {}
  Row(const RowList& rows, int64_t row, int64_t column = 0)
      : Row(rows.data + (rows.offset_of(row) + column) * core::size_of(rows.dtype), rows.dtype) {}

  std::byte* data;
  plait_dtype dtype;
};

// The same rows, from a later column on. Absent rows stay absent.
inline RowList from_column(RowList rows, int64_t column) {
  if (rows.data != nullptr) rows.data += column * core::size_of(rows.dtype);
  return rows;
}

inline cpu::Epilogue from_column(const cpu::Epilogue& to, int64_t column) {
  return {.out = from_column(to.out, column),
          .bias = to.bias == nullptr ? nullptr : to.bias + column,
          .residual = from_column(to.residual, column)};
}

// From a later row on, of rows that lie a stride apart.
inline RowList from_row(const RowList& rows, int64_t row) {
  return from_column(rows, row * rows.stride);
}

// It converts, too.
inline void copy_row(Row from, Row to, int64_t count) {
  cpu::kernels().copy_row({from.data, from.dtype, 1}, {to.data, to.dtype, 1}, count);
}

inline void activate(float* values, int64_t count, plait_activation_function function) {
  const cpu::Rows row = {Row(values).data};
  cpu::kernels().activate(row, row, function, {0, 1}, {0, count});
}

// Attention's scale. A square root is exactly rounded on every machine.
inline float inverse_root(int64_t width) {
  return static_cast<float>(1 / std::sqrt(static_cast<double>(width)));
}

// The RMS norm. Its weight may be null.
struct Norm {
  void apply(const float* from, float* to) const {
    cpu::kernels().rms_norm({{Row(from).data}, {Row(to).data}, {}, {}, width, weight, eps}, {0, 1});
  }

  const float* weight = nullptr;
  int64_t width = 0;
  float eps = 0;
};

// Adds up fp32 partial sums in pairs, as a product does its slices of K, and finishes one row as
// that product would. An epilogue with a residual has fp32 results.
inline void add_partial_sums(std::span<const std::byte* const> terms, int64_t count,
                             const cpu::Epilogue& to, int64_t row) {
  const auto sum = cpu::kernels().sum_ranks;
  const Row out(to.out, row);
  sum({terms.data(), static_cast<int>(terms.size()), PLAIT_FP32, out.data, out.dtype}, {0, count},
      to.bias);
  if (to.residual.data == nullptr) return;
  const std::array<const std::byte*, 2> both = {out.data, Row(to.residual, row).data};
  sum({both.data(), 2, PLAIT_FP32, out.data, out.dtype}, {0, count}, nullptr);
}

}  // namespace plait::runtime
