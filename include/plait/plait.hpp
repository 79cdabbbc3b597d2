// Plait for C++: plait.h with references, defaults and exceptions.
#pragma once

#if __cplusplus < 202002L
#error "plait.hpp needs C++20: add -std=c++20, or include plait/plait.h"
#endif

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>

#include "plait/plait.h"

namespace plait {

class Error : public std::runtime_error {
 public:
  explicit Error(plait_status status) : std::runtime_error(plait_last_error()), status_(status) {}
  [[nodiscard]] plait_status status() const { return status_; }

 private:
  plait_status status_;
};

inline void throw_on_error(plait_status status) {
  if (status != PLAIT_OK) throw Error(status);
}

// A view of the caller's memory: row-major, until its strides are changed.
struct Tensor : plait_tensor {
  Tensor(const plait_tensor& tensor) : plait_tensor(tensor) {}
  Tensor(const void* memory, plait_dtype type, std::span<const int64_t> sizes)
      : plait_tensor(plait_dense(memory, type, static_cast<int32_t>(sizes.size()), sizes.data())) {}
  Tensor(const void* memory, plait_dtype type, std::initializer_list<int64_t> sizes)
      : Tensor(memory, type, std::span(sizes)) {}
  Tensor(const float* memory, std::initializer_list<int64_t> sizes)
      : Tensor(memory, PLAIT_FP32, sizes) {}

  // The same matrix, with its axes swapped.
  [[nodiscard]] Tensor transposed() const {
    Tensor swapped = *this;
    std::swap(swapped.shape[0], swapped.shape[1]);
    std::swap(swapped.strides[0], swapped.strides[1]);
    return swapped;
  }

  // The same view, of memory on a GPU.
  [[nodiscard]] Tensor on_cuda(int index = 0) const {
    Tensor moved = *this;
    moved.device = PLAIT_CUDA;
    moved.device_index = index;
    return moved;
  }
};

using OptionalTensor = std::optional<Tensor>;

struct Variant : plait_variant {
  Variant(const char* name = "deepseek_v4") : plait_variant{} {
    struct_size = sizeof(plait_variant);
    throw_on_error(plait_variant_named(name, this));
  }
};

struct Context : plait_context {
  Context() : plait_context{} { struct_size = sizeof(plait_context); }
};

struct MhcParams {
  OptionalTensor fn{}, scale{}, base{};
  Variant variant{};
  OptionalTensor norm_weight{};
  std::optional<double> norm_eps{};
  OptionalTensor saved{};
};

struct MhcParamGrads {
  OptionalTensor fn{}, scale{}, base{}, norm_weight{};
};

namespace detail {

template <class T>
const T* pointer(const std::optional<T>& value) {
  return value ? &*value : nullptr;
}

// An argument as C takes it: a struct by its address, and a number as it is.
template <class T>
auto argument(const T& value) {
  if constexpr (std::is_class_v<T>) {
    return &value;
  } else {
    return value;
  }
}

template <class T>
auto to_c(const T& value) {
  return argument(value);
}

inline const Tensor* to_c(const OptionalTensor& tensor) { return pointer(tensor); }

inline plait_mhc_params to_c(const MhcParams& params) {
  return {sizeof(plait_mhc_params), pointer(params.fn),   pointer(params.scale),
          pointer(params.base),     &params.variant,      pointer(params.norm_weight),
          pointer(params.norm_eps), pointer(params.saved)};
}

inline plait_mhc_param_grads to_c(const MhcParamGrads& grads) {
  return {sizeof(plait_mhc_param_grads), pointer(grads.fn), pointer(grads.scale),
          pointer(grads.base), pointer(grads.norm_weight)};
}

template <class... Parameters, class... Arguments>
void call(plait_status (*function)(Parameters...), const Arguments&... arguments) {
  throw_on_error(function(argument(to_c(arguments))...));
}

// The struct that `get` fills in.
template <class Info, class Get, class... Arguments>
Info query(Get get, Arguments... arguments) {
  Info info{};
  info.struct_size = sizeof info;
  throw_on_error(get(arguments..., &info));
  return info;
}

}  // namespace detail

// A snapshot of a weight matrix, accepted in its place.
class Prepared {
 public:
  explicit Prepared(const Tensor& w, const Context& context = {}) {
    plait_prepared* prepared = nullptr;
    throw_on_error(plait_prepare(&w, &prepared, &context));
    handle_.reset(prepared, plait_prepared_free);
  }
  // Takes over one that was made in C.
  explicit Prepared(plait_prepared* prepared) : handle_(prepared, plait_prepared_free) {}

