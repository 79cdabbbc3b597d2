#include "runtime/engine/scheduler.h"

#include <algorithm>
#include <bit>

namespace plait::runtime {
namespace {

constexpr int64_t kMostRunning = 256;
// Up to here, reading the weights takes most of a step's time, and more rows cost little.
constexpr int64_t kMostRowsWithDrafts = 8;
// While some sequences generate, prompts get only this share of a step, so that they do not stall.
constexpr int64_t kPromptShare = 4;

}  // namespace

int64_t Scheduler::longest_sequence(int64_t wanted) const {
  const auto fits = [&](int64_t tokens) {
    return layout_.bytes_of_sequence(tokens) + layout_.bytes_of_step(limits_.step_tokens) <=
           limits_.cache_bytes;
  };
  int64_t longest = 0;
  for (int64_t more = std::bit_floor<uint64_t>(wanted); more > 0; more /= 2) {
    if (longest + more <= wanted && fits(longest + more)) longest += more;
  }
  return longest;
}

void Scheduler::remove(const std::set<int64_t>& numbers) {
  if (numbers.empty()) return;
  const auto is_listed = [&](const auto& sequence) { return numbers.contains(sequence->number); };
  std::erase_if(running_, is_listed);
  std::erase_if(waiting_, is_listed);
}

// As if it shared nothing, so that forgetting prefixes always makes enough room.
int64_t Scheduler::bytes_for(const Sequence& sequence) const {
  return layout_.bytes_of_sequence(
      core::min(std::ssize(sequence.tokens) + kMostRowsWithDrafts, sequence.most_tokens));
}

void Scheduler::admit() {
  int64_t room = limits_.cache_bytes - layout_.bytes_of_step(limits_.step_tokens);
  for (const auto& sequence : running_) room -= bytes_for(*sequence);
  while (room < 0) {
    waiting_.push_front(std::move(running_.back()));
    running_.pop_back();
    waiting_.front()->place = {};
    room += bytes_for(*waiting_.front());
  }
  while (!waiting_.empty() && running() < kMostRunning && bytes_for(*waiting_.front()) <= room) {
    room -= bytes_for(*waiting_.front());
    waiting_.front()->place.blocks.resize(layout_.pools().size());
    running_.push_back(std::move(waiting_.front()));
    waiting_.pop_front();
  }
}

std::vector<Scheduler::Turn> Scheduler::choose_turns() {
  admit();
  std::vector<Turn> turns;
  std::vector<Sequence*> reading;
  for (const auto& sequence : running_) {
    PrefixCache::Place& place = sequence->place;
    const int64_t before = place.position;
    prefixes_.skip_ahead(std::span(sequence->tokens).first(sequence->first_wanted), place);
    if (sequence->first_wanted < sequence->prompt_tokens) {
      sequence->cached_tokens =
          core::min(sequence->cached_tokens + place.position - before, place.position);
    }
    if (sequence->tokens_left() > 1) {
      reading.push_back(sequence.get());
    } else if (std::ssize(turns) < limits_.step_tokens) {
      turns.push_back({sequence.get(), {}, 1});
    }
  }
  if (reading.empty()) {
    add_drafts(turns);
  } else {
    const int64_t share =
        turns.empty() ? limits_.step_tokens : core::divide_up(limits_.step_tokens, kPromptShare);
    add_prompts(std::move(reading), core::min(share, limits_.step_tokens - std::ssize(turns)),
                turns);
  }
  return turns;
}

void Scheduler::add_drafts(std::vector<Turn>& turns) const {
  int64_t spare = core::min(kMostRowsWithDrafts, limits_.step_tokens) - std::ssize(turns);
  for (Turn& turn : turns) {
    Sequence& sequence = *turn.sequence;
    const int64_t most = core::min(spare, sequence.most_tokens - std::ssize(sequence.tokens) - 1);
    if (!sequence.speculates || most <= 0) continue;
    turn.drafts = sequence.drafter.draft(sequence.tokens, most);
    turn.count += std::ssize(turn.drafts);
    spare -= std::ssize(turn.drafts);
  }
}

// The shortest go first, so that none waits behind a long one, but the oldest is sure of half.
void Scheduler::add_prompts(std::vector<Sequence*> reading, int64_t budget,
                            std::vector<Turn>& turns) const {
  const Sequence* const oldest = reading.front();
  int64_t kept = core::min(oldest->tokens_left(), core::divide_up(budget, 2));
  std::ranges::sort(reading, {}, [](const Sequence* each) {
    return std::pair(each->tokens_left(), each->number);
  });
  const int64_t first = std::ssize(turns);
  for (Sequence* const sequence : reading) {
    if (sequence == oldest) kept = 0;
    const int64_t count = core::min(sequence->tokens_left(), budget - kept);
    const auto does_its_page = [&](const Turn& turn) {
      return can_wait_for(*sequence, *turn.sequence);
    };
    if (count <= 0 || std::any_of(turns.begin() + first, turns.end(), does_its_page)) continue;
    turns.push_back({sequence, {}, count});
    budget -= count;
  }
}

// Whether the other is at work on the very page that this one needs next.
bool Scheduler::can_wait_for(const Sequence& sequence, const Sequence& other) const {
  const int64_t page = layout_.page_tokens, start = sequence.place.position / page * page;
  return limits_.remembers_prefixes && sequence.place.prefix == other.place.prefix &&
         start + page <= core::min(sequence.first_wanted, std::ssize(other.tokens)) &&
         std::ranges::equal(std::span(sequence.tokens).subspan(start, page),
                            std::span(other.tokens).subspan(start, page));
}

Step Scheduler::make_step(std::span<const Turn> turns) {
  Step step;
  const std::vector<Pool>& pools = layout_.pools();
  for (const auto& [sequence, drafts, count] : turns) {
    const int64_t position = sequence->place.position, end = position + count;
    const auto known = std::span(sequence->tokens).subspan(position, count - std::ssize(drafts));
    step.tokens.insert(step.tokens.end(), known.begin(), known.end());
    step.tokens.insert(step.tokens.end(), drafts.begin(), drafts.end());
    Chunk& chunk = step.chunks.emplace_back(
        Chunk{static_cast<int32_t>(position),
              static_cast<int32_t>(count),
              static_cast<int32_t>(std::clamp<int64_t>(end - sequence->first_wanted, 0, count)),
              {}});
    for (size_t pool = 0; pool < pools.size(); ++pool) {
      HeldBlocks& held = sequence->place.blocks[pool];
      while (held.end() < pools[pool].blocks_for({position, end}).end) {
        while (used_bytes() + pools[pool].block_bytes > limits_.cache_bytes &&
               prefixes_.forget_oldest()) {
        }
        held.blocks.push_back(allocator_.take(pool));
      }
      BlockList& list = chunk.blocks.emplace_back(BlockList{static_cast<int32_t>(held.first), {}});
      list.ids.reserve(held.blocks.size());
      for (const Block& block : held.blocks) list.ids.push_back(*block);
    }
  }
  step.freed = allocator_.collect_freed();
  return step;
}

void Scheduler::settle(std::span<const Turn> turns) {
  for (const Turn& turn : turns) {
    PrefixCache::Place& place = turn.sequence->place;
    if (limits_.remembers_prefixes) prefixes_.remember(turn.sequence->tokens, place);
    for (size_t pool = 0; pool < place.blocks.size(); ++pool)
      place.blocks[pool].keep(layout_.pools()[pool].blocks_for({place.position, place.position}));
  }
  std::erase_if(running_, [](const auto& sequence) { return sequence->has_ended; });
}

}  // namespace plait::runtime
