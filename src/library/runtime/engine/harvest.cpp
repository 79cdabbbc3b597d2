#include "runtime/engine/harvest.h"

#include "cpu/launch.h"

namespace plait::runtime {

Harvest::Harvest(std::span<const Scheduler::Turn> turns, const Step& step, int64_t vocabulary)
    : turns_(turns), vocabulary_(vocabulary) {
  for (size_t index = 0; index < turns.size(); ++index) {
    const Scheduler::Turn& turn = turns[index];
    std::span<const int32_t> tokens = turn.sequence->tokens;
    if (!turn.drafts.empty()) {
      std::vector<int32_t>& longer = with_drafts_.emplace_back(turn.sequence->tokens);
      longer.insert(longer.end(), turn.drafts.begin(), turn.drafts.end());
      tokens = longer;
    }
    const Chunk& chunk = step.chunks[index];
    const int64_t end = chunk.position + chunk.count;
    for (int64_t position = end - chunk.wanted; position < end; ++position) {
      wanted_.push_back({&turn, position, tokens.first(position + 1),
                         std::vector<plait_token_value>(turn.sequence->alternatives)});
    }
  }
}

void Harvest::choose(Range rows, const RowList& logits, const core::Context& context) {
  const auto choose_share = [&](Range share, float* workspace) {
    for (int64_t row = share.begin; row < share.end; ++row) {
      Wanted& wanted = wanted_[rows.begin + row];
      const Sequence& sequence = *wanted.turn->sequence;
      const std::span<const float> own(logits.at<float>(row), vocabulary_);
      const int64_t next = wanted.position + 1;
      if (next < sequence.prompt_tokens && sequence.scores_prompt) {
        wanted.choice = Sampler::score(own, sequence.tokens[next], wanted.alternatives, workspace);
      } else if (next >= sequence.prompt_tokens && next < sequence.most_tokens) {
        wanted.choice = sequence.sampler.sample(own, wanted.history, sequence.prompt_tokens,
                                                wanted.alternatives, workspace);
      } else {
        wanted.choice.is_finite = true;  // whoever asked only for the logits may judge them
      }
    }
  };
  cpu::for_each_share(length(rows), 1, length(rows) * vocabulary_ * 16,
                      Sampler::workspace_floats(vocabulary_), context, choose_share);
}

void Harvest::copy_logits(Range rows, const RowList& logits,
                          const std::set<int64_t>& cancelled) const {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Sequence& sequence = *wanted_[row].turn->sequence;
    const int64_t position = wanted_[row].position;
    if (sequence.logits != nullptr && position < sequence.prompt_tokens &&
        !cancelled.contains(sequence.number))
      copy_row({logits, row - rows.begin}, sequence.logits + position * vocabulary_, vocabulary_);
  }
}

std::vector<plait_event> Harvest::commit() {
  // Whatever can fail comes before the first change.
  std::vector<plait_event> events;
  events.reserve(wanted_.size() + turns_.size());
  for (const Scheduler::Turn& turn : turns_) {
    std::vector<int32_t>& tokens = turn.sequence->tokens;
    if (tokens.capacity() <= tokens.size() + turn.drafts.size())
      tokens.reserve(2 * tokens.size() + turn.drafts.size());
  }
  for (auto first = wanted_.begin(); const Scheduler::Turn& turn : turns_) {
    const auto end =
        std::find_if(first, wanted_.end(), [&](const Wanted& row) { return row.turn != &turn; });
    commit_turn(turn, {first, end}, events);
    first = end;
  }
  return events;
}

void Harvest::commit_turn(const Scheduler::Turn& turn, std::span<const Wanted> rows,
                          std::vector<plait_event>& events) {
  Sequence& sequence = *turn.sequence;
  const auto end_with = [&](plait_event_kind kind) {
    events.push_back({sequence.number, kind, 0, 0, 0, nullptr, sequence.cached_tokens});
    sequence.has_ended = true;
  };
  const int64_t known = sequence.place.position + turn.count - std::ssize(turn.drafts);
  sequence.place.position = known;
  for (const Wanted& row : rows) {
    const int64_t next = row.position + 1;
    // A draft's row counts only if the draft is the token that was sampled in its place.
    if (next > known && row.history.back() != sequence.tokens.back()) break;
    sequence.first_wanted = next;
    sequence.place.position = std::max(next, known);
    if (!row.choice.is_finite) return end_with(PLAIT_NOT_FINITE);
    const bool is_new = next >= sequence.prompt_tokens;
    const auto [token, logprob] = row.choice.token;
    if (is_new ? next < sequence.most_tokens : sequence.scores_prompt) {
      events.push_back({sequence.number, is_new ? PLAIT_NEW_TOKEN : PLAIT_PROMPT_TOKEN, token,
                        logprob, static_cast<int32_t>(row.alternatives.size()),
                        row.alternatives.data(), sequence.cached_tokens});
    }
    if (!is_new) continue;
    if (next < sequence.most_tokens) {
      sequence.tokens.push_back(token);
      if (std::ranges::binary_search(sequence.stop_tokens, token)) return end_with(PLAIT_STOPPED);
    }
    if (std::ssize(sequence.tokens) == sequence.most_tokens) return end_with(PLAIT_AT_LENGTH);
  }
  if (turn.drafts.empty()) return;
  sequence.drafter.learn(std::ssize(turn.drafts), sequence.place.position - known);
  drafted += std::ssize(turn.drafts);
  accepted += sequence.place.position - known;
}

}  // namespace plait::runtime
