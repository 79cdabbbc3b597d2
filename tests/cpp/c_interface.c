/* What only a C caller can get wrong. */
#include <string.h>

#include "expect.h"
#include "plait/plait.h"

static float x_data[8] = {1, 2, 3, 4, 5, 6, 7, 8};
static float h_data[2] = {1, 10};
static float out_data[4];
static plait_tensor x, h, out;

static void reset(void) {
  x = plait_dense(x_data, PLAIT_FP32, 2, (int64_t[]){2, 4});
  h = plait_dense(h_data, PLAIT_FP32, 1, (int64_t[]){2});
  out = plait_dense(out_data, PLAIT_FP32, 2, (int64_t[]){1, 4});
  for (int i = 0; i < 4; ++i) out_data[i] = -1;
}

/* The call fails, says `words`, and leaves the output alone. */
static int refused(plait_status status, const char* words) {
  const int ok = status != PLAIT_OK && strstr(plait_last_error(), words) && out_data[0] == -1;
  if (!ok) printf("the message was: %s\n", plait_last_error());
  reset();
  return ok;
}

static plait_status pre(void) { return plait_static_pre(&x, &h, &out, NULL); }

static void bad_tensors(void) {
  EXPECT(refused(plait_static_pre(NULL, &h, &out, NULL), "x is missing"));
  x.data = NULL;
  EXPECT(refused(pre(), "x has shape [2, 4] but its data is null"));
  h.dtype = (plait_dtype)99;
  EXPECT(pre() == PLAIT_INVALID_TYPE);
  EXPECT(refused(pre(), "h has dtype 99"));
  out.device = PLAIT_CUDA;
  out.device_index = 3;
  EXPECT(refused(pre(), "out is on device cuda:3"));
  x.rank = 17;
  EXPECT(refused(pre(), "x has 17 dimensions"));
  x.shape[1] = -4;
  EXPECT(refused(pre(), "x has shape [2, -4]"));
  x.shape[0] = x.shape[1] = INT64_C(1) << 32;
  EXPECT(refused(pre(), "[4294967296, 4294967296]"));
  x.strides[0] = INT64_MIN;
  EXPECT(refused(pre(), "strides [-9223372036854775808, 1]"));
}

static int32_t broken_run(void* state, int64_t count, plait_task task, void* argument) {
  (void)state, (void)count, (void)task, (void)argument;
  return 7;
}

static void bad_options(void) {
  plait_executor executor = {sizeof executor, broken_run, NULL, 0};
  plait_context context = {.struct_size = sizeof context, .executor = &executor};
  EXPECT(refused(plait_static_pre(&x, &h, &out, &context), "executor.threads is 0"));
  executor.threads = 2;
  context.blocks = 2;
  x = plait_dense(x_data, PLAIT_FP32, 2, (int64_t[]){4, 2});
  out = plait_dense(out_data, PLAIT_FP32, 2, (int64_t[]){2, 2});
  EXPECT(refused(plait_static_pre(&x, &h, &out, &context), "returned 7"));
  context.blocks = -1;
  EXPECT(refused(plait_static_pre(&x, &h, &out, &context), "context.blocks is -1"));
  plait_allocator allocator = {.struct_size = sizeof allocator};
  context = (plait_context){.struct_size = sizeof context, .allocator = &allocator};
  EXPECT(refused(plait_static_pre(&x, &h, &out, &context), "allocator.allocate is missing"));
  plait_variant variant = {.struct_size = sizeof variant};
  EXPECT(refused(plait_variant_named("v5", &variant), "'v5'"));
  EXPECT(refused(plait_mhc_head(&x, NULL, &out, NULL), "params is missing"));
  EXPECT(refused(plait_static_pre_backward(&out, &x, &h, &x, NULL, NULL), "overlaps x"));
  EXPECT(refused(plait_static_pre_backward(&x, &x, &h, NULL, NULL, NULL), "grad_out has shape"));
  EXPECT(refused(plait_static_pre_backward(&out, &x, &h, NULL, &out, NULL), "grad_h has shape"));
  EXPECT(refused(plait_set_num_threads(0), "threads is 0"));
}

static void* make_out(void* state, const plait_tensor* request, const plait_tensor* wanted) {
  (void)request;
  *(plait_tensor*)state = *wanted;
  return out_data;
}

static int32_t stop(void* state) { return state != NULL; }

static void results_on_request(void) {
  plait_tensor wanted = {0};
  plait_results results = {sizeof results, make_out, stop, &wanted};
  const plait_context context = {.struct_size = sizeof context, .results = &results};
  const plait_tensor request = {.struct_size = sizeof request, .rank = PLAIT_TO_BE_MADE};
  EXPECT(plait_static_pre(&x, &h, &request, &context) == PLAIT_OK && out_data[0] == -1);
  EXPECT(wanted.dtype == PLAIT_FP32 && wanted.rank == 2 && wanted.shape[0] == 1 &&
         wanted.shape[1] == 4);
  results.checked = NULL;
  EXPECT(plait_static_pre(&x, &h, &request, &context) == PLAIT_OK && out_data[3] == 84);
  reset();
  EXPECT(refused(plait_static_pre(&x, &h, &request, NULL), "out has dtype 0"));
}

/* Any operator takes a matrix in panels, either way round, and none writes one. */
static void panels(void) {
  enum { kRows = 300, kColumns = 64 };
  static float matrix[kRows][kColumns], copy[kRows * kColumns];
  for (int i = 0; i < kRows * kColumns; ++i) matrix[i / kColumns][i % kColumns] = (float)i;
  plait_tensor w = plait_dense(matrix, PLAIT_FP32, 2, (int64_t[]){kRows, kColumns});
  const plait_tensor one = plait_dense(h_data, PLAIT_FP32, 1, (int64_t[]){1});
  plait_prepared* prepared = NULL;
  EXPECT(plait_prepare(&w, &prepared, NULL) == PLAIT_OK);
  plait_tensor packed = *plait_prepared_tensor(prepared);
  EXPECT(packed.panel_stride == (int64_t)kRows * PLAIT_PANEL_COLUMNS);
  plait_tensor to = plait_dense(copy, PLAIT_FP32, 2, w.shape);
  EXPECT(plait_static_post(&packed, &one, &to, NULL) == PLAIT_OK &&
         copy[kColumns + 40] == matrix[1][40]);
  EXPECT(refused(plait_static_post(&w, &one, &packed, NULL), "a result cannot be in panels"));
  to = plait_dense(copy, PLAIT_FP32, 2, (int64_t[]){kColumns, kRows});
  memcpy(packed.shape, to.shape, sizeof to.shape);
  packed.strides[1] = packed.strides[0];
  packed.strides[0] = 1;
  EXPECT(plait_static_post(&packed, &one, &to, NULL) == PLAIT_OK &&
         copy[40 * kRows + 1] == matrix[1][40]);
  plait_prepared_free(prepared);
}

int main(void) {
  reset();
  bad_tensors();
  bad_options();
  results_on_request();
  panels();
  EXPECT(pre() == PLAIT_OK && out_data[0] == 51 && out_data[3] == 84);
  EXPECT(strcmp(plait_version(), PLAIT_VERSION) == 0);
  return failures != 0;
}
