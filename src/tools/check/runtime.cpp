// Whole models give the same bits however their prompts are cut, and the recorded ones on every
// CPU.
#include "check/report.h"
#include "check/tiny_model.h"

namespace plait::check {
namespace {

struct RecordedModel {
  const char* name;
  TinyModel (*make)();
  plait_dtype dtype;
  plait_quantize quantize;
  uint32_t hash;  // a failure's label has the new value
};

constexpr RecordedModel kRecordedModels[] = {
    {"DeepSeek-V4 in fp32", TinyModel::deepseek_v4, PLAIT_FP32, PLAIT_KEEP_WEIGHTS, 0xa48046c1},
    {"DeepSeek-V4 in bf16 and MXFP4", TinyModel::deepseek_v4, PLAIT_BF16, PLAIT_QUANTIZE_MXFP4,
     0x004c5f6e},
    {"Qwen3-MoE in bf16", TinyModel::qwen3_moe, PLAIT_BF16, PLAIT_KEEP_WEIGHTS, 0x0e287307},
    {"Qwen3-MoE in fp16 and FP8", TinyModel::qwen3_moe, PLAIT_FP16, PLAIT_QUANTIZE_FP8, 0x58de8168},
};

}  // namespace

void check_runtime(Report& report) {
  if (device_in_use->kind() != PLAIT_CPU) return;
  for (const RecordedModel& recorded : kRecordedModels) {
    const TinyModel tiny = recorded.make();
    plait_model_options options = {};
    options.dtype = recorded.dtype;
    options.quantize = recorded.quantize;
    const std::vector<uint32_t> whole = score_and_sample(load(tiny, options).get());
    options.step_tokens = 7;
    report.begin(recorded.name);
    report.expect("a model's bits in any chunks",
                  score_and_sample(load(tiny, options).get()) == whole);
    if (std::string_view(cpu_info().isa) == "portable") continue;
    uint32_t hash = 2166136261;
    for (const uint32_t word : whole) hash = std::rotl((hash ^ word) * 16777619, 13);
    report.begin(recorded.name, " hashes to 0x", std::hex, hash);
    report.expect("a model's bits as on other CPUs", hash == recorded.hash);
  }
}

}  // namespace plait::check
