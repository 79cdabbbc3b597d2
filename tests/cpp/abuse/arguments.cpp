// Fuzzes the C interface's arguments. A call must succeed, or fail with a message and its outputs
// untouched. It must never crash or hang. The argument is the number of calls for each operator.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "../expect.h"
#include "operators.h"

namespace {

using namespace abuse;

constexpr int64_t kRoom = 1 << 16;  // elements on each side of a tensor's start
constexpr int64_t kLimit = int64_t{1} << 48;
constexpr size_t kMostTensors = 24;

int64_t odd_number(Random& random) {
  return one_of<int64_t>(random, {0, 0, 1, 2, 3, 16, 17, -1, -2, 1000, INT32_MAX, int64_t{1} << 32,
                                  int64_t{1} << 40, kLimit + 1, INT64_MAX, INT64_MIN});
}

void damage_tensor(Arguments& arguments, Random& random) {
  const size_t index = random() % arguments.tensors.size();
  plait_tensor& tensor = arguments.tensors[index];
  const int64_t number = odd_number(random);
  switch (random() % 11) {
    case 0:
      tensor.struct_size = random() % sizeof tensor;
      break;
    case 1:
      tensor.data =
          random() % 2 == 0 ? nullptr : arguments.tensors[random() % arguments.tensors.size()].data;
      break;
    case 2:
      tensor.dtype = static_cast<plait_dtype>(number);
      break;
    case 3:
      tensor.device = static_cast<plait_device>(number);
      break;
    case 4:
      tensor.rank = static_cast<int32_t>(number);
      break;
    case 5:
      arguments.missing = static_cast<int>(index);
      break;
    case 6:
    case 7:
      tensor.shape[random() % 4] = number;
      break;
    case 8:
      tensor.panel_stride = number;
      break;
    default:
      tensor.strides[random() % 4] = number;
  }
}

void damage_options(Arguments& arguments, Random& random) {
  const int64_t number = odd_number(random);
  const auto real = one_of<double>(random, {0, -1, 1e-320, 1e300, NAN, INFINITY});
  plait_variant& variant = arguments.variant;
  switch (random() % 9) {
    case 0:
      variant.comb = static_cast<plait_comb>(number);
      break;
    case 1:
      variant.head = static_cast<plait_head>(number);
      break;
    case 2:
      variant.iterations = number;
      break;
    case 3:
      *one_of(random, {&variant.eps, &variant.rms_eps, &variant.post_gain, &variant.post_eps}) =
          real;
      break;
    case 4:
      arguments.context.blocks = number;
      break;
    case 5:
      arguments.split_k = number;
      break;
    default:
      *one_of(random, {&variant.struct_size, &arguments.context.struct_size,
                       &arguments.params_size}) = random() % 64;
  }
}

// Whether it is within the stated limits, yet describes more memory or work than this test has.
// That would be the caller's fault, which no library can see.
bool is_a_lie(const plait_tensor& tensor) {
  if (tensor.rank < 0 || tensor.rank > PLAIT_MAX_RANK) return false;
  double count = 1;
  double reach = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] <= 0) return false;
    count *= static_cast<double>(tensor.shape[axis]);
    reach += static_cast<double>(tensor.shape[axis] - 1) *
             std::abs(static_cast<double>(tensor.strides[axis]));
  }
  return count <= kLimit && reach <= kLimit && (count > kRoom || reach >= kRoom);
}

Arguments draw_arguments(const std::vector<Operand>& operands, float* memory, Random& random) {
  Arguments arguments;
  for (const Operand& operand : operands) {
    arguments.tensors.push_back(
        plait_dense(memory + (2 * arguments.tensors.size() + 1) * kRoom, operand.dtype,
                    static_cast<int32_t>(operand.shape.size()), operand.shape.data()));
  }
  for (uint64_t faults = random() % 3; faults > 0; --faults)
    (random() % 4 == 0 ? damage_options : damage_tensor)(arguments, random);
  return arguments;
}

}  // namespace

int main(int argc, char** argv) {
  const uint64_t calls = argc > 1 ? std::strtoul(argv[1], nullptr, 10) : 5000;
  std::vector<float> memory(2 * kMostTensors * kRoom);
  Random random(1);
  for (const Operator& op : kOperators) {
    uint64_t accepted = 0;
    uint64_t refused = 0;
    for (uint64_t call = 0; call < calls; ++call) {
      Sizes sizes = {{'B', 2}, {'T', 3}, {'n', 4}, {'D', 5}, {'N', 6}};
      for (uint64_t odd = random() % 3; odd > 0; --odd)
        sizes[one_of(random, {'B', 'T', 'n', 'D', 'N'})] =
            odd_number(random) / 4 + static_cast<int64_t>(random() % 2);
      const std::vector<Operand> operands = operands_of(op, sizes, random);
      Arguments arguments = draw_arguments(operands, memory.data(), random);
      if (std::ranges::any_of(arguments.tensors, is_a_lie)) continue;
      for (size_t k = 0; k < operands.size(); ++k) {
        std::fill_n(&memory[(2 * k + 1) * kRoom], 8,
                    operands[k].is_output ? 0.37F : 0);  // 0 is an expert
      }
      const plait_status status = op.call(arguments);
      ++(status == PLAIT_OK ? accepted : refused);
      if (status == PLAIT_OK) continue;
      const bool is_explained = std::string_view(plait_last_error()).starts_with(op.name) &&
                                (status == PLAIT_INVALID_VALUE || status == PLAIT_INVALID_TYPE);
      if (!is_explained)
        std::printf("call %llu: %s\n", static_cast<unsigned long long>(call), plait_last_error());
      EXPECT(is_explained);
      for (size_t k = 0; k < operands.size(); ++k)
        EXPECT(memory[(2 * k + 1) * kRoom] == (operands[k].is_output ? 0.37F : 0));
    }
    EXPECT(accepted > calls / 20 && refused > calls / 20);
  }
  return failures != 0 ? 1 : 0;
}
