/* Compiled against each release's plait.h, and run on today's library. It passes every struct that
 * has a size, so it must use nothing that 0.1.0 lacks. */
#include <math.h>
#include <string.h>

#include "../cpp/expect.h"
#include "plait/plait.h"

#define DENSE(data, ...) \
  plait_dense(data, PLAIT_FP32, sizeof((int64_t[]){__VA_ARGS__}) / 8, (int64_t[]){__VA_ARGS__})

static int32_t run_in_turn(void* state, int64_t count, plait_task task, void* argument) {
  (void)state;
  task(0, count, argument);
  return 0;
}

static void count_candidate(void* state, const plait_candidate* candidate) {
  *(int*)state += candidate->dropped == NULL && candidate->seconds > 0 ? 1 : 0;
}

/* With no weights, pre is 1/2 for each of the two streams. */
static void connection(const plait_context* context) {
  float values[2][3] = {{1, 2, 3}, {3, 4, 5}}, zeros[8 * 6] = {0}, ones[3] = {1, 1, 1};
  float mixed[3], gates[2], matrix[4], kept[9], base_gradient[8];
  const plait_tensor x = DENSE(values, 2, 3), fn = DENSE(zeros, 8, 6), scale = DENSE(ones, 3);
  const plait_tensor base = DENSE(zeros, 8), u = DENSE(mixed, 3), post = DENSE(gates, 2);
  const plait_tensor comb = DENSE(matrix, 2, 2), saved = DENSE(kept, 9);
  const plait_tensor grad_u = DENSE(ones, 3), grad_base = DENSE(base_gradient, 8);
  plait_variant variant = {.struct_size = sizeof variant};
  EXPECT(plait_variant_named("paper", &variant) == PLAIT_OK && variant.iterations == 20);
  const plait_mhc_params params = {sizeof params, &fn, &scale, &base, &variant, NULL, NULL, &saved};
  EXPECT(plait_mhc_pre(&x, &params, &u, &post, &comb, context) == PLAIT_OK);
  EXPECT(mixed[0] == 2 && mixed[2] == 4 && gates[1] == 1 && fabsf(matrix[3] - 0.5F) < 1e-6F);
  const plait_mhc_param_grads grads = {sizeof grads, NULL, NULL, &grad_base, NULL};
  EXPECT(plait_mhc_pre_backward(&grad_u, NULL, NULL, &x, &params, NULL, &grads, context) ==
         PLAIT_OK);
  EXPECT(base_gradient[0] == 1.5F && base_gradient[1] == 3);
}

static void product(const plait_context* context) {
  float left[2] = {1, 2}, right[2][2] = {{3, 4}, {5, 6}}, result[2] = {0};
  const plait_tensor a = DENSE(left, 1, 2), b = DENSE(right, 2, 2), out = DENSE(result, 1, 2);
  const plait_group_options options = {.struct_size = sizeof options, .timeout = 10};
  plait_group_info info = {.struct_size = sizeof info};
  plait_prepared* prepared = NULL;
  plait_group* group = NULL;
  EXPECT(plait_prepare(&b, &prepared, context) == PLAIT_OK);
  EXPECT(plait_group_from_name("an earlier release", 0, 1, &options, &group) == PLAIT_OK);
  EXPECT(plait_group_get_info(group, &info) == PLAIT_OK && info.size == 1);
  EXPECT(plait_matmul_all_reduce(&a, plait_prepared_tensor(prepared), NULL, &out, group, context) ==
         PLAIT_OK);
  EXPECT(result[0] == 13 && result[1] == 16);
  EXPECT(plait_matmul(&b, &a, NULL, &out, 0, context) == PLAIT_INVALID_VALUE);
  EXPECT(strstr(plait_last_error(), "b has shape [1, 2]") != NULL);
  plait_group_free(group);
  plait_prepared_free(prepared);
}

static void search_and_machine(void) {
  int timed = 0;
  const plait_problem problem = {sizeof problem, "matmul", PLAIT_BF16, PLAIT_CPU, 0, 0, 1,
                                 {4, 8, 8}};
  const plait_tune_options options = {
      .struct_size = sizeof options, .dry_run = 1, .report = count_candidate, .state = &timed};
  plait_tuning_info tuning = {.struct_size = sizeof tuning};
  plait_cpu_info cpu = {.struct_size = sizeof cpu};
  plait_cuda_info cuda = {.struct_size = sizeof cuda};
  EXPECT(plait_tune(&problem, &options, NULL, NULL) == PLAIT_OK && timed > 0);
  EXPECT(plait_get_tuning_info(&tuning) == PLAIT_OK && tuning.uses == 0);
  EXPECT(plait_get_cpu_info(&cpu) == PLAIT_OK && strstr(cpu.levels, cpu.isa) != NULL);
  EXPECT(plait_get_cuda_info(&cuda) == PLAIT_OK && cuda.devices >= 0);
}

int main(void) {
  const plait_executor executor = {sizeof executor, run_in_turn, NULL, 2};
  const plait_plan plan = {sizeof plan, 1, 1, 2};
  const plait_context context = {
      .struct_size = sizeof context, .executor = &executor, .plan = &plan};
  connection(&context);
  product(&context);
  search_and_machine();
  return failures != 0;
}
