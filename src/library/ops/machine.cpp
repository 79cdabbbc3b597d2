// What callers can ask and set about this build and this machine.
#include "core/memory.h"
#include "core/per_thread.h"
#include "cpu/backend.h"
#include "cpu/dispatch.h"
#include "cuda/backend.h"
#include "ops/operands.h"
#include "tuning/file.h"
#include "tuning/table.h"

using namespace plait;
using namespace plait::ops;

const char* plait_version() { return PLAIT_VERSION; }

plait_status plait_set_num_threads(int32_t threads) {
  return guard("set_num_threads", [&] {
    require(threads >= 1 && threads <= PLAIT_MAX_THREADS, "threads is ", threads,
            "; expected 1 to ", PLAIT_MAX_THREADS);
    core::set_pool_threads(threads);
  });
}

plait_status plait_get_num_threads(int32_t* threads) {
  return guard("get_num_threads", [&] {
    require(threads != nullptr, "threads is missing");
    *threads = core::pool_threads();
  });
}

plait_status plait_get_cpu_info(plait_cpu_info* info) {
  return guard("get_cpu_info", [&] {
    require_struct("info", info);
    const cpu::Machine& machine = cpu::machine();
    info->model = machine.model.c_str();
    info->features = machine.features.c_str();
    info->levels = machine.levels.c_str();
    info->isa = cpu::isa();
  });
}

plait_status plait_get_cuda_info(plait_cuda_info* info) {
  return guard("get_cuda_info", [&] {
    require_struct("info", info);
    const cuda::Machine& machine = cuda::machine();
    info->architectures = machine.architectures;
    info->devices = static_cast<int32_t>(machine.gpus.size());
    info->problem = machine.problem.c_str();
  });
}

plait_status plait_get_gpu_info(int32_t device_index, plait_gpu_info* info) {
  return guard("get_gpu_info", [&] {
    require_struct("info", info);
    const cuda::Gpu& gpu = cuda::machine().gpu(device_index, "device_index is ");
    info->model = gpu.model.c_str();
    info->architecture = gpu.architecture;
    info->multiprocessors = gpu.multiprocessors;
    info->memory_bytes = gpu.memory_bytes;
  });
}

plait_status plait_measure_limit(plait_limit limit, double* rate, const plait_context* context) {
  return guard("measure_limit", [&] {
    require(limit >= PLAIT_LIMIT_READ && limit <= PLAIT_LIMIT_FORK_JOIN, "limit is ", limit,
            "; expected a plait_limit");
    require(rate != nullptr, "rate is missing");
    *rate = cpu::measure_limit(limit, Operands(context).context.executor);
  });
}

plait_status plait_release_memory() { return guard("release_memory", core::release_workspaces); }

void plait_advise_huge_pages(void* memory, size_t bytes) {
  core::advise_huge_pages(memory, static_cast<int64_t>(bytes));
}

plait_status plait_get_tuning_info(plait_tuning_info* info) {
  return guard("get_tuning_info", [&] {
    require_struct("info", info);
    auto& summary = core::per_thread<tuning::Summary>();
    summary = tuning::summarise();
    info->path = tuning::tuning_path().c_str();
    info->entries = summary.entries;
    info->uses = summary.uses;
    info->problem = summary.problem.c_str();
  });
}
