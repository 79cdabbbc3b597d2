// Reads what `plait.torch.add_streams` writes in a config.
#include "ops/variant.h"
#include "runtime/families/family.h"

namespace plait::runtime {

Streams added_streams(const Settings& settings) {
  const Settings added = settings.within("plait_streams");
  if (added.is_empty()) return {};
  const Settings fields = added.within("variant");
  const plait_variant variant = {
      .struct_size = sizeof variant,
      .comb = static_cast<plait_comb>(fields.choice(
          "comb", {"sinkhorn", "sinkhorn_transposed", "identity", "sinkhorn_by_target"})),
      .head = PLAIT_HEAD_MEAN,  // whatever the variant's own is
      .iterations = static_cast<int32_t>(fields.size("iterations", 20)),
      .eps = fields.number("eps", 1e-6),
      .rms_eps = fields.number("rms_eps", 1e-6),
      .post_gain = fields.number("post_gain", 2, -1e30),
      .post_eps = fields.number("post_eps", 0),
      .pre_omits_eps = fields.flag("pre_omits_eps") ? 1 : 0,
      .rms_eps_is_outside = fields.flag("rms_eps_is_outside") ? 1 : 0,
      .comb_limit = fields.number("comb_limit", 0)};
  return {added.size("streams", {}, 1, PLAIT_MAX_STREAMS), ops::variant_of(&variant)};
}

}  // namespace plait::runtime
