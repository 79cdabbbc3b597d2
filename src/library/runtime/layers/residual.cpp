#include "runtime/layers/residual.h"

#include "cpu/backend.h"

namespace plait::runtime {
namespace {

constexpr int64_t kMostCopiedTokens = 16;

int64_t logits_of(int64_t parts, int64_t streams) {
  return parts == 3 ? streams * (streams + 2) : streams * parts;
}

core::View view_of_floats(const float* values, const core::Shape& shape) {
  return core::dense_view(Row(values).data, PLAIT_FP32, shape);
}

}  // namespace

Connection load_connection(const Loader& loader, const Streams& streams, const std::string& prefix,
                           const Norm& norm, bool is_head) {
  if (streams.count == 0 || (is_head && streams.variant.head == PLAIT_HEAD_MEAN)) return {norm};
  const int64_t parts = is_head ? 1 : streams.variant.comb == PLAIT_COMB_IDENTITY ? 2 : 3;
  const int64_t logits = logits_of(parts, streams.count);
  return {norm, loader.floats(prefix + "fn", {logits, streams.count * loader.width}),
          loader.floats(prefix + "scale", {parts}), loader.floats(prefix + "base", {logits}),
          parts};
}

Residual::Residual(Pass& pass, const Streams& streams, int64_t width, const Output& embedding)
    : pass_(pass),
      streams_(streams),
      width_(width),
      own_(pass.ranks.tokens_of(pass.count(), pass.ranks.rank())),
      input_(take(pass.dtype, pass.count(), width)) {
  const int64_t tokens = length(own_), count = streams.count;
  const plait_dtype dtype = count == 0 ? PLAIT_FP32 : pass.dtype;
  x_ = take(dtype, tokens, std::max<int64_t>(count, 1) * width);
  y_ = take(dtype, tokens, width);
  pass.ranks.sum(embedding, pass.count(), width, {count == 0 ? x_ : y_}, pass.plans);
  if (count == 0) return;
  // Many tokens are updated in place, to save memory. A few divide among more threads if they are
  // not.
  next_x_ = tokens > kMostCopiedTokens ? x_ : take(dtype, tokens, count * width);
  for (RowList* const post : {&post_, &next_post_}) *post = take(PLAIT_FP32, tokens, count);
  for (RowList* const comb : {&comb_, &next_comb_}) {
    if (streams.variant.comb != PLAIT_COMB_IDENTITY)
      *comb = take(PLAIT_FP32, tokens, count * count);
  }
  pass.for_each(tokens, count * width / 4, 0, [&](int64_t token, float* /*workspace*/) {
    for (int64_t stream = 0; stream < count; ++stream)
      copy_row({y_, token}, {x_, token, stream * width}, width);
  });
}

RowList Residual::take(plait_dtype dtype, int64_t rows, int64_t width) const {
  return {pass_.step_scratch.take<std::byte>(rows * width * core::size_of(dtype)), dtype, width};
}

core::View Residual::view_of(const RowList& rows, const core::Shape& each) const {
  if (rows.data == nullptr) return {};
  return core::dense_view(rows.data, rows.dtype, core::Shape{length(own_)} + each);
}

RowList Residual::read(const Connection& connection) {
  const RowList own = from_row(input_, own_.begin);
  if (streams_.count > 0) {
    mix_streams(connection, own);
  } else {
    pass_.for_each(length(own_), width_, width_, [&](int64_t token, float* normalised) {
      connection.norm.apply(x_.at<float>(token), normalised);
      copy_row(normalised, {own, token}, width_);
    });
  }
  if (length(own_) < pass_.count()) pass_.gather_in_next_product(input_, width_);
  return input_;
}

// The last sublayer's post, this one's pre and its norm are one kernel.
void Residual::mix_streams(const Connection& connection, const RowList& input) {
  const int64_t count = streams_.count;
  const core::View before = view_of(x_, {count, width_});
  if (has_output_) std::swap(x_, next_x_);
  const core::View x = view_of(x_, {count, width_}), u = view_of(input, {width_});
  const core::Norm norm = {view_of_floats(connection.norm.weight, {width_}), connection.norm.eps};
  const core::PostCall post = {view_of(y_, {width_}), before, view_of(post_, {count}),
                               view_of(comb_, {count, count}), x};
  if (connection.fn == nullptr) {
    cpu::post(post, pass_.context);
    return cpu::mix({x, {}, u, norm}, pass_.context);
  }
  const int64_t logits = logits_of(connection.parts, count);
  core::PreCall pre;
  pre.x = x;
  pre.fn = view_of_floats(connection.fn, {logits, count * width_});
  pre.scale = view_of_floats(connection.scale, {connection.parts});
  pre.base = view_of_floats(connection.base, {logits});
  pre.variant = streams_.variant;
  pre.norm = norm;
  pre.u = u;
  if (connection.parts > 1) {
    pre.post = view_of(next_post_, {count});
    pre.comb = view_of(next_comb_, {count, count});
  }
  const tuning::Op op = has_output_ ? tuning::Op::kMhcPostPre : tuning::Op::kMhcPre;
  cpu::pre(has_output_ ? &post : nullptr, pre,
           pass_.plans.for_key([&] { return tuning::mhc_key(op, x); }));
  std::swap(post_, next_post_);
  std::swap(comb_, next_comb_);
}

void Residual::add(const Output& output) {
  const bool is_plain = streams_.count == 0;
  pass_.ranks.sum(output, pass_.count(), width_, {.out = y_, .residual = is_plain ? x_ : RowList{}},
                  pass_.plans);
  if (is_plain) std::swap(x_, y_);
  has_output_ = true;
}

}  // namespace plait::runtime