  [[nodiscard]] Tensor tensor() const { return *plait_prepared_tensor(handle_.get()); }

 private:
  std::shared_ptr<plait_prepared> handle_;
};

struct GroupOptions : plait_group_options {
  GroupOptions() : plait_group_options{} { struct_size = sizeof(plait_group_options); }
};

class Group {
 public:
  // Takes over one that was made in C, such as by plait_group_from_mpi.
  explicit Group(plait_group* group) : handle_(group, plait_group_free) {}

  static Group from_engine(const plait_engine& engine, const GroupOptions& options = {}) {
    plait_group* group = nullptr;
    throw_on_error(plait_group_from_engine(&engine, &options, &group));
    return Group(group);
  }
  static Group from_name(const char* name, int rank, int size, const GroupOptions& options = {}) {
    plait_group* group = nullptr;
    throw_on_error(plait_group_from_name(name, rank, size, &options, &group));
    return Group(group);
  }

  [[nodiscard]] plait_group* get() const { return handle_.get(); }
  [[nodiscard]] plait_group_info info() const {
    return detail::query<plait_group_info>(plait_group_get_info, get());
  }
  [[nodiscard]] int32_t cores() const {
    int32_t count = 0;
    throw_on_error(plait_group_get_cores(get(), &count));
    return count;
  }
  void set_timeout(double seconds) const {
    throw_on_error(plait_group_set_timeout(get(), seconds));
  }
  void check() const { throw_on_error(plait_group_check(get())); }
  void skip_call() const { plait_group_skip_call(get()); }

