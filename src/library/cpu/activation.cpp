// Launches the activation functions.
#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cpu/launch.h"
#include "cpu/staging.h"

namespace plait::cpu {

void activation(const core::ActivationCall& call, const core::Context& context) {
  if (call.x.count() == 0) return;
  Staging staging(call.x, call.x.rank() - 1, context.executor);
  Rows x;
  Rows out;
  staging.read(x, call.x);
  staging.write(out, call.out);
  const int64_t width = call.x.shape[-1];
  staging.for_each_slab([&](int64_t tokens) {
    for_each_rectangle(tokens, width, kStrip, tokens * width * 8, 0, context,
                       [&](Range some, Range columns, float*) {
                         kernels().activate(x, out, call.function, some, columns);
                       });
  });
}

}  // namespace plait::cpu
