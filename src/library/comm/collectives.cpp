// Every call starts with an exchange of headers, which describe its arguments. Each rank compares
// all of them, so a mismatch is refused on every rank. All then follow rank 0's plan.
//
// Headers carry the call's number, and failed calls are counted too. So a rank whose call fails
// before the exchange need not wait: the others see the gap in its next header.
#include "comm/collectives.h"

#include <cstring>
#include <sstream>

#include "comm/plan.h"
#include "comm/short_call.h"

namespace plait::comm {
namespace {

// What must be the same on every rank. K of a fused reduction, and N of a fused gather, need not
// be.
struct CallHeader {
  CallHeader(const char* operation, const core::Shape& arguments) : shape(arguments) {
    std::strncpy(name.data(), operation, name.size() - 1);
  }

  CallHeader(const Call& call, const core::Plan& own_plan) : CallHeader(call.name, call.x.shape) {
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

  [[nodiscard]] bool matches(const CallHeader& other) const {
    const int from = total_rows >= 0 ? 1 : 0;
    return name == other.name && device == other.device && dtype == other.dtype &&
           out_dtype == other.out_dtype && has_bias == other.has_bias &&
           total_rows == other.total_rows && shape.from(from) == other.shape.from(from);
  }

  // Equal for headers that match. A replayed graph compares these, as it passes no host.
  [[nodiscard]] uint64_t digest() const {
    uint64_t digest = std::hash<std::string_view>()(name.data());
    const core::Shape others = {dtype,      out_dtype,      has_bias ? 1 : 0,
                                total_rows, plan.tile_rows, plan.tile_columns};
    for (const core::Shape& numbers : {shape.from(total_rows >= 0 ? 1 : 0), others}) {
      for (const int64_t number : numbers) digest = (digest + number) * 0x9e3779b97f4a7c15;
    }
    return digest;
  }

  friend std::ostream& operator<<(std::ostream& stream, const CallHeader& header) {
    stream << header.name.data() << " on";
    if (header.dtype != PLAIT_NO_DTYPE) stream << " " << core::name_of(header.dtype);
    if (header.out_dtype != PLAIT_NO_DTYPE)
      stream << ", giving " << core::name_of(header.out_dtype);
    stream << " " << header.shape << (header.has_bias ? " with a bias" : "")
           << (header.device == PLAIT_CUDA ? " on a GPU" : "");
    return header.total_rows < 0 ? stream : stream << " with total_rows " << header.total_rows;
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
  uint64_t last_skipped = 0;  // the number of the rank's latest call that failed before its header
};

using Headers = std::span<const std::byte*>;

const CallHeader& header_of(Headers headers, size_t rank) {
  return *reinterpret_cast<const CallHeader*>(headers[rank]);
}

template <class... Parts>
std::string say(const Parts&... parts) {
  return (std::ostringstream() << ... << parts).str();
}

// Empty unless a rank has skipped call `number`, or gone past it.
std::string find_skip(Headers headers, uint64_t number) {
  const auto refusal = [](size_t rank) {
    return say("the ranks disagree: this call failed on rank ", rank, ", so it fails on all");
  };
  for (size_t rank = 0; rank < headers.size(); ++rank) {
    if (header_of(headers, rank).last_skipped >= number) return refusal(rank);
  }
  for (size_t rank = 0; rank < headers.size(); ++rank) {
    if (header_of(headers, rank).number > number) return refusal(rank);
  }
  return {};
}

// Empty if there is none.
std::string find_disagreement(Headers headers) {
  const CallHeader& first = header_of(headers, 0);
  for (size_t rank = 1; rank < headers.size(); ++rank) {
    if (header_of(headers, rank).matches(first)) continue;
    return say("the ranks disagree: rank 0 calls ", first, ", but rank ", rank, " calls ",
               header_of(headers, rank));
  }
  const int64_t total = first.total_rows;
  for (int64_t rank = 0; rank < std::ssize(headers) && total >= 0; ++rank) {
    const int64_t share = length(core::share_of(total, std::ssize(headers), rank));
    if (header_of(headers, rank).shape[0] == share) continue;
    return say("total_rows is ", total, ", of which rank ", rank, "'s share is ", share,
               ", but it has shape ", header_of(headers, rank).shape);
  }
  return {};
}

// A call whose values follow its header, or else null.
struct Short {
  static constexpr int64_t kOffset = core::round_up(sizeof(CallHeader), core::kCacheLine);

  const Call* call = nullptr;
  const core::Executor* executor = nullptr;
};

void publish(Group& group, const CallHeader& header, Short own = {}) {
  std::byte* const slot = group.gather().open();
  new (slot) CallHeader(header);
  if (own.call != nullptr) write_short(*own.call, slot + Short::kOffset, *own.executor);
  group.gather().publish_to_all(sizeof(CallHeader));
}

// Returns why the call is refused, if it is, and leaves the first rank's plan on `own`. A rank that
// is behind fails its calls until it has caught up, and the others offer their headers again.
std::string compare_headers(Group& group, CallHeader& own, Short with = {}) {
  own.last_skipped = group.last_skipped();
  for (;;) {
    publish(group, own, with);
    const Headers headers = group.gather().receive();
    std::string refusal = find_skip(headers, own.number);
    bool is_in_step = true;
    for (size_t rank = 0; rank < headers.size(); ++rank)
      is_in_step &= header_of(headers, rank).number == own.number;
    if (is_in_step && refusal.empty()) {
      refusal = find_disagreement(headers);
      own.plan = header_of(headers, 0).plan;
    }
    if (is_in_step && refusal.empty() && with.call != nullptr) {
      for (const std::byte*& values : headers) values += Short::kOffset;
      finish_short(*with.call, headers, group.rank(), *with.executor);
    }
    group.gather().release();
    if (is_in_step || !refusal.empty()) return refusal;
  }
}

}  // namespace

void run(const Call& call, Group& group, core::Context context) {
  CallHeader header(call, plan_for(call, group, context));
  header.number = group.count_call();
  if (is_short(call, group)) {
    return group.run([&] { return compare_headers(group, header, {&call, &context.executor}); },
                     [&] { group.require_no_failure(); });
  }
  group.run([&] { return compare_headers(group, header); },
            [&] {
              context.plan = header.plan;
              if (call.x.device.kind == PLAIT_CUDA)
                return group.peers(call.x.device.index).run(call, header.digest(), context);
              (call.pattern == Pattern::kAllGather ? gather : reduce)(call, group, context);
            });
}

void agree(Group& group, const char* name, const core::Shape& arguments) {
  CallHeader header(name, arguments);
  header.number = group.count_call();
  group.run([&] { return compare_headers(group, header); }, [] {});
}

void skip(Group& group) noexcept {
  CallHeader header("", {});
  header.number = header.last_skipped = group.count_skipped_call();
  // On one host the others can be told at once. An engine would be left holding our buffers.
  if (group.hosts() > 1 || group.size() == 1) return;
  try {
    group.run_without_reply([&] { publish(group, header); });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next call reports it
  }
}

}  // namespace plait::comm