 private:
  std::unique_ptr<plait_group, void (*)(plait_group*)> handle_;
};

inline void set_num_threads(int threads) { throw_on_error(plait_set_num_threads(threads)); }

inline void release_memory() { throw_on_error(plait_release_memory()); }

inline int get_num_threads() {
  int32_t threads = 0;
  throw_on_error(plait_get_num_threads(&threads));
  return threads;
}

inline plait_cpu_info cpu_info() { return detail::query<plait_cpu_info>(plait_get_cpu_info); }

inline plait_cuda_info cuda_info() { return detail::query<plait_cuda_info>(plait_get_cuda_info); }

inline plait_gpu_info gpu_info(int device_index) {
  return detail::query<plait_gpu_info>(plait_get_gpu_info, device_index);
}

inline void static_pre(const Tensor& x, const Tensor& h, const Tensor& out,
                       const Context& context = {}) {
  detail::call(plait_static_pre, x, h, out, context);
}

inline void static_post(const Tensor& y, const Tensor& h, const Tensor& out,
                        const Context& context = {}) {
  detail::call(plait_static_post, y, h, out, context);
}

inline void static_res(const Tensor& x, const Tensor& h, const Tensor& out,
                       const Context& context = {}) {
  detail::call(plait_static_res, x, h, out, context);
}

inline void mhc_weights(const Tensor& x, const MhcParams& params, const Tensor& pre,
                        const Tensor& post, const OptionalTensor& comb,
                        const Context& context = {}) {
  detail::call(plait_mhc_weights, x, params, pre, post, comb, context);
}

inline void mhc_mix(const Tensor& x, const Tensor& pre, const Tensor& u,
                    const Context& context = {}) {
  detail::call(plait_mhc_mix, x, pre, u, context);
}

inline void mhc_pre(const Tensor& x, const MhcParams& params, const Tensor& u, const Tensor& post,
                    const OptionalTensor& comb, const Context& context = {}) {
  detail::call(plait_mhc_pre, x, params, u, post, comb, context);
}

inline void mhc_post(const Tensor& y, const Tensor& x, const Tensor& post,
                     const OptionalTensor& comb, const Tensor& out, const Context& context = {}) {
  detail::call(plait_mhc_post, y, x, post, comb, out, context);
}

inline void mhc_post_pre(const Tensor& y, const Tensor& x, const Tensor& post,
                         const OptionalTensor& comb, const MhcParams& params, const Tensor& out,
                         const Tensor& u, const Tensor& next_post, const OptionalTensor& next_comb,
                         const Context& context = {}) {
  detail::call(plait_mhc_post_pre, y, x, post, comb, params, out, u, next_post, next_comb, context);
}

inline void mhc_delayed_post_pre(const Tensor& y, const Tensor& x, const Tensor& pre,
                                 const Tensor& post, const OptionalTensor& comb,
                                 const MhcParams& params, const Tensor& out, const Tensor& u,
                                 const Tensor& next_pre, const Tensor& next_post,
                                 const OptionalTensor& next_comb, const Context& context = {}) {
  detail::call(plait_mhc_delayed_post_pre, y, x, pre, post, comb, params, out, u, next_pre,
               next_post, next_comb, context);
}

inline void mhc_head(const Tensor& x, const MhcParams& params, const Tensor& u,
                     const Context& context = {}) {
  detail::call(plait_mhc_head, x, params, u, context);
}

inline void sinkhorn(const Tensor& logits, const Variant& variant, const Tensor& comb,
                     const Context& context = {}) {
  detail::call(plait_sinkhorn, logits, variant, comb, context);
}

inline void stream_norm(const Tensor& x, const Tensor& weight, double eps, const Tensor& out,
                        const Context& context = {}) {
  detail::call(plait_stream_norm, x, weight, eps, out, context);
}

inline void gated_mix(const Tensor& x, const Tensor& logits, const Tensor& u,
                      const Context& context = {}) {
  detail::call(plait_gated_mix, x, logits, u, context);
}

inline void rms_norm(const Tensor& x, const OptionalTensor& weight, double eps, const Tensor& out,
                     const Context& context = {}) {
  detail::call(plait_rms_norm, x, weight, eps, out, context);
}

inline void matmul(const Tensor& a, const Tensor& b, const OptionalTensor& bias, const Tensor& out,
                   int64_t split_k = 0, const Context& context = {}) {
  detail::call(plait_matmul, a, b, bias, out, split_k, context);
}

// What multiplies a quantised weight. A size of 0 follows from the shapes.
struct Scales {
  OptionalTensor values = std::nullopt;
  int64_t block_rows = 0;
  int64_t block_columns = 0;
};

// Where some columns lie in a product that has more. See plait_linear_options.
struct Part {
  int64_t first_column = 0;
  int64_t whole_columns = 0;
};

namespace detail {
inline plait_linear_options options_of(const Scales& scales, const Part& part) {
  return {sizeof(plait_linear_options), scales.block_rows, scales.block_columns, part.first_column,
          part.whole_columns};
}
}  // namespace detail

inline Prepared prepare_linear(const Tensor& weight, const Scales& scales = {},
                               const Context& context = {}, const Part& part = {}) {
  plait_prepared* prepared = nullptr;
  detail::call(plait_prepare_linear, weight, scales.values, detail::options_of(scales, part),
               &prepared, context);
  return Prepared(prepared);
}

inline void unpack_linear(const Prepared& packed, const Tensor& weight,
                          const OptionalTensor& scales = {}, const Context& context = {}) {
  detail::call(plait_unpack_linear, packed.tensor(), weight, scales, context);
}

inline void linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                   const Tensor& out, const Scales& scales = {}, const Context& context = {},
                   const Part& part = {}) {
  detail::call(plait_linear, x, weight, bias, scales.values, detail::options_of(scales, part), out,
               context);
}

