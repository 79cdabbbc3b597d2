#include "runtime/step.h"

#include <algorithm>

namespace plait::runtime {
namespace {

// Both directions go through the fields in this order. `number` reads or writes one of them, and
// `list` the length of a vector, which it returns.
void visit_fields(auto& step, const auto& number, const auto& list) {
  for (auto& token : list(step.tokens)) number(token);
  for (auto& chunk : list(step.chunks)) {
    number(chunk.position);
    number(chunk.count);
    number(chunk.wanted);
    for (auto& blocks : list(chunk.blocks)) {
      number(blocks.first);
      for (auto& id : list(blocks.ids)) number(id);
    }
  }
  for (auto& ids : list(step.freed)) {
    for (auto& id : list(ids)) number(id);
  }
}

}  // namespace

Step part_of(const Step& step, core::Range tokens) {
  Step part;
  part.tokens.assign(step.tokens.begin() + tokens.begin, step.tokens.begin() + tokens.end);
  // These count from the start of the chunk.
  auto begin = static_cast<int32_t>(tokens.begin), end = static_cast<int32_t>(tokens.end);
  for (const Chunk& chunk : step.chunks) {
    const int32_t first = std::max(begin, 0), last = std::min(end, chunk.count);
    const int32_t wanted = std::max(last - std::max(first, chunk.count - chunk.wanted), 0);
    if (first < last)
      part.chunks.push_back({chunk.position + first, last - first, wanted, chunk.blocks});
    begin -= chunk.count;
    end -= chunk.count;
  }
  return part;
}

std::vector<int32_t> encode(const Step& step) {
  std::vector<int32_t> words;
  const auto write = [&](int32_t number) { words.push_back(number); };
  visit_fields(step, write, [&](const auto& items) {
    write(static_cast<int32_t>(items.size()));
    return std::span(items);
  });
  return words;
}

Step decode(std::span<const int32_t> words) {
  Step step;
  auto next = words.begin();
  visit_fields(
      step, [&](int32_t& number) { number = *next++; },
      [&](auto& items) {
        items.resize(*next++);
        return std::span(items);
      });
  return step;
}

}  // namespace plait::runtime
