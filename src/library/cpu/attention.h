// Shares attention out among the threads.
#pragma once

#include <span>

#include "core/executor.h"
#include "cpu/attention_job.h"

namespace plait::cpu {

// Runs them all together. Each has `kv_heads` heads of keys and values, and they may differ in all
// else, as the sequences of a ragged batch do.
void attend(std::span<const AttentionJob> jobs, int64_t kv_heads, const core::Executor& executor);

}  // namespace plait::cpu
