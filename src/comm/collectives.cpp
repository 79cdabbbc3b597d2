// Before any data moves, the ranks compare their calls. All see the same cards, so all reach the
// same verdict, and all take the first rank's plan.
//
// Calls are numbered, failed ones too. A rank whose call fails before it gets here waits for
// nobody, and the others learn of it from the number on its next card.
#include "comm/collectives.h"

#include <algorithm>
#include <cstring>
#include <sstream>

#include "comm/plan.h"

namespace plait::comm {
namespace {

// What must be the same on every rank. K of a fused reduction, and N of a fused gather, need not
// be.
struct Card {
  Card(const char* operation, const core::Shape& arguments) : shape(arguments) {
    std::strncpy(name.data(), operation, name.size() - 1);
  }

  Card(const Call& call, const core::Plan& own_plan) : Card(call.name, call.x.shape) {
    dtype = call.x.dtype;
    device = call.x.device.kind;
    total_rows = call.total_rows;
    plan = own_plan;
    if (call.b && call.pattern != Pattern::kAllGather) {
      shape[-1] = call.b.shape[1];
      out_dtype = call.out.dtype;
      has_bias = static_cast<bool>(call.bias);
    }
  }

  [[nodiscard]] bool matches(const Card& other) const {
    const int from = total_rows >= 0 ? 1 : 0;
    return name == other.name && device == other.device && dtype == other.dtype &&
           out_dtype == other.out_dtype && has_bias == other.has_bias &&
           total_rows == other.total_rows && shape.from(from) == other.shape.from(from);
  }

  // Equal for cards that match. A replayed graph compares these, as it passes no host.
  [[nodiscard]] uint64_t digest() const {
    uint64_t digest = std::hash<std::string_view>()(name.data());
    const core::Shape others = {dtype,      out_dtype,      has_bias ? 1 : 0,
                                total_rows, plan.tile_rows, plan.tile_columns};
    for (const core::Shape& numbers : {shape.from(total_rows >= 0 ? 1 : 0), others}) {
      for (const int64_t number : numbers) digest = (digest + number) * 0x9e3779b97f4a7c15;
    }
    return digest;
  }

  friend std::ostream& operator<<(std::ostream& stream, const Card& card) {
    stream << card.name.data() << " on";
    if (card.dtype != PLAIT_NO_DTYPE) stream << " " << core::name_of(card.dtype);
    if (card.out_dtype != PLAIT_NO_DTYPE) stream << ", giving " << core::name_of(card.out_dtype);
    stream << " " << card.shape << (card.has_bias ? " with a bias" : "")
           << (card.device == PLAIT_CUDA ? " on a GPU" : "");
    return card.total_rows < 0 ? stream : stream << " with total_rows " << card.total_rows;
  }

  std::array<char, 24> name{};
  plait_device device = PLAIT_CPU;
  plait_dtype dtype = PLAIT_NO_DTYPE;
  plait_dtype out_dtype = PLAIT_NO_DTYPE;
  bool has_bias = false;
  int64_t total_rows = -1;
  core::Plan plan;
  core::Shape shape;
  uint64_t number = 0;
  uint64_t last_skipped = 0;  // the number of the rank's latest call that failed before its card
};

using Cards = std::span<const std::byte*>;

const Card& card_of(Cards cards, size_t rank) {
  return *reinterpret_cast<const Card*>(cards[rank]);
}

template <class... Parts>
std::string say(const Parts&... parts) {
  return (std::ostringstream() << ... << parts).str();
}

// Empty unless a rank has skipped call `number`, or gone past it.
std::string find_skip(Cards cards, uint64_t number) {
  const auto refusal = [](size_t rank) {
    return say("the ranks disagree: this call failed on rank ", rank, ", so it fails on all");
  };
  for (size_t rank = 0; rank < cards.size(); ++rank) {
    if (card_of(cards, rank).last_skipped >= number) return refusal(rank);
  }
  for (size_t rank = 0; rank < cards.size(); ++rank) {
    if (card_of(cards, rank).number > number) return refusal(rank);
  }
  return {};
}

// Empty if there is none.
std::string find_disagreement(Cards cards) {
  const Card& first = card_of(cards, 0);
  for (size_t rank = 1; rank < cards.size(); ++rank) {
    if (card_of(cards, rank).matches(first)) continue;
    return say("the ranks disagree: rank 0 calls ", first, ", but rank ", rank, " calls ",
               card_of(cards, rank));
  }
  const int64_t total = first.total_rows;
  for (int64_t rank = 0; rank < std::ssize(cards) && total >= 0; ++rank) {
    const int64_t share = length(core::share_of(total, std::ssize(cards), rank));
    if (card_of(cards, rank).shape[0] == share) continue;
    return say("total_rows is ", total, ", of which rank ", rank, "'s share is ", share,
               ", but it has shape ", card_of(cards, rank).shape);
  }
  return {};
}

void publish(Group& group, const Card& card) {
  new (group.gather().open()) Card(card);
  group.gather().publish_to_all(sizeof(Card));
}

// Returns why the call is refused, if it is, and leaves the first rank's plan on `own`. A rank that
// is behind fails its calls until it has caught up, and the others offer their cards again.
std::string compare_cards(Group& group, Card& own) {
  own.last_skipped = group.last_skipped();
  for (;;) {
    publish(group, own);
    const Cards cards = group.gather().receive();
    std::string refusal = find_skip(cards, own.number);
    bool is_in_step = true;
    for (size_t rank = 0; rank < cards.size(); ++rank)
      is_in_step &= card_of(cards, rank).number == own.number;
    if (is_in_step && refusal.empty()) {
      refusal = find_disagreement(cards);
      own.plan = card_of(cards, 0).plan;
    }
    group.gather().release();
    if (is_in_step || !refusal.empty()) return refusal;
  }
}

}  // namespace

void run(const Call& call, Group& group, core::Context context) {
  Card card(call, plan_for(call, group, context.plan));
  card.number = group.count_call();
  group.run([&] { return compare_cards(group, card); },
            [&] {
              context.plan = card.plan;
              if (call.x.device.kind == PLAIT_CUDA)
                return group.peers(call.x.device.index).run(call, card.digest(), context);
              (call.pattern == Pattern::kAllGather ? gather : reduce)(call, group, context);
            });
}

void agree(Group& group, const char* name, const core::Shape& arguments) {
  Card card(name, arguments);
  card.number = group.count_call();
  group.run([&] { return compare_cards(group, card); }, [] {});
}

void skip(Group& group) noexcept {
  Card card("", {});
  card.number = card.last_skipped = group.count_skipped_call();
  // On one host the others can be told at once. An engine would be left holding our buffers.
  if (group.hosts() > 1 || group.size() == 1) return;
  try {
    group.run_without_reply([&] { publish(group, card); });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next call reports it
  }
}

}  // namespace plait::comm