inline void grouped_linear(const Tensor& x, const Tensor& weights, const Tensor& experts,
                           const OptionalTensor& bias, const Tensor& out, const Scales& scales = {},
                           const Context& context = {}, const Part& part = {}) {
  detail::call(plait_grouped_linear, x, weights, experts, bias, scales.values,
               detail::options_of(scales, part), out, context);
}

struct AttentionOptions {
  OptionalTensor mask = std::nullopt;
  OptionalTensor sinks = std::nullopt;
  bool causal = false;
  int64_t window = 0;
};

inline void attention(const Tensor& q, const Tensor& k, const Tensor& v, double scale,
                      const Tensor& out, const AttentionOptions& options = {},
                      const Context& context = {}) {
  detail::call(plait_attention, q, k, v, options.mask, options.sinks, int32_t{options.causal},
               options.window, scale, out, context);
}

inline void activation(const Tensor& x, plait_activation_function function, const Tensor& out,
                       const Context& context = {}) {
  detail::call(plait_activation, x, function, out, context);
}

inline void all_reduce(const Tensor& x, const Tensor& out, const Group& group,
                       const Context& context = {}) {
  detail::call(plait_all_reduce, x, out, group.get(), context);
}

inline void reduce_scatter(const Tensor& x, const Tensor& out, const Group& group,
                           const Context& context = {}) {
  detail::call(plait_reduce_scatter, x, out, group.get(), context);
}

inline void all_gather(const Tensor& x, int64_t total_rows, const Tensor& out, const Group& group,
                       const Context& context = {}) {
  detail::call(plait_all_gather, x, total_rows, out, group.get(), context);
}

inline void matmul_all_reduce(const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                              const Tensor& out, const Group& group, const Context& context = {}) {
  detail::call(plait_matmul_all_reduce, a, b, bias, out, group.get(), context);
}

inline void matmul_reduce_scatter(const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                                  const Tensor& out, const Group& group,
                                  const Context& context = {}) {
  detail::call(plait_matmul_reduce_scatter, a, b, bias, out, group.get(), context);
}

inline void sliced_matmul_all_reduce(const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                                     int64_t slices, const Tensor& out, const Group& group,
                                     const Context& context = {}) {
  detail::call(plait_sliced_matmul_all_reduce, a, b, bias, slices, out, group.get(), context);
}

inline void sliced_matmul_reduce_scatter(const Tensor& a, const Tensor& b,
                                         const OptionalTensor& bias, int64_t slices,
                                         const Tensor& out, const Group& group,
                                         const Context& context = {}) {
  detail::call(plait_sliced_matmul_reduce_scatter, a, b, bias, slices, out, group.get(), context);
}

inline void linear_all_reduce(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                              const Tensor& out, const Group& group, const Scales& scales = {},
                              const Context& context = {}, const Part& part = {}) {
  detail::call(plait_linear_all_reduce, x, weight, bias, scales.values,
               detail::options_of(scales, part), out, group.get(), context);
}

inline void linear_reduce_scatter(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                                  const Tensor& out, const Group& group, const Scales& scales = {},
                                  const Context& context = {}, const Part& part = {}) {
  detail::call(plait_linear_reduce_scatter, x, weight, bias, scales.values,
               detail::options_of(scales, part), out, group.get(), context);
}

inline void all_gather_matmul(const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                              int64_t total_rows, const Tensor& out, const OptionalTensor& gathered,
                              const Group& group, const Context& context = {}) {
  detail::call(plait_all_gather_matmul, a, b, bias, total_rows, out, gathered, group.get(),
               context);
}

struct TuneOptions : plait_tune_options {
  TuneOptions() : plait_tune_options{} { struct_size = sizeof(plait_tune_options); }
};

inline void tune(const plait_problem& problem, const plait_tune_options& options = TuneOptions(),
                 const Group* group = nullptr, const Context& context = {}) {
  throw_on_error(
      plait_tune(&problem, &options, group != nullptr ? group->get() : nullptr, &context));
}

