// The kernels that depend on the width of a vector, compiled against the model in vectors.h.
#include "cpu/kernels/products.cpp"  // NOLINT(bugprone-suspicious-include)

#ifdef MODEL_ATTENTION
#include "cpu/kernels/attention.h"

namespace plait::cpu::PLAIT_ISA {

void install(Kernels& kernels, ProductKernels& products) {
  products = kProducts;
  kernels.attend = attend;
  kernels.attend_in_stages = attend_in_stages;
  kernels.attention_shared_floats = BlockAttention::shared_floats;
  kernels.attention_own_floats = BlockAttention::own_floats;
}

}  // namespace plait::cpu::PLAIT_ISA
#else
namespace plait::cpu::PLAIT_ISA {

BFloat16Product unit() { return kBFloat16Product; }

}  // namespace plait::cpu::PLAIT_ISA
#endif
