// The collectives, as methods of every frontend. All arguments are positional.
#include <nanobind/stl/array.h>

#include "core/range.h"
#include "groups.h"
#include "product.h"

namespace plait::python {
namespace {

using nb::handle;
using Knobs = std::array<int64_t, 3>;  // in the order of plait_plan

class Collective {
 public:
  Collective(const Frontend& frontend, int64_t group, const Knobs& knobs)
      : call(frontend),
        group_(group_of(group)),
        plan_{sizeof plan_, knobs[0], knobs[1], knobs[2]} {}

  [[nodiscard]] MaybeShape scattered(const plait_tensor* x) const {
    const plait_group_info info = group_->info();
    return with_rows(x, length(core::share_of(x->shape[0], info.size, info.rank)));
  }

  [[nodiscard]] MaybeShape gathered(const plait_tensor* x, int64_t total_rows) const {
    if (total_rows < 0 && __builtin_mul_overflow(x->shape[0], group_->info().size, &total_rows))
      return {};
    return with_rows(x, total_rows);
  }

  // Calls function(arguments..., group, context).
  template <class Function, class... Arguments>
  void run(Function function, Arguments... arguments) {
    try {
      call.with_context([&](Context context) {
        context.plan = &plan_;
        throw_on_error(function(arguments..., for_a_call(*group_), &context));
      });
    } catch (const Error&) {
      raise_interruption();
      throw;
    }
  }

  Call call;

 private:
  static MaybeShape with_rows(const plait_tensor* x, int64_t rows) {
    MaybeShape shape = x->rank > 0 ? shape_of(x) : std::nullopt;
    if (shape) (*shape)[0] = rows;
    return shape;
  }

  std::shared_ptr<Group> group_;
  plait_plan plan_;
};

template <auto kFunction, bool kScatters>
nb::object reduce(const Frontend& frontend, handle x, int64_t group, const Knobs& plan,
                  handle out) {
  Collective collective(frontend, group, plan);
  const plait_tensor* const in = collective.call.input("x", x);
  const Result result =
      collective.call.result(kScatters ? collective.scattered(in) : shape_of(in), in->dtype, out);
  collective.run(kFunction, in, result.tensor);
  return result.array;
}

nb::object gather(const Frontend& frontend, handle x, int64_t group, const Knobs& plan,
                  int64_t total_rows, handle out) {
  Collective collective(frontend, group, plan);
  const plait_tensor* const in = collective.call.input("x", x);
  const Result result = collective.call.result(collective.gathered(in, total_rows), in->dtype, out);
  collective.run(plait_all_gather, in, total_rows, result.tensor);
  return result.array;
}

template <auto kFunction, bool kScatters>
nb::object multiply_and_reduce(const Frontend& frontend, handle a, handle b, handle bias,
                               int64_t group, const Knobs& plan, int32_t out_dtype, handle out) {
  Collective collective(frontend, group, plan);
  const Product product(collective.call, a, b, bias);
  const Result result = product.result(
      collective.call, kScatters ? collective.scattered(product.a) : shape_of(product.a), out_dtype,
      out);
  collective.run(kFunction, product.a, product.b, product.bias, result.tensor);
  return result.array;
}

// Returns the product, and the gathered rows or None.
nb::object gather_and_multiply(const Frontend& frontend, handle a, handle b, handle bias,
                               int64_t group, const Knobs& plan, int32_t out_dtype,
                               int64_t total_rows, bool returns_gathered, handle out) {
  Collective collective(frontend, group, plan);
  const Product product(collective.call, a, b, bias);
  const MaybeShape shape = collective.gathered(product.a, total_rows);
  const Result result = product.result(collective.call, shape, out_dtype, out);
  const Result gathered =
      returns_gathered ? collective.call.result(shape, product.a->dtype) : Result{};
  collective.run(plait_all_gather_matmul, product.a, product.b, product.bias, total_rows,
                 result.tensor, gathered.tensor);
  return nb::make_tuple(result.array, gathered.array);
}

}  // namespace

void bind_collectives(nb::class_<Frontend>& frontend) {
  def(frontend, "all_reduce", &reduce<plait_all_reduce, false>);
  def(frontend, "reduce_scatter", &reduce<plait_reduce_scatter, true>);
  def(frontend, "all_gather", &gather);
  def(frontend, "matmul_all_reduce", &multiply_and_reduce<plait_matmul_all_reduce, false>);
  def(frontend, "matmul_reduce_scatter", &multiply_and_reduce<plait_matmul_reduce_scatter, true>);
  def(frontend, "all_gather_matmul", &gather_and_multiply);
}

}  // namespace plait::python
