// The keys are shared among the ranks and their threads. Each keeps its best, and the best of those
// are the picks. Scores are not scaled as in the paper, as only their order counts.
#include "runtime/layers/indexer.h"

#include <bit>

namespace plait::runtime {
namespace {

// A candidate is a score and a key's number in one integer. The better is the greater, and of equal
// scores the earlier key is the better. Zero is worse than any.
uint64_t candidate_of(float score, int64_t key) {
  const auto bits = std::bit_cast<uint32_t>(score);
  const uint32_t ordered = bits >> 31 != 0 ? ~bits : bits | 1U << 31;
  return uint64_t{ordered} << 32 | ~static_cast<uint32_t>(key);
}

int32_t key_of(uint64_t candidate) { return static_cast<int32_t>(~candidate); }

// Zeros make up for a lack.
void keep_best(std::span<uint64_t> candidates, int64_t count, uint64_t* to) {
  const int64_t kept = core::min(count, std::ssize(candidates));
  std::ranges::nth_element(candidates, candidates.begin() + kept, std::greater());
  std::fill(std::copy_n(candidates.begin(), kept, to), to + count, 0);
}

}  // namespace

Indexer::Indexer(const Loader& loader, const std::string& name, const IndexerSettings& settings,
                 GatheredLinear& inputs)
    : settings_(settings),
      keys_(loader, name + ".compressor", settings.keys, inputs),
      weights_column_(inputs.add(
          loader,
          loader.tensors.matrix(name + ".weights_proj.weight", settings.heads, loader.width),
          Precision::kAsStored)),
      queries_(loader.ranks) {
  const int64_t bytes_before = loader.weights.bytes();
  queries_.add(loader,
               loader.tensors.matrix(name + ".wq_b.weight", settings.heads * settings.keys.width,
                                     settings.latent_width));
  loader.weights.note_unread(loader.weights.bytes() - bytes_before);
}

std::vector<const int32_t*> Indexer::run(Pass& pass, const RowList& inputs,
                                         const RowList& latents) const {
  keys_.run(pass, inputs);
  const int64_t picks = settings_.picks;
  std::vector<const int32_t*> picked(pass.count());
  std::vector<int64_t> tokens;  // that have a choice to make
  for (int64_t token = 0; token < pass.count(); ++token) {
    if (keys_.entries_seen_by(pass.tokens[token]) > picks) tokens.push_back(token);
  }
  if (tokens.empty()) return picked;

  const int64_t count = std::ssize(tokens), each = pass.ranks.size() * picks;
  uint64_t* const candidates =
      find_candidates(pass, tokens, find_queries(pass, tokens, latents), inputs);
  pass.ranks.gather({reinterpret_cast<std::byte*>(candidates), PLAIT_INT64, each}, [&](int rank) {
    return Share{{0, count}, {{rank * picks, (rank + 1) * picks}}};
  });
  auto* const numbers = pass.array<int32_t>(count * picks);
  pass.for_each(count, 8 * each, 2 * picks, [&](int64_t index, float* workspace) {
    auto* const best = reinterpret_cast<uint64_t*>(workspace);
    int32_t* const own = numbers + index * picks;
    keep_best({candidates + index * each, static_cast<size_t>(each)}, picks, best);
    std::sort(own, std::transform(best, best + picks, own, key_of));
    picked[tokens[index]] = own;
  });
  return picked;
}

RowList Indexer::find_queries(Pass& pass, std::span<const int64_t> tokens,
                              const RowList& latents) const {
  const int64_t count = std::ssize(tokens), width = settings_.keys.width;
  auto* const offsets = pass.array<int64_t>(count);
  for (int64_t index = 0; index < count; ++index) offsets[index] = latents.offset_of(tokens[index]);
  const RowList queries = pass.rows(PLAIT_FP32, queries_.columns(), count);
  queries_.run(pass, {latents.data, latents.dtype, 0, offsets}, count, queries);
  const Rotary& rotary = *settings_.keys.rotary;
  const float* const angles = rotary.angles_of(pass);
  pass.for_each(
      count, settings_.heads * rotary.width(), 0, [&](int64_t index, float* /*workspace*/) {
        for (int64_t head = 1; head <= settings_.heads; ++head) {
          rotary.turn_neighbours(angles + tokens[index] * rotary.width(),
                                 queries.at<float>(index) + head * width - rotary.width());
        }
      });
  return queries;
}

// Returns [tokens, ranks, picks], of which it fills in this rank's.
uint64_t* Indexer::find_candidates(Pass& pass, std::span<const int64_t> tokens,
                                   const RowList& queries, const RowList& inputs) const {
  constexpr int64_t kLeastKeysInPart = 64;
  const int64_t count = std::ssize(tokens), picks = settings_.picks, width = settings_.keys.width;
  const Ranks& ranks = pass.ranks;
  const auto own_keys_of = [&](int64_t token) {
    return ranks.part_of(keys_.entries_seen_by(pass.tokens[token]));
  };
  int64_t most_keys = 0;
  for (const int64_t token : tokens) most_keys = std::max(most_keys, length(own_keys_of(token)));
  const core::Executor& executor = pass.context.executor;
  const int64_t parts = std::clamp<int64_t>(most_keys / kLeastKeysInPart, 1,
                                            core::divide_up(executor.threads(), count));
  const int64_t part_keys = core::round_up(core::divide_up(most_keys, parts), 32) + 32;
  const int64_t kept = core::min(picks, part_keys);
  const std::vector<const std::byte* const*> lists = keys_.list_entries(pass);
  auto* const of_parts = pass.array<uint64_t>(count * parts * kept);
  auto* const of_ranks = pass.array<uint64_t>(count * ranks.size() * picks);
  const int64_t workers = core::min(executor.threads(), count * parts);
  const core::WorkerWorkspace workspace(workers, 3 * part_keys + 32 * (width + 64));

  const auto score_part = [&](int64_t index, int64_t part, int64_t worker) {
    const int64_t token = tokens[index];
    const Range own = own_keys_of(token);
    const Range keys = core::share_of(length(own), parts, part, 32);
    const int64_t first = own.begin + keys.begin;
    float* const scores = workspace[worker];
    const std::span all(reinterpret_cast<uint64_t*>(scores + part_keys), length(keys));
    cpu::kernels().score_keys({queries.at<float>(index), inputs.at<float>(token) + weights_column_,
                               settings_.heads, width, lists[token] + first, pass.dtype},
                              length(keys), scores, scores + 3 * part_keys);
    for (int64_t k = 0; k < length(keys); ++k) all[k] = candidate_of(scores[k], first + k);
    keep_best(all, kept, of_parts + (index * parts + part) * kept);
  };
  const auto merge_parts = [&](int64_t index, int64_t /*share*/, int64_t /*worker*/) {
    keep_best({of_parts + index * parts * kept, static_cast<size_t>(parts * kept)}, picks,
              of_ranks + (index * ranks.size() + ranks.rank()) * picks);
  };
  executor.for_each_then(count, parts, 1, workers, score_part, merge_parts);
  return of_ranks;
}

}  // namespace plait::runtime
