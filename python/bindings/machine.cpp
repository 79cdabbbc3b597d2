// What the `plait` command needs: the machine, its limits, the checks and the reference.
#include <nanobind/stl/vector.h>

#include "check/check.h"
#include "check/reference_mhc.h"
#include "frontend.h"

namespace plait::python {
namespace {

nb::dict cpu_info_dict() {
  const plait_cpu_info info = cpu_info();
  nb::dict result;
  result["model"] = info.model;
  result["features"] = nb::str(info.features).attr("split")();
  result["levels"] = nb::str(info.levels).attr("split")();
  result["isa"] = info.isa;
  return result;
}

nb::dict cuda_info_dict() {
  const plait_cuda_info info = cuda_info();
  nb::list gpus;
  for (int index = 0; index < info.devices; ++index) {
    const plait_gpu_info found = gpu_info(index);
    nb::dict gpu;
    gpu["model"] = found.model;
    gpu["architecture"] = nb::str("sm_{}").format(found.architecture);
    gpu["multiprocessors"] = found.multiprocessors;
    gpu["memory_bytes"] = found.memory_bytes;
    gpus.append(gpu);
  }
  nb::dict result;
  result["architectures"] = nb::str(info.architectures).attr("split")();
  result["gpus"] = gpus;
  result["problem"] = info.problem;
  return result;
}

nb::dict measure_limits(const Frontend& frontend) {
  Placement placement;
  frontend.place(placement);
  nb::dict result;
  for (const auto& [name, limit] : {std::pair{"read", PLAIT_LIMIT_READ},
                                    {"write", PLAIT_LIMIT_WRITE},
                                    {"copy", PLAIT_LIMIT_COPY},
                                    {"fp32", PLAIT_LIMIT_FP32}}) {
    double rate = 0;
    {
      const WithoutGil released;
      throw_on_error(plait_measure_limit(limit, &rate, &placement.context));
    }
    result[name] = rate;
  }
  return result;
}

nb::list run_checks(bool on_cuda) {
  nb::list rows;
  for (const auto& [subject, label, error] : check::run_all(on_cuda ? PLAIT_CUDA : PLAIT_CPU)) {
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
