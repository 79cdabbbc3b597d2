// What the `plait` command needs: the machine, its limits, the checks and the reference.
#include <nanobind/stl/vector.h>

#include "check/check.h"
#include "check/reference_mhc.h"
#include "frontend.h"
#include "result_cache.h"

namespace plait::python {
namespace {

using namespace nb::literals;

nb::object dict(auto&&... items) { return nb::dict().type()(std::move(items)...); }
nb::object words(const char* text) { return nb::str(text).attr("split")(); }

nb::object cpu_info_dict() {
  const plait_cpu_info info = cpu_info();
  return dict("model"_a = info.model, "features"_a = words(info.features),
              "levels"_a = words(info.levels), "isa"_a = info.isa);
}

nb::object cuda_info_dict() {
  const plait_cuda_info info = cuda_info();
  nb::list gpus;
  for (int index = 0; index < info.devices; ++index) {
    const plait_gpu_info gpu = gpu_info(index);
    gpus.append(
        dict("model"_a = gpu.model, "architecture"_a = nb::str("sm_{}").format(gpu.architecture),
             "multiprocessors"_a = gpu.multiprocessors, "memory_bytes"_a = gpu.memory_bytes));
  }
  return dict("architectures"_a = words(info.architectures), "gpus"_a = gpus,
              "problem"_a = info.problem);
}

nb::dict measure_limits(const Frontend& frontend) {
  Placement placement;
  frontend.place(placement);
  nb::dict result;
  for (const auto& [name, limit] : {std::pair{"read", PLAIT_LIMIT_READ},
                                    {"write", PLAIT_LIMIT_WRITE},
                                    {"copy", PLAIT_LIMIT_COPY},
                                    {"fp32", PLAIT_LIMIT_FP32},
                                    {"fork_join", PLAIT_LIMIT_FORK_JOIN}}) {
    double rate = 0;
    {
      const WithoutGil released;
      throw_on_error(plait_measure_limit(limit, &rate, &placement.context));
    }
    result[name] = rate;
  }
  return result;
}

nb::tuple simulate(int32_t workers, int32_t repeats, const nb::callable& calls) {
  struct Calls {
    const nb::callable& function;
    std::exception_ptr failure;
  } state = {calls, nullptr};
  const auto run = [](void* argument) {
    auto& own = *static_cast<Calls*>(argument);
    try {
      if (!own.failure) own.function();
    } catch (...) {
      own.failure = std::current_exception();
    }
  };
  plait_simulation simulation = {sizeof simulation, 0, 0, 0, 0};
  const plait_status status = plait_simulate(workers, repeats, run, &state, &simulation);
  if (state.failure) std::rethrow_exception(state.failure);
  throw_on_error(status);
  return nb::make_tuple(simulation.seconds, simulation.caller_seconds, simulation.fork_joins,
                        simulation.meetings);
}

nb::list run_checks(bool on_cuda) {
  nb::list rows;
  for (const auto& [subject, label, error] : check::run(on_cuda ? PLAIT_CUDA : PLAIT_CPU)) {
    rows.append(nb::make_tuple(subject.c_str(), label.c_str(), error));
  }
  return rows;
}

}  // namespace

void bind_machine(nb::module_& module, nb::class_<Frontend>& frontend) {
  module.def("version", &plait_version);
  module.def("cpu_info", &cpu_info_dict);
  module.def("cuda_info", &cuda_info_dict);
  module.def("get_num_threads", &get_num_threads);
  module.def("set_num_threads", &set_num_threads);
  module.def("set_result_cache_size",
             [](int64_t bytes) { ResultCache::instance().set_limit(bytes); });
  module.def("release_memory", [] {
    ResultCache::instance().clear();
    release_memory();
  });
  module.def("simulate", &simulate);
  module.def("run_checks", &run_checks);
  frontend.def("measure_limits", &measure_limits);

  using reference::Values;
  module.def("reference_mix", &reference::mix);
  module.def("reference_post", &reference::post);
  module.def("reference_weights", [](const Values& x, size_t n, const Values& fn,
                                     const Values& scale, const Values& base) {
    const auto [pre, post, comb] = reference::weights(x, n, fn, scale, base, Variant());
    return nb::make_tuple(pre, post, comb);
  });
}

}  // namespace plait::python
