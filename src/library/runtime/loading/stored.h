// A checkpoint's tensors, where they lie. A family finds each by name, and says what shape it
// needs.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include "core/calls.h"
#include "core/descriptor.h"
#include "plait/model.h"

namespace plait::runtime {

// Row-major values in a file, or in the caller's memory.
struct StoredArray {
  // Any thread may call it. `first` counts bytes.
  void read(int64_t first, int64_t bytes, std::byte* to) const;

  std::string name;
  plait_dtype dtype = PLAIT_NO_DTYPE;
  core::Shape shape;
  const std::byte* data = nullptr;
  const char* path = nullptr;
  int file = -1;
  int64_t offset = 0;
};

// A matrix [N, K]. It may be some rows of a stored one, or of one in a stored stack.
struct StoredMatrix {
  [[nodiscard]] StoredMatrix some_rows(core::Range some) const {
    StoredMatrix part = *this;
    part.first_row += some.begin;
    part.rows = length(some);
    return part;
  }

  StoredArray codes, scales;  // of one whole matrix. It has no scales unless it is quantised
  core::WeightFormat format{};
  int64_t first_row = 0, rows = 0, depth = 0;
  int64_t block_rows = 1, block_columns = 1;
};

// Wherever a tensor's name has `from`, the family reads `to`. Both may include the dot that is
// imagined before every name.
struct Renaming {
  std::string_view from, to;
};

class StoredTensors {
 public:
  StoredTensors(std::span<const plait_stored_tensor> tensors, std::span<const Renaming> renamings);

  [[nodiscard]] bool has(const std::string& name) const { return tensors_.contains(name); }

  // One that is not quantised.
  StoredArray array(const std::string& name, const core::Shape& shape);
  StoredMatrix matrix(const std::string& name, int64_t rows, int64_t depth);
  StoredMatrix matrix_of_stack(const std::string& name, int64_t index, const core::Shape& shape);

  // A tensor that nothing asked for would have changed the results in the model's own code.
  void require_all_used() const;

 private:
  struct Tensor {
    StoredArray values, scales;
    int64_t block_rows, block_columns;
    bool is_used = false;
  };

  StoredArray open(const std::string& name, const plait_stored_array& given);
  Tensor& use(const std::string& name, const core::Shape& shape);
  static StoredMatrix describe(const Tensor& tensor, int64_t index);

  std::map<std::string, Tensor> tensors_;
  std::map<std::string, core::Descriptor> files_;
};

}  // namespace plait::runtime
