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
  Card(const Call& call, const Plan& own_plan)
      : dtype(call.x.dtype), total_rows(call.total_rows), plan(own_plan) {
    std::strncpy(name.data(), call.name, name.size() - 1);
    const bool is_reduced_product = call.b && call.pattern != Pattern::kAllGather;
    shape = is_reduced_product ? call.x.shape.first(call.x.rank() - 1) + call.b.shape.from(1)
                               : call.x.shape;
    if (is_reduced_product) {
      out_dtype = call.out.dtype;
      has_bias = static_cast<bool>(call.bias);
    }
  }

  [[nodiscard]] bool matches(const Card& other) const {
    const int from = total_rows >= 0 ? 1 : 0;
    return name == other.name && dtype == other.dtype && out_dtype == other.out_dtype &&
           has_bias == other.has_bias && total_rows == other.total_rows &&
           shape.from(from) == other.shape.from(from);
  }

  friend std::ostream& operator<<(std::ostream& stream, const Card& card) {
    stream << card.name.data() << " on " << core::name_of(card.dtype);
    if (card.out_dtype != PLAIT_NO_DTYPE) stream << ", giving " << core::name_of(card.out_dtype);
    stream << " " << card.shape << (card.has_bias ? " with a bias" : "");
    return card.total_rows < 0 ? stream : stream << " with total_rows " << card.total_rows;
  }

  std::array<char, 24> name{};
  plait_dtype dtype;
  plait_dtype out_dtype = PLAIT_NO_DTYPE;
  bool has_bias = false;
  int64_t total_rows;
  Plan plan;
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

}  // namespace

void run(const Call& call, Group& group, const core::Context& context) {
  Plan plan = plan_for(call, group);
  const auto agree = [&] {
    Channel& channel = group.gather();
    new (channel.open()) Card(call, plan);
    channel.publish_to_all(sizeof(Card));
    const std::span<const std::byte*> cards = channel.receive();
    std::string disagreement = find_disagreement(cards);
    plan = reinterpret_cast<const Card*>(cards[0])->plan;
    channel.release();
    return disagreement;
  };
  group.run(agree, [&] {
    (call.pattern == Pattern::kAllGather ? gather : reduce)(call, plan, group, context);
  });
}

}  // namespace plait::comm
