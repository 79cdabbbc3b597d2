// The mHC operators, as methods of every frontend. All arguments are positional.
#include <nanobind/stl/optional.h>

#include "mhc_arguments.h"

namespace plait::python {
namespace {

using nb::handle;
using Epsilon = std::optional<double>;

// For training, the results end with what the backward pass needs.
template <bool kSaves, class... Arrays>
nb::tuple results(const nb::object& saved, const Arrays&... arrays) {
  return kSaves ? nb::make_tuple(arrays..., saved) : nb::make_tuple(arrays...);
}

enum class Rows : uint8_t { kCollapsed, kExpanded, kKept };

template <auto kFunction, Rows kRows>
nb::object static_operator(const Frontend& frontend, handle data, handle h, handle out) {
  Call call(frontend);
  const plait_tensor* const in = call.input(kRows == Rows::kExpanded ? "y" : "x", data);
  const plait_tensor* const weights = call.input("h", h);
  MaybeShape shape = in->rank > 0 ? shape_of(in) : std::nullopt;
  const int64_t streams = weights->rank == 1 ? std::max<int64_t>(weights->shape[0], 1) : 1;
  if (shape && kRows == Rows::kCollapsed) (*shape)[0] /= streams;
  if (shape && kRows == Rows::kExpanded &&
      __builtin_mul_overflow((*shape)[0], streams, &(*shape)[0])) {
    shape.reset();
  }
  const Result result = call.result(shape, in->dtype, out);
  call.run(kFunction, in, weights, result.tensor);
  return result.array;
}

template <bool kSaves>
nb::object weights(const Frontend& frontend, handle x, handle fn, handle scale, handle base,
                   const VariantFields& variant) {
  Call call(frontend);
  const Streams streams(call, "x", x);
  Params params(call, fn, scale, base, variant, nb::none(), std::nullopt);
  const nb::object saved = kSaves ? params.save(call, streams) : nb::none();
  const Result pre = call.result(streams.gates, PLAIT_FP32);
  const Result post = call.result(streams.gates, PLAIT_FP32);
  const Result comb = params.comb(call, streams);
  call.run(plait_mhc_weights, streams.tensor, params.get(), pre.tensor, post.tensor, comb.tensor);
  return results<kSaves>(saved, pre.array, post.array, comb.array);
}

nb::object mix(const Frontend& frontend, handle x, handle pre) {
  Call call(frontend);
  const Streams streams(call, "x", x);
  const Result u = call.result(streams.row, streams.tensor->dtype);
  call.run(plait_mhc_mix, streams.tensor, call.input("pre", pre), u.tensor);
  return u.array;
}

template <bool kSaves>
nb::object pre(const Frontend& frontend, handle x, handle fn, handle scale, handle base,
               const VariantFields& variant, handle norm_weight, Epsilon norm_eps) {
  Call call(frontend);
  const Streams streams(call, "x", x);
  Params params(call, fn, scale, base, variant, norm_weight, norm_eps);
  const nb::object saved = kSaves ? params.save(call, streams) : nb::none();
  const Result u = call.result(streams.row, streams.tensor->dtype);
  const Result post = call.result(streams.gates, PLAIT_FP32);
  const Result comb = params.comb(call, streams);
  call.run(plait_mhc_pre, streams.tensor, params.get(), u.tensor, post.tensor, comb.tensor);
  return results<kSaves>(saved, u.array, post.array, comb.array);
}

nb::object post(const Frontend& frontend, handle y, handle x, handle post, handle comb,
                handle out) {
  Call call(frontend);
  const Streams streams(call, "x", x);
  const Result next = call.result(streams.all, streams.tensor->dtype, out);
  call.run(plait_mhc_post, call.input("y", y), streams.tensor, call.input("post", post),
           call.optional("comb", comb), next.tensor);
  return next.array;
}

template <bool kSaves>
nb::object post_pre(const Frontend& frontend, handle y, handle x, handle post, handle comb,
                    handle fn, handle scale, handle base, const VariantFields& variant,
                    handle norm_weight, Epsilon norm_eps, handle out) {
  Call call(frontend);
  const Streams streams(call, "x", x);
  Params params(call, fn, scale, base, variant, norm_weight, norm_eps);
  const nb::object saved = kSaves ? params.save(call, streams) : nb::none();
  const Result next = call.result(streams.all, streams.tensor->dtype, out);
  const Result u = call.result(streams.row, streams.tensor->dtype);
  const Result next_post = call.result(streams.gates, PLAIT_FP32);
  const Result next_comb = params.comb(call, streams);
  call.run(plait_mhc_post_pre, call.input("y", y), streams.tensor, call.input("post", post),
           call.optional("comb", comb), params.get(), next.tensor, u.tensor, next_post.tensor,
           next_comb.tensor);
  return results<kSaves>(saved, next.array, u.array, next_post.array, next_comb.array);
}

template <bool kSaves>
nb::object head(const Frontend& frontend, handle x, handle fn, handle scale, handle base,
                const VariantFields& variant, handle norm_weight, Epsilon norm_eps) {
  Call call(frontend);
  const Streams streams(call, "x", x);
  Params params(call, fn, scale, base, variant, norm_weight, norm_eps);
  const nb::object saved = kSaves ? params.save(call, streams) : nb::none();
  const Result u = call.result(streams.row, streams.tensor->dtype);
  call.run(plait_mhc_head, streams.tensor, params.get(), u.tensor);
  return kSaves ? nb::make_tuple(u.array, saved) : u.array;
}

nb::object sinkhorn(const Frontend& frontend, handle logits, const VariantFields& fields) {
  Call call(frontend);
  const Streams matrices(call, "logits", logits);
  const plait_variant variant = variant_from(fields);
  const Result comb = call.result(matrices.all, PLAIT_FP32);
  call.run(plait_sinkhorn, matrices.tensor, &variant, comb.tensor);
  return comb.array;
}

Prepared prepare(const Frontend& frontend, handle w) {
  Call call(frontend);
  const plait_tensor* const weights = call.input("w", w);
  return call.with_context([&](const Context& context) { return Prepared(*weights, context); });
}

}  // namespace

void bind_mhc(nb::class_<Frontend>& frontend) {
  def(frontend, "static_pre", &static_operator<plait_static_pre, Rows::kCollapsed>);
  def(frontend, "static_post", &static_operator<plait_static_post, Rows::kExpanded>);
  def(frontend, "static_res", &static_operator<plait_static_res, Rows::kKept>);
  def(frontend, "mhc_weights", &weights<false>);
  def(frontend, "mhc_weights_saving", &weights<true>);
  def(frontend, "mhc_mix", &mix);
  def(frontend, "mhc_pre", &pre<false>);
  def(frontend, "mhc_pre_saving", &pre<true>);
  def(frontend, "mhc_post", &post);
  def(frontend, "mhc_post_pre", &post_pre<false>);
  def(frontend, "mhc_post_pre_saving", &post_pre<true>);
  def(frontend, "mhc_head", &head<false>);
  def(frontend, "mhc_head_saving", &head<true>);
  def(frontend, "sinkhorn", &sinkhorn);
  def(frontend, "prepare", &prepare);
}

}  // namespace plait::python
