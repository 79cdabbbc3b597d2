#include "runtime/loading/stored.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstring>
#include <system_error>

#include "ops/linear.h"

namespace plait::runtime {
namespace {

using core::require;

std::string renamed(const std::string& stored, std::span<const Renaming> renamings) {
  std::string name = "." + stored;
  if (name.starts_with(".model.")) name.erase(0, 6);
  for (const auto [from, to] : renamings) {
    if (const size_t at = name.find(from); at != std::string::npos)
      name.replace(at, from.size(), to);
  }
  return name.substr(1);
}

// One matrix of a stack. Scales that the whole stack shares have no axis for it.
StoredArray item_of(StoredArray array, int64_t index) {
  if (array.shape.size() < 3) return array;
  array.shape = array.shape.from(1);
  array.offset += index * array.shape.product() * core::size_of(array.dtype);
  return array;
}

core::View without_data(const StoredArray& array) {
  core::View view = core::dense_view(nullptr, array.dtype, array.shape);
  view.name = array.name.c_str();
  return view;
}

}  // namespace

void StoredArray::read(int64_t first, int64_t bytes, std::byte* to) const {
  if (path == nullptr) {
    std::memcpy(to, data + offset + first, bytes);
    return;
  }
  // Unlike a map of the file, this takes no memory, and survives the file's being cut short.
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(file, to + done, bytes - done, offset + first + done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      core::fail(PLAIT_RUNTIME_ERROR, "could not read ", name, " from ", path, ": ",
                 count == 0 ? "the file ends inside it" : std::generic_category().message(errno));
    }
    done += count;
  }
}

StoredTensors::StoredTensors(std::span<const plait_stored_tensor> tensors,
                             std::span<const Renaming> renamings) {
  for (size_t index = 0; index < tensors.size(); ++index) {
    const plait_stored_tensor& given = tensors[index];
    require(given.name != nullptr, "source.tensors[", index, "] has no name");
    const std::string name = given.name;
    Tensor tensor = {open(name, given.values), {}, given.block_rows, given.block_columns};
    if (given.scales.dtype != PLAIT_NO_DTYPE)
      tensor.scales = open(name + "'s scales", given.scales);
    const auto [place, is_new] = tensors_.emplace(renamed(name, renamings), std::move(tensor));
    require(is_new, "the checkpoint has one tensor twice: as ", place->second.values.name,
            ", and as ", name);
  }
}

StoredArray StoredTensors::open(const std::string& name, const plait_stored_array& given) {
  require(core::find_type(given.dtype) != nullptr, name, " has dtype ", given.dtype,
          "; expected a plait_dtype");
  require(given.rank >= 0 && given.rank <= 3, name, " has ", given.rank,
          " axes; expected at most 3");
  StoredArray array = {name, given.dtype, {given.shape, given.rank}};
  int64_t bytes = core::size_of(given.dtype);
  for (const int64_t size : array.shape) {
    require(size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes), name, " has shape ",
            array.shape, ", which no array can have");
  }
  if (given.file == nullptr) {
    require(given.data != nullptr, name, " has neither a file nor data");
    array.data = static_cast<const std::byte*>(given.data);
    return array;
  }
  auto found = files_.find(given.file);
  if (found == files_.end()) {
    const int file = ::open(given.file, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    require(file >= 0, name, " is in ", given.file,
            ", which cannot be opened: ", std::generic_category().message(errno));
    found = files_.try_emplace(given.file, file, "opening a file").first;
  }
  array.path = found->first.c_str();
  array.file = found->second;
  array.offset = given.offset;
  struct stat status = {};
  fstat(array.file, &status);
  require(given.offset >= 0 && given.offset <= status.st_size - bytes, name, " has ", bytes,
          " bytes at offset ", given.offset, ", but ", given.file, " has only ", status.st_size);
  return array;
}

StoredTensors::Tensor& StoredTensors::use(const std::string& name, const core::Shape& shape) {
  const auto found = tensors_.find(name);
  require(found != tensors_.end(), "the checkpoint lacks ", name, ", which its config calls for");
  Tensor& tensor = found->second;
  core::Shape values = tensor.values.shape;
  const plait_dtype dtype = tensor.values.dtype;
  if (values.size() > 0 && (dtype == PLAIT_UINT8 || dtype == PLAIT_INT8)) values[-1] *= 2;
  require(values == shape, tensor.values.name, " has shape ", values, ", but the config calls for ",
          shape);
  tensor.is_used = true;
  return tensor;
}

StoredArray StoredTensors::array(const std::string& name, const core::Shape& shape) {
  const Tensor& tensor = use(name, shape);
  require(tensor.scales.dtype == PLAIT_NO_DTYPE, tensor.values.name,
          " is quantised, which the runtime implements only for the matrices of linear layers");
  return tensor.values;
}

StoredMatrix StoredTensors::matrix(const std::string& name, int64_t rows, int64_t depth) {
  return describe(use(name, {rows, depth}), 0);
}

StoredMatrix StoredTensors::matrix_of_stack(const std::string& name, int64_t index,
                                            const core::Shape& shape) {
  const Tensor& tensor = use(name, shape);
  const StoredArray& scales = tensor.scales;
  require(scales.shape.size() < 3 || scales.shape[0] == shape[0], scales.name, " have shape ",
          scales.shape, ", but it has shape ", shape);
  return describe(tensor, index);
}

// The checks are those of `linear`.
StoredMatrix StoredTensors::describe(const Tensor& tensor, int64_t index) {
  StoredMatrix matrix = {item_of(tensor.values, index), item_of(tensor.scales, index)};
  const std::string& name = matrix.codes.name;
  ops::require_dtype(name.c_str(), matrix.codes.dtype, ops::kCodeTypes);
  core::Weight weight;
  weight.codes = without_data(matrix.codes);
  if (matrix.scales.dtype != PLAIT_NO_DTYPE) {
    ops::require_dtype(matrix.scales.name.c_str(), matrix.scales.dtype,
                       {PLAIT_FP32, PLAIT_FP16, PLAIT_BF16, PLAIT_E8M0, PLAIT_UINT8});
    weight.scales = without_data(matrix.scales);
  }
  ops::describe_weight(
      weight, {sizeof(plait_linear_options), tensor.block_rows, tensor.block_columns, 0, 0});
  matrix.format = weight.format;
  matrix.rows = weight.codes.shape[0];
  matrix.depth = weight.depth;
  if (weight.scales) {
    matrix.scales.shape = weight.scales.shape;
    matrix.block_rows = weight.block_rows;
    matrix.block_columns = weight.block_columns;
  }
  return matrix;
}

void StoredTensors::require_all_used() const {
  for (const auto& [name, tensor] : tensors_) {
    require(tensor.is_used, "the checkpoint has ", tensor.values.name,
            ", for which the runtime's model has no place. If its config is right, load it with "
            "plait.torch.from_pretrained");
  }
}

}  // namespace plait::runtime
