// The C interface of plait/model.h: check the arguments, then call the model.
#include "ops/operands.h"
#include "runtime/model.h"

using namespace plait;
using namespace plait::ops;

namespace {

// Far more than the largest published checkpoints have.
constexpr int64_t kMostItems = 1 << 22;

void require_list(const char* name, const void* items, int64_t count) {
  require(count >= 0 && count <= kMostItems && (count == 0 || items != nullptr), name, " is ",
          count, "; expected 0 to ", kMostItems, ", and as many items");
}

plait_model_options checked(const plait_model_options* options) {
  if (options == nullptr) return {};
  require_struct("options", options);
  if (options->dtype != PLAIT_NO_DTYPE) require_dtype("options.dtype", options->dtype);
  require(options->quantize >= PLAIT_KEEP_WEIGHTS && options->quantize <= PLAIT_QUANTIZE_MXFP4,
          "options.quantize is ", options->quantize, "; expected a plait_quantize");
  require(options->cache_bytes >= 0, "cache_bytes is ", options->cache_bytes,
          "; expected 0 or more");
  require(options->step_tokens >= 0 && options->step_tokens <= PLAIT_MAX_STEP_TOKENS,
          "step_tokens is ", options->step_tokens, "; expected 0 to ", PLAIT_MAX_STEP_TOKENS);
  return *options;
}

runtime::Model& existing(plait_model* model) {
  require(model != nullptr, "model is missing");
  return *model;
}

}  // namespace

plait_status plait_model_check_family(const char* model_type) {
  return guard("Model", [&] {
    const plait_setting setting = {"model_type", model_type != nullptr ? model_type : "null"};
    runtime::family_of(runtime::Settings({&setting, 1}));
  });
}

plait_status plait_model_load(const plait_model_source* source, const plait_model_options* options,
                              plait_model** model, const plait_context* context) {
  return run_operator("Model", context, [&](Operands& operands) {
    require(model != nullptr, "model is missing");
    require_struct("source", source);
    require_list("source.setting_count", source->settings, source->setting_count);
    require_list("source.tensor_count", source->tensors, source->tensor_count);
    const core::DefaultFloatMode mode;
    *model = new plait_model(*source, checked(options), operands.context.executor);
  });
}

void plait_model_free(plait_model* model) { delete model; }

plait_status plait_model_describe(plait_model* model, plait_model_info* info) {
  return guard("model_describe", [&] {
    require_struct("info", info);
    existing(model).describe(*info);
  });
}

plait_status plait_model_submit(plait_model* model, const plait_request* request, int64_t* number) {
  return guard("request", [&] {
    require_struct("request", request);
    require(number != nullptr, "number is missing");
    *number = existing(model).submit(*request);
  });
}

plait_status plait_model_cancel(plait_model* model, int64_t number) {
  return guard("model_cancel", [&] { existing(model).cancel(number); });
}

plait_status plait_model_step(plait_model* model, const plait_listener* listener,
                              const plait_context* context) {
  return run_operator("model_step", context, [&](Operands& operands) {
    if (listener != nullptr) require_struct("listener", listener);
    if (!operands.proceed()) return;
    existing(model).step(listener != nullptr ? *listener : plait_listener{},
                         {operands.context.executor});
  });
}

plait_status plait_model_follow(plait_model* model, int32_t is_patient, const void** message,
                                size_t* bytes, const plait_context* context) {
  return run_operator("model_follow", context, [&](Operands& operands) {
    require(message != nullptr && bytes != nullptr, "message or bytes is missing");
    const auto announced = existing(model).follow(is_patient != 0, {operands.context.executor});
    *message = announced.data();
    *bytes = announced.size();
  });
}

plait_status plait_model_announce(plait_model* model, const void* message, size_t bytes) {
  return guard("model_announce", [&] {
    require(message != nullptr || bytes == 0, "message is missing");
    existing(model).announce({static_cast<const std::byte*>(message), bytes});
  });
}
