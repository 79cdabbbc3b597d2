// The products of bf16 on the tile unit. Their level takes every other kernel from `avx512`.
#include "cpu/kernels.h"
#include "cpu/kernels/linear/amx/products.h"
#include "cpu/kernels/matmul/block.h"

namespace plait::cpu::PLAIT_ISA {

const MatmulKernels kBFloat16Matmul = kMatmulOf<core::BFloat16>;

const LinearKernelTable kBFloat16Linear = {{{},
                                            {},
                                            kTileLinear<WeightFormat::kBf16>,
                                            kTileLinear<WeightFormat::kFp8>,
                                            kTileLinear<WeightFormat::kFp4>}};

}  // namespace plait::cpu::PLAIT_ISA
