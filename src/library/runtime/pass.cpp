#include "runtime/pass.h"

#include "cpu/product.h"

namespace plait::runtime {

Pass::Pass(const Step& batch, plait_dtype type, const Cache& blocks, const Ranks& all_ranks,
           const Plans& tuned, Scratch& for_step, Scratch& for_sublayer)
    : step(batch),
      dtype(type),
      cache(blocks),
      ranks(all_ranks),
      plans(tuned),
      context(tuned.untuned()),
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
  if (const auto input = std::exchange(ungathered_, std::nullopt))
    return gather_and_multiply(input->first, input->second, jobs);
  if (!jobs.empty()) cpu::multiply(jobs, plans.for_products(jobs));
}

// Between hosts, a rank multiplies its own tokens while the others' are on their way. That reads
// the weights again, which is not worth it for a few tokens, or for an exchange through shared
// memory.
void Pass::gather_and_multiply(const RowList& input, int64_t width,
                               const std::vector<cpu::ProductJob>& jobs) const {
  constexpr int64_t kLeastOwnTokens = 32;
  const auto multiply_tokens = [&](std::initializer_list<Range> ranges) {
    std::vector<cpu::ProductJob> parts;
    for (const Range some : ranges) {
      for (cpu::ProductJob job : jobs) {
        job.rows = length(some);
        for (RowList* const array : {&job.x, &job.epilogue.out, &job.epilogue.gate})
          *array = from_row(*array, some.begin);
        if (job.rows > 0) parts.push_back(job);
      }
    }
    if (!parts.empty()) cpu::multiply(parts, plans.for_products(parts));
  };
  const auto share_of = [&, columns = Range{0, width}](int rank) {
    const Range all = ranks.tokens_of(count(), rank);
    return Share{{std::clamp(first_gathered_, all.begin, all.end), all.end}, {columns}};
  };
  const Range own = ranks.tokens_of(count(), ranks.rank());
  if (ranks.spans_hosts() && length(own) >= kLeastOwnTokens && !jobs.empty() &&
      jobs[0].x.offsets == nullptr) {
    ranks.gather(input, share_of, [&] { multiply_tokens({own}); });
    return multiply_tokens({{0, own.begin}, {own.end, count()}});
  }
  ranks.gather(input, share_of);
  if (!jobs.empty()) cpu::multiply(jobs, plans.for_products(jobs));
}

}  // namespace plait::runtime
