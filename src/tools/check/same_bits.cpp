// A token's result depends on nothing but the token.
#include <algorithm>
#include <cmath>

#include "check/layer.h"
#include "check/report.h"
#include "check/threads.h"
#include "core/dtype.h"

namespace plait::check {
namespace {

void check_same_bits_of(Report& report, const Setup& setup, Random& random) {
  report.begin(setup.variant, " ", core::name_of(setup.dtype), " n=", setup.streams,
               " D=", setup.width);
  const State in(setup, random);
  const Parameters parameters(setup, setup.has_comb() ? 3 : 2, random);
  MhcParams params = parameters.params(true);
  const State whole = post_pre(setup, in, params);

  for (const int64_t count : {1, 2, 3, 5, 8, 17}) {
    for (const int64_t first : {count, setup.tokens - count}) {
      report.expect("same bits in any batch",
                    post_pre(setup, in.slice(first, count), params) == whole.slice(first, count));
    }
  }

  for (const int32_t threads : {1, 3, 64}) {
    const Threads context(threads);
    for (const int64_t count : {1, 19}) {
      report.expect("same bits on any threads",
                    post_pre(setup, in.slice(0, count), params, context) == whole.slice(0, count));
    }
  }

  State poisoned = in.slice(0, 20);
  poisoned.x.set(9 * setup.streams * setup.width, NAN);
  const State around = post_pre(setup, poisoned, params);
  report.expect("a NaN stays in its token", std::isnan(around.post.at(9)[0]) &&
                                                around.slice(0, 9) == whole.slice(0, 9) &&
                                                around.slice(10, 10) == whole.slice(10, 10));

  const Prepared prepared(parameters.fn);
  params.fn = prepared.tensor();
  report.expect("same bits when prepared",
                post_pre(setup, in.slice(0, 5), params) == whole.slice(0, 5));
}

}  // namespace

void check_same_bits(Report& report) {
  Random random(3);
  // On a GPU, more than a quarter of the cache, and more steps than the mailbox has.
  const int64_t tokens = std::max<int64_t>(100, 20 * multiprocessors());
  check_same_bits_of(report, {tokens, 4, 1536}, random);
  check_same_bits_of(report, {tokens, 4, 1061, PLAIT_FP32, "hy4", PLAIT_BF16, PLAIT_BF16}, random);
  check_same_bits_of(report, {100, 3, 777, PLAIT_FP16, "paper", PLAIT_FP16, PLAIT_FP16}, random);
}

}  // namespace plait::check
