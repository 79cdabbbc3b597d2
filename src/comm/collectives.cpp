// Before any data moves, the ranks compare their calls. All see the same cards, so all reach the
// same verdict, and all take the first rank's plan.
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
};

// Empty if there is none.
std::string find_disagreement(std::span<const std::byte*> pieces) {
  const auto card = [&](size_t rank) { return reinterpret_cast<const Card*>(pieces[rank]); };
  const auto say = [](const auto&... parts) {
    return (std::ostringstream() << ... << parts).str();
  };
  for (size_t rank = 1; rank < pieces.size(); ++rank) {
    if (card(rank)->matches(*card(0))) continue;
    return say("the ranks disagree: rank 0 calls ", *card(0), ", but rank ", rank, " calls ",
               *card(rank));
  }
  const int64_t total = card(0)->total_rows;
  for (int64_t rank = 0; rank < std::ssize(pieces) && total >= 0; ++rank) {
    const int64_t share = length(core::share_of(total, std::ssize(pieces), rank));
    if (card(rank)->shape[0] == share) continue;
    return say("total_rows is ", total, ", of which rank ", rank, "'s share is ", share,
               ", but it has shape ", card(rank)->shape);
  }
  return {};
}

// Leaves the first rank's plan on `own`.
std::string compare_cards(Group& group, Card& own) {
  Channel& channel = group.gather();
  new (channel.open()) Card(own);
  channel.publish_to_all(sizeof(Card));
  const std::span<const std::byte*> cards = channel.receive();
  std::string disagreement = find_disagreement(cards);
  own.plan = reinterpret_cast<const Card*>(cards[0])->plan;
  channel.release();
  return disagreement;
}

}  // namespace

void run(const Call& call, Group& group, core::Context context) {
  Card card(call, plan_for(call, group, context.plan));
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
  group.run([&] { return compare_cards(group, card); }, [] {});
}

}  // namespace plait::comm
