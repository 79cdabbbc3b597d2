// The twelve kernel symbols. Programs declare them for themselves.
#include <initializer_list>

#include "acl/state.h"
#include "plait/plait.hpp"

using namespace plait::acl;

namespace {

struct Kernel {
  decltype(&plait_static_pre) run;
  bool reads_streams;
  bool writes_streams;
};

constexpr Kernel kPre = {plait_static_pre, true, false};
constexpr Kernel kPost = {plait_static_post, false, true};
constexpr Kernel kRes = {plait_static_res, true, true};

plait::Tensor on_device(plait::Tensor tensor) {
  tensor.device = device().kind();
  return tensor;
}

struct Sizes {
  int64_t batch, seq_len, dim, streams;
};

int64_t product(const Sizes& sizes, std::initializer_list<int64_t> factors) {
  int64_t result = 1;
  for (const int64_t factor : factors) {
    require(factor >= 0 && !__builtin_mul_overflow(result, factor, &result), "batch is ",
            sizes.batch, ", seq_len ", sizes.seq_len, ", dim ", sizes.dim, " and num_streams ",
            sizes.streams, "; a size is negative or their product overflows");
  }
  return result;
}

void run(const Kernel& kernel, plait_dtype dtype, uint32_t blocks, const uint8_t* in,
         const uint8_t* h, const uint8_t* out, const Sizes& sizes) {
  require(sizes.streams >= 1, "num_streams is ", sizes.streams, "; expected at least 1");
  const auto data = [&](const char* name, const uint8_t* memory, bool has_streams) {
    const int64_t rows = product(sizes, {sizes.batch, has_streams ? sizes.streams : 1});
    require_room(name, memory,
                 product(sizes, {rows, sizes.seq_len, sizes.dim, dtype == PLAIT_FP32 ? 4 : 2}));
    return on_device({memory, dtype, {rows, sizes.seq_len, sizes.dim}});
  };
  const plait::Tensor input = data("in", in, kernel.reads_streams);
  const plait::Tensor output = data("out", out, kernel.writes_streams);

  const bool is_matrix = kernel.reads_streams && kernel.writes_streams;
  const plait_dtype h_dtype = dtype == PLAIT_FP16 ? PLAIT_FP16 : PLAIT_FP32;
  require_room("h", h,
               product(sizes, {sizes.streams, is_matrix ? sizes.streams : 1,
                               h_dtype == PLAIT_FP32 ? 4 : 2}));
  const plait::Tensor weights =
      on_device(is_matrix ? plait::Tensor(h, h_dtype, {sizes.streams, sizes.streams})
                          : plait::Tensor(h, h_dtype, {sizes.streams}));
  plait::Context context;
  context.blocks = blocks;
  const plait_status status = kernel.run(&input, &weights, &output, &context);
  if (status == PLAIT_OUT_OF_MEMORY) throw std::bad_alloc();
  require(status == PLAIT_OK, plait_last_error());
}

template <class Body>
void launch(const char* function, void* stream, const Body& body) {
  try {
    {
      const std::scoped_lock lock(state().mutex);
      find_handle(state().streams, "stream", stream);
    }
    body();
  } catch (const std::exception&) {
    const std::scoped_lock lock(state().mutex);
    auto& pending = state().streams[state().streams.contains(stream) ? stream : nullptr];
    if (!pending) pending = current_failure(function);
  }
}

}  // namespace

#define PLAIT_KERNEL(symbol, kernel, dtype)                                                        \
  extern "C" PLAIT_ACL_API void symbol(uint32_t blockDim, void* stream, uint8_t* in, uint8_t* h,   \
                                       uint8_t* out, int64_t batch, int64_t seq_len, int64_t dim,  \
                                       int64_t num_streams) {                                      \
    launch(#symbol, stream,                                                                        \
           [&] { run(kernel, dtype, blockDim, in, h, out, {batch, seq_len, dim, num_streams}); }); \
  }

PLAIT_KERNEL(mhc_pre_do, kPre, PLAIT_FP32)
PLAIT_KERNEL(mhc_pre_do_fp32, kPre, PLAIT_FP32)
PLAIT_KERNEL(mhc_pre_do_fp16, kPre, PLAIT_FP16)
PLAIT_KERNEL(mhc_pre_do_bf16, kPre, PLAIT_BF16)
PLAIT_KERNEL(mhc_post_do, kPost, PLAIT_FP32)
PLAIT_KERNEL(mhc_post_do_fp32, kPost, PLAIT_FP32)
PLAIT_KERNEL(mhc_post_do_fp16, kPost, PLAIT_FP16)
PLAIT_KERNEL(mhc_post_do_bf16, kPost, PLAIT_BF16)
PLAIT_KERNEL(mhc_res_do, kRes, PLAIT_FP32)
PLAIT_KERNEL(mhc_res_do_fp32, kRes, PLAIT_FP32)
PLAIT_KERNEL(mhc_res_do_fp16, kRes, PLAIT_FP16)
PLAIT_KERNEL(mhc_res_do_bf16, kRes, PLAIT_BF16)