inline plait_tuning_info tuning_info() {
  return detail::query<plait_tuning_info>(plait_get_tuning_info);
}

struct LinkTiming {
  std::vector<int64_t> cycles;  // of each block
  double clock_rate = 0;
};

inline LinkTiming measure_link(const plait_link_probe& probe, const Group& group) {
  LinkTiming timing = {std::vector<int64_t>(PLAIT_MAX_LINK_BLOCKS)};
  throw_on_error(plait_measure_link(&probe, timing.cycles.data(), &timing.clock_rate, group.get()));
  timing.cycles.resize(probe.blocks);
  return timing;
}

inline void static_pre_backward(const Tensor& grad_out, const Tensor& x, const Tensor& h,
                                const OptionalTensor& grad_x, const OptionalTensor& grad_h,
                                const Context& context = {}) {
  detail::call(plait_static_pre_backward, grad_out, x, h, grad_x, grad_h, context);
}

inline void static_post_backward(const Tensor& grad_out, const Tensor& y, const Tensor& h,
                                 const OptionalTensor& grad_y, const OptionalTensor& grad_h,
                                 const Context& context = {}) {
  detail::call(plait_static_post_backward, grad_out, y, h, grad_y, grad_h, context);
}

inline void static_res_backward(const Tensor& grad_out, const Tensor& x, const Tensor& h,
                                const OptionalTensor& grad_x, const OptionalTensor& grad_h,
                                const Context& context = {}) {
  detail::call(plait_static_res_backward, grad_out, x, h, grad_x, grad_h, context);
}

inline void mhc_weights_backward(const OptionalTensor& grad_pre, const OptionalTensor& grad_post,
                                 const OptionalTensor& grad_comb, const Tensor& x,
                                 const MhcParams& params, const OptionalTensor& grad_x,
                                 const MhcParamGrads& param_grads, const Context& context = {}) {
  detail::call(plait_mhc_weights_backward, grad_pre, grad_post, grad_comb, x, params, grad_x,
               param_grads, context);
}

inline void mhc_mix_backward(const Tensor& grad_u, const Tensor& x, const Tensor& pre,
                             const OptionalTensor& grad_x, const OptionalTensor& grad_pre,
                             const Context& context = {}) {
  detail::call(plait_mhc_mix_backward, grad_u, x, pre, grad_x, grad_pre, context);
}

inline void mhc_pre_backward(const OptionalTensor& grad_u, const OptionalTensor& grad_post,
                             const OptionalTensor& grad_comb, const Tensor& x,
                             const MhcParams& params, const OptionalTensor& grad_x,
                             const MhcParamGrads& param_grads, const Context& context = {}) {
  detail::call(plait_mhc_pre_backward, grad_u, grad_post, grad_comb, x, params, grad_x, param_grads,
               context);
}

inline void mhc_post_backward(const Tensor& grad_out, const Tensor& y, const Tensor& x,
                              const Tensor& post, const OptionalTensor& comb,
                              const OptionalTensor& grad_y, const OptionalTensor& grad_x,
                              const OptionalTensor& grad_post, const OptionalTensor& grad_comb,
                              const Context& context = {}) {
  detail::call(plait_mhc_post_backward, grad_out, y, x, post, comb, grad_y, grad_x, grad_post,
               grad_comb, context);
}

inline void mhc_post_pre_backward(const OptionalTensor& grad_out, const OptionalTensor& grad_u,
                                  const OptionalTensor& grad_next_post,
                                  const OptionalTensor& grad_next_comb, const Tensor& y,
                                  const Tensor& x, const Tensor& post, const OptionalTensor& comb,
                                  const MhcParams& params, const Tensor& out,
                                  const OptionalTensor& grad_y, const OptionalTensor& grad_x,
                                  const OptionalTensor& grad_post, const OptionalTensor& grad_comb,
                                  const MhcParamGrads& param_grads, const Context& context = {}) {
  detail::call(plait_mhc_post_pre_backward, grad_out, grad_u, grad_next_post, grad_next_comb, y, x,
               post, comb, params, out, grad_y, grad_x, grad_post, grad_comb, param_grads, context);
}

