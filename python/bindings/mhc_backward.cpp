// The backward passes. Each takes the results' gradients, the forward call's arguments, what it
// kept, and which of its arrays want a gradient. It returns one for each of those arrays, or None.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "mhc_arguments.h"

namespace plait::python {
namespace {

using nb::handle;
using Epsilon = std::optional<double>;
using Wanted = std::vector<bool>;

// Makes the wanted gradients, in the order in which it is shown the inputs.
class Gradients {
 public:
  Gradients(Call& call, const Wanted& wanted) : call_(call), wanted_(wanted) {}

  const plait_tensor* of(const plait_tensor* input) {
    const bool is_wanted = wanted_.at(arrays_.size()) && input != nullptr;
    const Result result = is_wanted ? call_.result(shape_of(input), input->dtype) : Result{};
    arrays_.append(result.array);
    return result.tensor;
  }

  plait_mhc_param_grads of(const Params& params, bool with_norm = true) {
    const plait_mhc_params& given = *params.get();
    return {sizeof(plait_mhc_param_grads), of(given.fn), of(given.scale), of(given.base),
            with_norm ? of(given.norm_weight) : nullptr};
  }

  [[nodiscard]] nb::tuple all() const { return nb::tuple(arrays_); }

 private:
  Call& call_;
  const Wanted& wanted_;
  nb::list arrays_;
};

// The static operators and mix: data and weights.
template <auto kFunction>
nb::tuple linear_backward(const Frontend& frontend, handle grad, handle data, handle weights,
                          const Wanted& wanted) {
  Call call(frontend);
  Gradients gradients(call, wanted);
  const std::array inputs = {call.input("data", data), call.input("weights", weights)};
  const std::array outputs = {gradients.of(inputs[0]), gradients.of(inputs[1])};
  call.run(kFunction, call.input("grad", grad), inputs[0], inputs[1], outputs[0], outputs[1]);
  return gradients.all();
}

// A post's inputs, and their gradients.
struct Post {
  Post(Call& call, Gradients& gradients, handle y, handle x, handle post, handle comb)
      : in{call.input("y", y), call.input("x", x), call.input("post", post),
           call.optional("comb", comb)},
        out{gradients.of(in[0]), gradients.of(in[1]), gradients.of(in[2]), gradients.of(in[3])} {}

  std::array<const plait_tensor*, 4> in, out;
};

nb::tuple post_backward(const Frontend& frontend, handle grad_out, handle y, handle x, handle post,
                        handle comb, const Wanted& wanted) {
  Call call(frontend);
  Gradients gradients(call, wanted);
  const auto [in, out] = Post(call, gradients, y, x, post, comb);
  call.run(plait_mhc_post_backward, call.input("grad_out", grad_out), in[0], in[1], in[2], in[3],
           out[0], out[1], out[2], out[3]);
  return gradients.all();
}

nb::tuple post_pre_backward(const Frontend& frontend, handle grad_out, handle grad_u,
                            handle grad_post, handle grad_comb, handle y, handle x, handle post,
                            handle comb, handle fn, handle scale, handle base,
                            const VariantFields& variant, handle norm_weight, Epsilon norm_eps,
                            handle streams, handle saved, const Wanted& wanted) {
  Call call(frontend);
  Gradients gradients(call, wanted);
  const auto [in, out] = Post(call, gradients, y, x, post, comb);
  Params params(call, fn, scale, base, variant, norm_weight, norm_eps);
  params.restore(call, saved);
  const plait_mhc_param_grads param_grads = gradients.of(params);
  call.run(plait_mhc_post_pre_backward, call.optional("grad_out", grad_out),
           call.optional("grad_u", grad_u), call.optional("grad_post", grad_post),
           params.grad_comb(call, grad_comb), in[0], in[1], in[2], in[3], params.get(),
           call.input("out", streams), out[0], out[1], out[2], out[3], &param_grads);
  return gradients.all();
}

// Calls function(incoming..., x, params, grad_x, param_grads, context).
template <class Function, class... Incoming>
nb::tuple from_params(Call& call, Function function, handle x, Params& params, bool with_norm,
                      handle saved, const Wanted& wanted, Incoming... incoming) {
  Gradients gradients(call, wanted);
  const plait_tensor* const streams = call.input("x", x);
  const plait_tensor* const grad_x = gradients.of(streams);
  params.restore(call, saved);
  const plait_mhc_param_grads param_grads = gradients.of(params, with_norm);
  call.run(function, incoming..., streams, params.get(), grad_x, &param_grads);
  return gradients.all();
}

nb::tuple weights_backward(const Frontend& frontend, handle grad_pre, handle grad_post,
                           handle grad_comb, handle x, handle fn, handle scale, handle base,
                           const VariantFields& variant, handle saved, const Wanted& wanted) {
  Call call(frontend);
  Params params(call, fn, scale, base, variant, nb::none(), std::nullopt);
  return from_params(call, plait_mhc_weights_backward, x, params, false, saved, wanted,
                     call.optional("grad_pre", grad_pre), call.optional("grad_post", grad_post),
                     params.grad_comb(call, grad_comb));
}

nb::tuple pre_backward(const Frontend& frontend, handle grad_u, handle grad_post, handle grad_comb,
                       handle x, handle fn, handle scale, handle base, const VariantFields& variant,
                       handle norm_weight, Epsilon norm_eps, handle saved, const Wanted& wanted) {
  Call call(frontend);
  Params params(call, fn, scale, base, variant, norm_weight, norm_eps);
  return from_params(call, plait_mhc_pre_backward, x, params, true, saved, wanted,
                     call.optional("grad_u", grad_u), call.optional("grad_post", grad_post),
                     params.grad_comb(call, grad_comb));
}

nb::tuple head_backward(const Frontend& frontend, handle grad_u, handle x, handle fn, handle scale,
                        handle base, const VariantFields& variant, handle norm_weight,
                        Epsilon norm_eps, handle saved, const Wanted& wanted) {
  Call call(frontend);
  Params params(call, fn, scale, base, variant, norm_weight, norm_eps);
  return from_params(call, plait_mhc_head_backward, x, params, true, saved, wanted,
                     call.input("grad_u", grad_u));
}

nb::tuple sinkhorn_backward(const Frontend& frontend, handle grad_comb, handle logits,
                            const VariantFields& fields, const Wanted& wanted) {
  Call call(frontend);
  Gradients gradients(call, wanted);
  const plait_tensor* const input = call.input("logits", logits);
  const plait_variant variant = variant_from(fields);
  call.run(plait_sinkhorn_backward, call.input("grad_comb", grad_comb), input, &variant,
           gradients.of(input));
  return gradients.all();
}

}  // namespace

void bind_mhc_backward(nb::class_<Frontend>& frontend) {
  def(frontend, "static_pre_backward", &linear_backward<plait_static_pre_backward>);
  def(frontend, "static_post_backward", &linear_backward<plait_static_post_backward>);
  def(frontend, "static_res_backward", &linear_backward<plait_static_res_backward>);
  def(frontend, "mhc_mix_backward", &linear_backward<plait_mhc_mix_backward>);
  def(frontend, "mhc_weights_backward", &weights_backward);
  def(frontend, "mhc_pre_backward", &pre_backward);
  def(frontend, "mhc_post_backward", &post_backward);
  def(frontend, "mhc_post_pre_backward", &post_pre_backward);
  def(frontend, "mhc_head_backward", &head_backward);
  def(frontend, "sinkhorn_backward", &sinkhorn_backward);
}

}  // namespace plait::python
