// A model's weights. The layers first ask for their matrices, which only notes their sizes. Once
// the total is known to fit, `load` reads them all, straight into the layout that the kernels use.
#pragma once

#include <deque>
#include <functional>

#include "core/executor.h"
#include "cpu/product_job.h"
#include "runtime/loading/stored.h"

namespace plait::runtime {

using Matrix = cpu::WeightMatrix;

enum class Precision : uint8_t {
  kAsAsked,   // `quantize` applies
  kAsStored,  // for the few matrices whose errors would count most
};

class Weights {
 public:
  explicit Weights(plait_quantize quantize) : quantize_(quantize) {}

  // A matrix for each of `parts`, which are consecutive ranges of K. They are empty until `load`.
  std::vector<const Matrix*> matrices(const StoredMatrix& stored,
                                      std::span<const core::Range> parts, Precision precision);

  // Small arrays are read at once.
  const float* floats(const StoredArray& stored);
  // Each must be from 0 to below `limit`.
  const int32_t* indices(const StoredArray& stored, int64_t limit);

  [[nodiscard]] int64_t bytes() const { return packed_bytes_ + other_bytes_; }
  // What a token at the start of a sequence reads: all but what has been noted.
  void note_unread(int64_t count) { unread_bytes_ += count; }
  [[nodiscard]] int64_t token_bytes() const { return bytes() - unread_bytes_; }

  // Calls progress(done, total) now and then, which may throw.
  void load(const std::function<void(int64_t, int64_t)>& progress, const core::Executor& executor);

 private:
  // What one stored matrix becomes.
  struct Order {
    StoredMatrix stored;
    std::vector<Matrix*> parts;
  };

  static int64_t workspace_bytes(const Order& order, int64_t rows);
  static void pack_rows(const Order& order, core::Range rows, std::byte* workspace);

  plait_quantize quantize_;
  std::deque<Matrix> matrices_;
  std::vector<Order> orders_;
  core::Buffer packed_;
  std::vector<core::Buffer> others_;
  int64_t packed_bytes_ = 0, other_bytes_ = 0, unread_bytes_ = 0;
};

}  // namespace plait::runtime