inline void mhc_delayed_post_pre_backward(
    const OptionalTensor& grad_out, const OptionalTensor& grad_u,
    const OptionalTensor& grad_next_pre, const OptionalTensor& grad_next_post,
    const OptionalTensor& grad_next_comb, const Tensor& y, const Tensor& x, const Tensor& pre,
    const Tensor& post, const OptionalTensor& comb, const MhcParams& params, const Tensor& out,
    const OptionalTensor& grad_y, const OptionalTensor& grad_x, const OptionalTensor& grad_pre,
    const OptionalTensor& grad_post, const OptionalTensor& grad_comb,
    const MhcParamGrads& param_grads, const Context& context = {}) {
  detail::call(plait_mhc_delayed_post_pre_backward, grad_out, grad_u, grad_next_pre, grad_next_post,
               grad_next_comb, y, x, pre, post, comb, params, out, grad_y, grad_x, grad_pre,
               grad_post, grad_comb, param_grads, context);
}

inline void mhc_head_backward(const Tensor& grad_u, const Tensor& x, const MhcParams& params,
                              const OptionalTensor& grad_x, const MhcParamGrads& param_grads,
                              const Context& context = {}) {
  detail::call(plait_mhc_head_backward, grad_u, x, params, grad_x, param_grads, context);
}

inline void sinkhorn_backward(const Tensor& grad_comb, const Tensor& logits, const Variant& variant,
                              const Tensor& grad_logits, const Context& context = {}) {
  detail::call(plait_sinkhorn_backward, grad_comb, logits, variant, grad_logits, context);
}

inline void stream_norm_backward(const Tensor& grad_out, const Tensor& x, const Tensor& weight,
                                 double eps, const OptionalTensor& grad_x,
                                 const OptionalTensor& grad_weight, const Context& context = {}) {
  detail::call(plait_stream_norm_backward, grad_out, x, weight, eps, grad_x, grad_weight, context);
}

inline void gated_mix_backward(const Tensor& grad_u, const Tensor& x, const Tensor& logits,
                               const OptionalTensor& grad_x, const OptionalTensor& grad_logits,
                               const Context& context = {}) {
  detail::call(plait_gated_mix_backward, grad_u, x, logits, grad_x, grad_logits, context);
}

inline void rms_norm_backward(const Tensor& grad_out, const Tensor& x, const OptionalTensor& weight,
                              double eps, const OptionalTensor& grad_x,
                              const OptionalTensor& grad_weight, const Context& context = {}) {
  detail::call(plait_rms_norm_backward, grad_out, x, weight, eps, grad_x, grad_weight, context);
}

inline void linear_backward(const Tensor& grad_out, const Tensor& x, const Tensor& weight,
                            const OptionalTensor& bias, const OptionalTensor& grad_x,
                            const OptionalTensor& grad_weight, const OptionalTensor& grad_bias,
                            const Scales& scales = {}, const Context& context = {},
                            const Part& part = {}) {
  detail::call(plait_linear_backward, grad_out, x, weight, bias, scales.values,
               detail::options_of(scales, part), grad_x, grad_weight, grad_bias, context);
}

inline void grouped_linear_backward(const Tensor& grad_out, const Tensor& x, const Tensor& weights,
                                    const Tensor& experts, const OptionalTensor& bias,
                                    const OptionalTensor& grad_x,
                                    const OptionalTensor& grad_weights,
                                    const OptionalTensor& grad_bias, const Scales& scales = {},
                                    const Context& context = {}, const Part& part = {}) {
  detail::call(plait_grouped_linear_backward, grad_out, x, weights, experts, bias, scales.values,
               detail::options_of(scales, part), grad_x, grad_weights, grad_bias, context);
}

}  // namespace plait
