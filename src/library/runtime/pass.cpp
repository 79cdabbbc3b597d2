#include "runtime/pass.h"

#include "cpu/product.h"

namespace plait::runtime {

Pass::Pass(const Step& batch, plait_dtype type, const Cache& blocks, const Ranks& all_ranks,
           const core::Context& threads, Scratch& for_step, Scratch& for_sublayer)
    : step(batch),
      dtype(type),
      cache(blocks),
      ranks(all_ranks),
      context(threads),
      step_scratch(for_step),
      sublayer_scratch(for_sublayer) {
  step_scratch.reset();
  sublayer_scratch.reset();
  for (const Chunk& chunk : step.chunks) {
    for (int32_t offset = 0; offset < chunk.count; ++offset)
      tokens.push_back({step.tokens[tokens.size()], chunk.position + offset, &chunk});
  }
}

RowList Pass::rows(plait_dtype type, int64_t width, int64_t height) {
  // Rows that are an odd number of cache lines apart do not compete for the same cache sets.
  const int64_t bytes =
      (core::divide_up(width * core::size_of(type), core::kCacheLine) | 1) * core::kCacheLine;
  return {array<std::byte>(height * bytes), type, bytes / core::size_of(type)};
}

void Pass::multiply(std::vector<cpu::ProductJob> jobs) const {
  std::erase_if(jobs, [](const cpu::ProductJob& job) { return job.weight.columns == 0; });
  cpu::multiply(jobs, context);
}

}  // namespace plait::runtime
