// `linear` on bf16 dot products, for CPUs that also have AVX-512's byte permutes. It has the bits
// of the kernels that it replaces.
#include "cpu/kernels.h"
#include "cpu/kernels/linear/table.h"

namespace plait::cpu::PLAIT_ISA {

const LinearKernelTable kBFloat16Linear = {{{},
                                            {},
                                            linear_kernels<WeightFormat::kBf16, 2>(),
                                            linear_kernels<WeightFormat::kFp8, 2>(),
                                            linear_kernels<WeightFormat::kFp4, 2>()}};

}  // namespace plait::cpu::PLAIT_ISA
