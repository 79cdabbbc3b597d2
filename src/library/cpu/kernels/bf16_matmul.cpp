// Compiled for the levels that add only instructions for bf16 products. They take every other
// kernel from the level below.
#include "cpu/kernels.h"
#include "cpu/kernels/matmul/block.h"

namespace plait::cpu::PLAIT_ISA {

const MatmulKernels kBFloat16Matmul = kMatmulOf<core::BFloat16>;

}  // namespace plait::cpu::PLAIT_ISA
