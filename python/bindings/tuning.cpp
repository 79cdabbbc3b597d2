// The search, the tuning file and the link profile.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "groups.h"
#include "tuning/key.h"

namespace plait::python {
namespace {

using Texts = std::vector<std::string>;

// What a search's callbacks share. They come without the GIL.
struct Listener {
  static int32_t progress(void* state, double done) {
    auto& self = *static_cast<Listener*>(state);
    const WithGil held;
    try {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      if (!self.on_progress.is_none()) self.on_progress(done);
    } catch (nb::python_error& error) {
      self.failure.emplace(std::move(error));
    }
    return self.failure ? 1 : 0;
  }

  static void report(void* state, const plait_candidate* found) {
    const WithGil held;
    static_cast<Listener*>(state)->candidates.append(nb::make_tuple(
        found->plan, found->is_untuned != 0, found->dropped != nullptr ? found->dropped : "",
        found->seconds, std::vector(found->samples, found->samples + found->sample_count)));
  }

  nb::handle on_progress;
  nb::list candidates{};
  std::optional<nb::python_error> failure{};
};

// A negative `gpu` means the CPU, and group 0 none.
nb::list run_search(const std::string& op, int32_t dtype, int32_t gpu, bool transpose_a,
                    bool transpose_b, const std::array<int64_t, 3>& sizes, int32_t search,
                    bool saves, const std::optional<Texts>& plans, int64_t group,
                    const std::optional<nb::object>& on_progress) {
  const plait_problem problem = {sizeof problem,
                                 op.c_str(),
                                 static_cast<plait_dtype>(dtype),
                                 gpu < 0 ? PLAIT_CPU : PLAIT_CUDA,
                                 gpu,
                                 transpose_a ? 1 : 0,
                                 transpose_b ? 1 : 0,
                                 {sizes[0], sizes[1], sizes[2]}};
  std::vector<const char*> texts(plans ? plans->size() + 1 : 0);
  for (size_t k = 0; plans && k < plans->size(); ++k) texts[k] = (*plans)[k].c_str();
  Listener listener = {on_progress ? nb::handle(*on_progress) : Py_None};
  const plait_tune_options options = {sizeof options,     static_cast<plait_search>(search),
                                      saves ? 0 : 1,      plans ? texts.data() : nullptr,
                                      Listener::progress, Listener::report,
                                      &listener};
  const std::shared_ptr<Group> ranks = group != 0 ? group_of(group) : nullptr;
  try {
    interruptibly([&] {
      if (ranks) count_group_call();
      throw_on_error(plait_tune(&problem, &options, ranks ? ranks->get() : nullptr, nullptr));
    });
  } catch (const Error&) {
    if (listener.failure) throw std::move(*listener.failure);
    throw;
  }
  return listener.candidates;
}

nb::tuple describe_file() {
  const plait_tuning_info info = tuning_info();
  return nb::make_tuple(nb::steal(PyUnicode_DecodeFSDefault(info.path)), info.entries, info.uses,
                        info.problem);
}

// Returns each block's cycles, and the clock's rate.
nb::tuple run_probe(int64_t group, bool is_put, int32_t gpu, int32_t active, int32_t passive,
                    int32_t blocks, int64_t shared_bytes, int64_t engine_bytes,
                    int64_t staging_bytes, int64_t count) {
  const plait_link_probe probe = {sizeof probe,
                                  is_put ? PLAIT_PUT : PLAIT_GET,
                                  gpu < 0 ? PLAIT_CPU : PLAIT_CUDA,
                                  gpu,
                                  active,
                                  passive,
                                  blocks,
                                  shared_bytes,
                                  engine_bytes,
                                  staging_bytes,
                                  count};
  const std::shared_ptr<Group> ranks = group_of(group);
  LinkTiming timing;
  interruptibly([&] {
    count_group_call();
    timing = measure_link(probe, *ranks);
  });
  return nb::make_tuple(timing.cycles, timing.clock_rate);
}

}  // namespace

void bind_tuning(nb::module_& module) {
  module.attr("MAX_LINK_BLOCKS") = PLAIT_MAX_LINK_BLOCKS;
  module.attr("TUNED_OPERATORS") = Texts(tuning::kOpNames.begin(), tuning::kOpNames.end());
  module.def("tune", &run_search);
  module.def("tuning_info", &describe_file);
  module.def("measure_link", &run_probe);
}

}  // namespace plait::python
