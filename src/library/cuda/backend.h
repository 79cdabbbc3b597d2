// The CUDA back end, as the ops layer sees it. backend.cpp defines this, or in a build without
// CUDA, absent.cpp.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/calls.h"
#include "core/error.h"
#include "core/executor.h"

namespace plait::cuda {

struct Gpu {
  std::string model;
  int architecture;  // 90 for sm_90
  int multiprocessors;
  int64_t memory_bytes;
  int64_t cache_bytes;
  int64_t shared_bytes;  // the most that a block can ask for
};

struct Machine {
  const char* architectures;
  std::vector<Gpu> gpus;
  std::string problem;  // why there are none

  // `subject` starts the message, if there is no such device.
  template <class... Parts>
  [[nodiscard]] const Gpu& gpu(int32_t index, const Parts&... subject) const {
    core::require(!gpus.empty(), subject..., index, ", but ", problem);
    core::require(index >= 0 && index < std::ssize(gpus), subject..., index,
                  ", but the last GPU is cuda:", gpus.size() - 1);
    return gpus[index];
  }
};

// Found at first use, so that a process that never asks never starts the driver.
const Machine& machine();

// The view's device can run our kernels, and can reach the view's memory.
void require_usable(const core::View& view);

const core::Backend& backend();

// Its entries. Each queues the kernels of a checked call.
void mix(const core::MixCall& call, const core::Context& context);
void post(const core::PostCall& call, const core::Context& context);
void pre(const core::PostCall* first, const core::PreCall& call, const core::Context& context);
void sinkhorn(const core::SinkhornCall& call, const core::Context& context);
void blend_backward(const core::BlendGradCall& call, const core::Context& context);
void pre_backward(const core::BlendGradCall* first, const core::PreGradCall& call,
                  const core::Context& context);
void sinkhorn_backward(const core::SinkhornGradCall& call, const core::Context& context);
void matmul(const core::MatmulCall& call, const core::Context& context);
core::Prepared prepare(const core::View& weights, const core::Context& context);

}  // namespace plait::cuda
