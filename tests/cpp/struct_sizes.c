/* Every struct that a caller passes is refused unless its size is exactly the header's. */
#include <string.h>

#include "expect.h"
#include "plait/model.h"

/* Tries `call` with sizes of `value` that an older, a newer or a careless program would give. */
#define EXPECT_REFUSED(type, name, value, call)                            \
  for (int trial = 0; trial < 3; ++trial) {                                \
    const size_t sizes[] = {sizeof(type) - 8, sizeof(type) + 8, 0};        \
    (value).struct_size = sizes[trial];                                    \
    EXPECT(is_refused((call), #type, (name), sizes[trial], sizeof(type))); \
    (value).struct_size = sizeof(type);                                    \
  }

static int is_refused(plait_status status, const char* type, const char* name, size_t given,
                      size_t expected) {
  char words[200];
  snprintf(words, sizeof words,
           ": %s.struct_size is %zu; expected %zu. Set it to sizeof(%s), and compile the program",
           name, given, expected, type);
  if (status == PLAIT_INVALID_VALUE && strstr(plait_last_error(), words) != NULL) return 1;
  printf("the status was %d, and the message: %s\n", status, plait_last_error());
  return 0;
}

static float memory[8][8];

/* Of ones in every size. */
static plait_tensor array(int index, int32_t rank) {
  return plait_dense(memory[index], PLAIT_FP32, rank, (int64_t[]){1, 1});
}

static void tensors_and_options(void) {
  plait_tensor x = array(0, 2), w = array(1, 2), out = array(2, 2);
  plait_linear_options options = {0};
  plait_prepared* prepared = NULL;
  EXPECT_REFUSED(plait_tensor, "a", x, plait_matmul(&x, &w, NULL, &out, 0, NULL));
  EXPECT_REFUSED(plait_tensor, "b", w, plait_matmul(&x, &w, NULL, &out, 0, NULL));
  EXPECT_REFUSED(plait_tensor, "out", out, plait_matmul(&x, &w, NULL, &out, 0, NULL));
  EXPECT_REFUSED(plait_tensor, "out", out, plait_linear(&x, &w, NULL, NULL, NULL, &out, NULL));
  EXPECT_REFUSED(plait_tensor, "w", w, plait_prepare(&w, &prepared, NULL));
  EXPECT_REFUSED(plait_linear_options, "options", options,
                 plait_linear(&x, &w, NULL, NULL, &options, &out, NULL));
  EXPECT(plait_linear(&x, &w, NULL, NULL, &options, &out, NULL) == PLAIT_OK);
}

static plait_status run_in(plait_context context) {
  const plait_tensor x = array(0, 1), out = array(1, 1);
  context.struct_size = sizeof context;
  return plait_activation(&x, PLAIT_EXP, &out, &context);
}

static void contexts(void) {
  const plait_tensor x = array(0, 1), out = array(1, 1);
  plait_context context = {0};
  plait_executor executor = {0};
  plait_allocator allocator = {0};
  plait_plan plan = {0};
  plait_results results = {0};
  double rate = 0;
  EXPECT_REFUSED(plait_context, "context", context, plait_rms_norm(&x, NULL, 0, &out, &context));
  EXPECT_REFUSED(plait_context, "context", context,
                 plait_measure_limit(PLAIT_LIMIT_READ, &rate, &context));
  EXPECT_REFUSED(plait_executor, "executor", executor,
                 run_in((plait_context){.executor = &executor}));
  EXPECT_REFUSED(plait_allocator, "allocator", allocator,
                 run_in((plait_context){.allocator = &allocator}));
  EXPECT_REFUSED(plait_plan, "plan", plan, run_in((plait_context){.plan = &plan}));
  EXPECT_REFUSED(plait_results, "results", results, run_in((plait_context){.results = &results}));
}

static void connections(void) {
  const plait_tensor x = array(0, 2), u = array(1, 1), comb = array(2, 2);
  plait_variant variant = {0};
  plait_mhc_params params = {.variant = &variant};
  plait_mhc_param_grads grads = {0};
  EXPECT_REFUSED(plait_variant, "variant", variant, plait_variant_named("glm5", &variant));
  EXPECT(plait_variant_named("glm5", &variant) == PLAIT_OK);
  EXPECT_REFUSED(plait_variant, "variant", variant, plait_sinkhorn(&x, &variant, &comb, NULL));
  EXPECT_REFUSED(plait_mhc_params, "params", params, plait_mhc_head(&x, &params, &u, NULL));
  EXPECT_REFUSED(plait_variant, "variant", variant, plait_mhc_head(&x, &params, &u, NULL));
  EXPECT_REFUSED(plait_mhc_param_grads, "param_grads", grads,
                 plait_mhc_head_backward(&u, &x, &params, NULL, &grads, NULL));
}

static void groups(void) {
  plait_engine engine = {0};
  plait_group_options options = {0};
  plait_group_info info = {0};
  plait_link_probe probe = {0};
  plait_group* group = NULL;
  EXPECT_REFUSED(plait_engine, "engine", engine, plait_group_from_engine(&engine, NULL, &group));
  EXPECT_REFUSED(plait_group_options, "options", options,
                 plait_group_from_name("struct sizes", 0, 1, &options, &group));
  EXPECT(plait_group_from_name("struct sizes", 0, 1, &options, &group) == PLAIT_OK);
  EXPECT_REFUSED(plait_group_info, "info", info, plait_group_get_info(group, &info));
  EXPECT_REFUSED(plait_link_probe, "probe", probe, plait_measure_link(&probe, NULL, NULL, group));
  plait_group_free(group);
}

static void do_nothing(void* state) { (void)state; }

static void tools(void) {
  plait_problem problem = {.op = "matmul", .dtype = PLAIT_FP32, .sizes = {1, 1, 1}};
  plait_tune_options options = {.dry_run = 1};
  plait_tuning_info tuning = {0};
  plait_cpu_info cpu = {0};
  plait_cuda_info cuda = {0};
  plait_gpu_info gpu = {0};
  plait_simulation simulation = {0};
  EXPECT_REFUSED(plait_problem, "problem", problem, plait_tune(&problem, &options, NULL, NULL));
  EXPECT_REFUSED(plait_tune_options, "options", options,
                 plait_tune(&problem, &options, NULL, NULL));
  EXPECT_REFUSED(plait_tuning_info, "info", tuning, plait_get_tuning_info(&tuning));
  EXPECT_REFUSED(plait_cpu_info, "info", cpu, plait_get_cpu_info(&cpu));
  EXPECT_REFUSED(plait_cuda_info, "info", cuda, plait_get_cuda_info(&cuda));
  EXPECT_REFUSED(plait_gpu_info, "info", gpu, plait_get_gpu_info(0, &gpu));
  EXPECT_REFUSED(plait_simulation, "simulation", simulation,
                 plait_simulate(1, 1, do_nothing, NULL, &simulation));
}

static void models(void) {
  plait_model_source source = {.struct_size = sizeof source};
  plait_model_options options = {.struct_size = sizeof options};
  plait_model* model = NULL;
  EXPECT_REFUSED(plait_model_source, "source", source,
                 plait_model_load(&source, NULL, &model, NULL));
  EXPECT_REFUSED(plait_model_options, "options", options,
                 plait_model_load(&source, &options, &model, NULL));
}

int main(void) {
  tensors_and_options();
  contexts();
  connections();
  groups();
  tools();
  models();
  return failures != 0;
}
