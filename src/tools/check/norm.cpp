// The RMS norm, which only the CPU has.
#include <string_view>

#include "check/report.h"
#include "core/dtype.h"

namespace plait::check {

void check_norm(Report& report) {
  Random random(6);
  for (const plait_dtype dtype : kDtypes) {
    for (const int64_t width : {1, 45, 1100}) {
      report.begin(core::name_of(dtype), " D=", width);
      const Array x(dtype, {3, width}, random);
      const Array weight(PLAIT_BF16, {width}, random);
      const Array out(dtype, x.shape());
      try {
        rms_norm(x, weight, 0.1, out);
      } catch (const Error& error) {
        if (device_in_use->kind() == PLAIT_CPU) throw;
        return report.expect("a missing kernel is an error",
                             std::string_view(error.what()).ends_with("has no kernel"));
      }
      for (int64_t token = 0; token < 3; ++token) {
        report.expect_close("rms_norm", out.at(token),
                            reference::normalise(x.at(token), weight.values(), 0.1),
                            one_rounding(dtype, 4e-6));
      }
    }
  }
}

}  // namespace plait::check
