// The matmul on bf16 dot products. Its level takes every other kernel from `avx512`.
#include "cpu/kernels.h"
#include "cpu/kernels/matmul/block.h"

namespace plait::cpu::PLAIT_ISA {

const MatmulKernels kBFloat16Matmul = kMatmulOf<core::BFloat16>;

}  // namespace plait::cpu::PLAIT_ISA
