/* Plait's C interface. docs/operators.md defines what each operator computes.
 *
 * Every struct starts with its own size: start from zero (`plait_context context = {sizeof
 * context};`) and set what you need. Compile a program again for each release, as a struct of any
 * other size is refused. A call whose arguments are refused leaves its outputs untouched. Every
 * function may be called from many threads at once. */
#ifndef PLAIT_PLAIT_H
#define PLAIT_PLAIT_H

#include <stddef.h>
#include <stdint.h>

#define PLAIT_VERSION "0.3.0"
#define PLAIT_MAX_RANK 16
#define PLAIT_MAX_STREAMS 16 /* of the dynamic operators; the static ones take any number */
#define PLAIT_MAX_ITERATIONS 1000
#define PLAIT_MAX_THREADS 1024
#define PLAIT_MAX_MATMUL_SIZE 0x7fff0000 /* of M, N and K */
#define PLAIT_MAX_EXPERTS (1 << 20)
#define PLAIT_MAX_POSITIONS (1 << 21) /* of attention's queries, and of its keys */
#define PLAIT_MAX_RANKS 1024
#define PLAIT_PANEL_COLUMNS 32
#define PLAIT_PACKED (-1)

#define PLAIT_API __attribute__((visibility("default")))

/* C lets any integer into an enum. C++ does only if the enum has a fixed type. */
#ifdef __cplusplus
#define PLAIT_ENUM(name) enum name : int32_t
extern "C" {
#else
#define PLAIT_ENUM(name) enum name
#endif

/* ---- Status ---------------------------------------------------------------------------------- */

typedef PLAIT_ENUM(plait_status){
    PLAIT_OK = 0,           PLAIT_INVALID_VALUE = 1, /* a shape, size, device, overlap or option */
    PLAIT_INVALID_TYPE = 2, PLAIT_OUT_OF_MEMORY = 3, PLAIT_RUNTIME_ERROR = 4,
} plait_status;

/* The message of the calling thread's latest failure, valid until its next one. */
PLAIT_API const char* plait_last_error(void);
/* For adapters, such as plait/mpi.h: makes that message "operation: message", and returns `status`.
 */
PLAIT_API plait_status plait_set_error(plait_status status, const char* operation,
                                       const char* message);

/* ---- Tensors --------------------------------------------------------------------------------- */

typedef PLAIT_ENUM(plait_dtype){
    PLAIT_NO_DTYPE = 0, /* so that a tensor left zeroed is refused */
    PLAIT_FP32 = 1,
    PLAIT_FP16 = 2,
    PLAIT_BF16 = 3,
    /* Those are the storage types, which any operand may have. These go only where one says so. */
    PLAIT_FP8_E4M3 = 4, /* with a NaN and no infinities */
    PLAIT_E8M0 = 5,     /* 2^(byte - 127); 255 is NaN */
    PLAIT_UINT8 = 6,
    PLAIT_INT8 = 7,
    PLAIT_INT32 = 8,
    PLAIT_INT64 = 9,
    PLAIT_BOOL = 10, /* one byte */
} plait_dtype;

typedef PLAIT_ENUM(plait_device){
    PLAIT_CPU = 0,
    PLAIT_CUDA = 1,
} plait_device;

/* A view of memory that the caller owns. Any strides and any alignment are accepted. */
typedef struct plait_tensor {
  size_t struct_size;
  void* data;
  plait_dtype dtype;
  plait_device device;
  int32_t device_index;
  int32_t rank;
  int64_t shape[PLAIT_MAX_RANK];
  int64_t strides[PLAIT_MAX_RANK]; /* in elements */
  /* 0, except in prepared weights. Otherwise the matrix's axis of stride 1 is cut into panels of
   * PLAIT_PANEL_COLUMNS, which start this many elements apart. PLAIT_PACKED marks the bytes of a
   * weight from plait_prepare_linear. */
  int64_t panel_stride;
} plait_tensor;

/* Describes a row-major array in host memory. The call that receives it reports a bad shape. */
static inline plait_tensor plait_dense(const void* data, plait_dtype dtype, int32_t rank,
                                       const int64_t* shape) {
  plait_tensor tensor = {sizeof(plait_tensor), (void*)data, dtype, PLAIT_CPU, 0, rank, {0}, {0}, 0};
  uint64_t stride = 1;
  for (int32_t axis = rank > 0 && rank <= PLAIT_MAX_RANK ? rank - 1 : -1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = (int64_t)stride;
    stride *= (uint64_t)shape[axis];
  }
  return tensor;
}

/* Asks for huge pages under a large buffer that nothing has written yet. An output that faults in
 * 4 KiB at a time can take longer than the operator. */
PLAIT_API void plait_advise_huge_pages(void* memory, size_t bytes);

/* Frees the workspace that the calling thread keeps between calls, for itself and its workers. */
PLAIT_API plait_status plait_release_memory(void);

/* ---- Where a call runs ----------------------------------------------------------------------- */

typedef void (*plait_task)(int64_t begin, int64_t end, void* argument);

/* Someone else's threads. `run` calls `task` on ranges that cover [0, count) exactly once, and
 * returns 0 when all have finished. It may run them one after another: no task waits for any. */
typedef struct plait_executor {
  size_t struct_size;
  int32_t (*run)(void* state, int64_t count, plait_task task, void* argument);
  void* state;
  int32_t threads;
} plait_executor;

/* Someone else's GPU memory, for a call's temporary arrays. `allocate` returns memory aligned to
 * 256 bytes on the call's device, or NULL. `release` comes as soon as the kernels are queued, so
 * the memory may be reused by later work on the same stream, and by nothing else until that is
 * done. */
typedef struct plait_allocator {
  size_t struct_size;
  void* (*allocate)(void* state, size_t bytes);
  void (*release)(void* state, void* memory);
  void* state;
} plait_allocator;

/* How a collective is cut up. 0 means automatic, and rank 0's plan is the one that counts. */
typedef struct plait_plan {
  size_t struct_size;
  int64_t tile_rows;    /* in one exchange, over all ranks */
  int64_t tile_columns; /* a tile shrinks to fit the exchange buffer */
  int64_t lag;          /* how many later tiles a rank starts before it waits for one: 1 to 3 */
} plait_plan;

/* As an output's rank, with all else zero but its size: a request to `context.results`. A product's
 * request may also give a dtype. One for a result that the operator does not have is ignored. */
#define PLAIT_TO_BE_MADE (-1)

/* For bindings, which then need not know any result's shape. Either function may be NULL. */
typedef struct plait_results {
  size_t struct_size;
  /* Returns fresh memory for the row-major array `wanted`, or NULL if there is none. */
  void* (*make)(void* state, const plait_tensor* request, const plait_tensor* wanted);
  /* Comes when all arguments have passed. Anything but 0 ends the call there, with PLAIT_OK. */
  int32_t (*checked)(void* state);
  void* state;
} plait_results;

/* The last argument of every operator. NULL means the defaults. Nothing here changes a result.
 * A call runs where its tensors are. On a GPU it queues its kernels and returns without waiting. */
typedef struct plait_context {
  size_t struct_size;
  const plait_executor* executor; /* NULL: Plait's own pool */
  int64_t blocks; /* work blocks; 0, or more than there is work for, means automatic */
  void* stream;   /* a cudaStream_t of the tensors' device; NULL: its default stream */
  const plait_allocator* allocator; /* NULL: a stream-ordered pool of Plait's own */
  const plait_plan* plan;           /* for the collectives; NULL: automatic */
  const plait_results* results;     /* NULL: the caller brings every output */
} plait_context;

/* Sizes Plait's own pool. The default is PLAIT_NUM_THREADS, or else the physical cores that
 * affinity and cgroup limits allow. */
PLAIT_API plait_status plait_set_num_threads(int32_t threads);
PLAIT_API plait_status plait_get_num_threads(int32_t* threads);

/* ---- Prepared weights ------------------------------------------------------------------------ */

/* A snapshot of a weight matrix, laid out for the kernels. It gives the same bits as the matrix. */
typedef struct plait_prepared plait_prepared;

PLAIT_API plait_status plait_prepare(const plait_tensor* w, plait_prepared** prepared,
                                     const plait_context* context);
/* The tensor to pass in place of the matrix. It lives as long as `prepared`, and may be in panels.
 */
PLAIT_API const plait_tensor* plait_prepared_tensor(const plait_prepared* prepared);
PLAIT_API void plait_prepared_free(plait_prepared* prepared);

/* ---- Static mHC: x is [B*N, ...], and stream n of item b is row b*N + n ---------------------- */

/* out[b] = sum over n of h[n] * x[b*N+n] */
PLAIT_API plait_status plait_static_pre(const plait_tensor* x, const plait_tensor* h,
                                        const plait_tensor* out, const plait_context* context);
/* out[b*N+n] = h[n] * y[b] */
PLAIT_API plait_status plait_static_post(const plait_tensor* y, const plait_tensor* h,
                                         const plait_tensor* out, const plait_context* context);
/* out[b*N+t] = sum over r of h[r,t] * x[b*N+r]. `out` may be x itself. */
PLAIT_API plait_status plait_static_res(const plait_tensor* x, const plait_tensor* h,
                                        const plait_tensor* out, const plait_context* context);

/* ---- Dynamic mHC ------------------------------------------------------------------------------
 * x and out are [..., n, D]; y and u are [..., D]; pre and post are [..., n]; comb is [..., n, n],
 * indexed [source, target]. u and out have x's type; pre, post and comb are returned in fp32.
 * Where comb is the identity, pass NULL for it. */

typedef PLAIT_ENUM(plait_comb){
    PLAIT_COMB_SINKHORN = 0,
    PLAIT_COMB_SINKHORN_TRANSPOSED = 1, /* the logits are indexed [target, source] */
    PLAIT_COMB_IDENTITY = 2,
    /* Sinkhorn itself works on [target, source], so its softmax is over the sources. */
    PLAIT_COMB_SINKHORN_BY_TARGET = 3,
} plait_comb;

typedef PLAIT_ENUM(plait_head){
    PLAIT_HEAD_GATED = 0,
    PLAIT_HEAD_MEAN = 1, /* takes no fn, scale or base */
} plait_head;

/* The choices in which models' mHC differ. */
typedef struct plait_variant {
  size_t struct_size;
  plait_comb comb;
  plait_head head;
  int64_t iterations;
  double eps;       /* added to pre, and throughout Sinkhorn */
  double rms_eps;   /* under the root of the streams' mean square */
  double post_gain; /* post = post_gain * sigmoid + post_eps */
  double post_eps;
  int32_t pre_omits_eps;
  int32_t rms_eps_is_outside; /* the streams are divided by rms + rms_eps */
  double comb_limit;          /* comb's logits are clamped to this size; 0: they are not */
} plait_variant;

/* Fills in "deepseek_v4", "glm5", "hy4", "paper", "megatron", "liger", "xing4" or "openpangu2". Set
 * variant->struct_size first. */
PLAIT_API plait_status plait_variant_named(const char* name, plait_variant* variant);

/* One hyper-connection's parameters, each of any storage type. */
typedef struct plait_mhc_params {
  size_t struct_size;
  const plait_tensor* fn;          /* [rows, n*D]: rows is 2n+n*n, 2n without comb, n in a head */
  const plait_tensor* scale;       /* [3], [2] without comb, [1] in a head */
  const plait_tensor* base;        /* [rows] */
  const plait_variant* variant;    /* NULL: deepseek_v4 */
  const plait_tensor* norm_weight; /* [D], to RMS-normalise u; or NULL */
  const double* norm_eps;          /* NULL: the variant's rms_eps */
  /* For training: fp32 [..., rows + 1]. A forward call fills it, and its backward call reads it. */
  const plait_tensor* saved;
} plait_mhc_params;

PLAIT_API plait_status plait_mhc_weights(const plait_tensor* x, const plait_mhc_params* params,
                                         const plait_tensor* pre, const plait_tensor* post,
                                         const plait_tensor* comb, const plait_context* context);
PLAIT_API plait_status plait_mhc_mix(const plait_tensor* x, const plait_tensor* pre,
                                     const plait_tensor* u, const plait_context* context);
/* plait_mhc_weights, then plait_mhc_mix. */
PLAIT_API plait_status plait_mhc_pre(const plait_tensor* x, const plait_mhc_params* params,
                                     const plait_tensor* u, const plait_tensor* post,
                                     const plait_tensor* comb, const plait_context* context);
/* `out` may be x itself. */
PLAIT_API plait_status plait_mhc_post(const plait_tensor* y, const plait_tensor* x,
                                      const plait_tensor* post, const plait_tensor* comb,
                                      const plait_tensor* out, const plait_context* context);
/* plait_mhc_post, then plait_mhc_pre of its result, in one pass and with the same bits. */
PLAIT_API plait_status plait_mhc_post_pre(const plait_tensor* y, const plait_tensor* x,
                                          const plait_tensor* post, const plait_tensor* comb,
                                          const plait_mhc_params* params, const plait_tensor* out,
                                          const plait_tensor* u, const plait_tensor* next_post,
                                          const plait_tensor* next_comb,
                                          const plait_context* context);
/* DeepSeek-V4.1's step: a post, a mix of its result by the `pre` of the step before, and that
 * result's weights. On the CPU only. */
PLAIT_API plait_status plait_mhc_delayed_post_pre(
    const plait_tensor* y, const plait_tensor* x, const plait_tensor* pre, const plait_tensor* post,
    const plait_tensor* comb, const plait_mhc_params* params, const plait_tensor* out,
    const plait_tensor* u, const plait_tensor* next_pre, const plait_tensor* next_post,
    const plait_tensor* next_comb, const plait_context* context);
PLAIT_API plait_status plait_mhc_head(const plait_tensor* x, const plait_mhc_params* params,
                                      const plait_tensor* u, const plait_context* context);
/* logits is [..., n, n]. */
PLAIT_API plait_status plait_sinkhorn(const plait_tensor* logits, const plait_variant* variant,
                                      const plait_tensor* comb, const plait_context* context);

/* ---- Qwen4's gated residual -------------------------------------------------------------------
 * Its other steps are plait_linear, and plait_mhc_post without comb. On the CPU only. */

/* The RMS norm of each stream, times 1 + weight. `weight` is [n, D]. `out` may be x itself. */
PLAIT_API plait_status plait_stream_norm(const plait_tensor* x, const plait_tensor* weight,
                                         double eps, const plait_tensor* out,
                                         const plait_context* context);
/* u = the mean over the streams of sigmoid(logits) * x. `logits` has x's shape and type. */
PLAIT_API plait_status plait_gated_mix(const plait_tensor* x, const plait_tensor* logits,
                                       const plait_tensor* u, const plait_context* context);

/* ---- RMS norm -------------------------------------------------------------------------------- */

/* out = x / sqrt(mean(x^2) + eps) * weight, over the last axis. `weight` is [D], of any storage
 * type, or NULL. `out` has x's type, and may be x itself. On the CPU only. */
PLAIT_API plait_status plait_rms_norm(const plait_tensor* x, const plait_tensor* weight, double eps,
                                      const plait_tensor* out, const plait_context* context);

/* ---- Matmul ---------------------------------------------------------------------------------- */

/* out[..., N] = a[..., K] * b[K, N] + bias[N]. Transposes and padded rows are a matter of strides.
 * a and b have one type; out, and bias unless it is NULL, have that type or fp32.
 * A batch b[..., K, N] takes a[..., M, K], with leading axes that broadcast as in NumPy.
 * `split_k` is the most shares that K is cut into, or 0 for automatic. It changes no bit. */
PLAIT_API plait_status plait_matmul(const plait_tensor* a, const plait_tensor* b,
                                    const plait_tensor* bias, const plait_tensor* out,
                                    int64_t split_k, const plait_context* context);

/* ---- Linear layers, on the CPU only ---------------------------------------------------------- */

/* NULL stands for all zeros. */
typedef struct plait_linear_options {
  size_t struct_size;
  /* What one scale covers. `block_columns` is a multiple of 32, or all. A size of 0 follows from
   * the shapes: the power of two that fits, or else an exact division. */
  int64_t block_rows, block_columns;
  /* Unless `whole_columns` is 0, x and the weight are the columns from `first_column` on of a
   * product with that many, and are summed as they would be there. They start and end at multiples
   * of 32, or where it ends. `scales` has the blocks that they touch, whose size must be given. */
  int64_t first_column, whole_columns;
} plait_linear_options;

/* out[..., N] = x[..., K] * weight[N, K]^T + bias[N]. x, bias and out may each have any storage
 * type. The weight has one of those and no `scales`, or else is quantised:
 * - PLAIT_FP8_E4M3 [N, K], or
 * - PLAIT_UINT8 or PLAIT_INT8 [N, K / 2], pairs of MXFP4's e2m1 codes, the low four bits first.
 *
 * `scales` multiply it, one for each block: [ceil(N / block_rows), ceil(K / block_columns)], of
 * PLAIT_FP32, PLAIT_E8M0 or its bytes as PLAIT_UINT8. Last axes of size 1 may be left out. */
PLAIT_API plait_status plait_linear(const plait_tensor* x, const plait_tensor* weight,
                                    const plait_tensor* bias, const plait_tensor* scales,
                                    const plait_linear_options* options, const plait_tensor* out,
                                    const plait_context* context);

/* The same for a mixture of experts. weights, bias and scales have a first axis of E experts, and
 * `experts` [..., k], of PLAIT_INT32 or PLAIT_INT64, names one for each row of out [..., k, N], or
 * -1 for a row of zeros. x is [..., k, K], or [..., 1, K] if a token's experts share its row. */
PLAIT_API plait_status plait_grouped_linear(const plait_tensor* x, const plait_tensor* weights,
                                            const plait_tensor* experts, const plait_tensor* bias,
                                            const plait_tensor* scales,
                                            const plait_linear_options* options,
                                            const plait_tensor* out, const plait_context* context);

/* Packs a weight [N, K] or experts' weights [E, N, K], with their scales, in the order in which the
 * kernels read them. Pass plait_prepared_tensor(*prepared) as the weight of any linear, with no
 * scales and no block. It gives the same bits. A part in `options` is the default for those calls.
 */
PLAIT_API plait_status plait_prepare_linear(const plait_tensor* weight, const plait_tensor* scales,
                                            const plait_linear_options* options,
                                            plait_prepared** prepared,
                                            const plait_context* context);
/* Writes back what was packed, into row-major arrays of the shapes and types that it had. */
PLAIT_API plait_status plait_unpack_linear(const plait_tensor* packed, const plait_tensor* weight,
                                           const plait_tensor* scales,
                                           const plait_context* context);

/* ---- Attention and activations, on the CPU only ---------------------------------------------- */

/* out[B, H, Q, E] = softmax(scale * q * k^T + mask) * v, where q is [B, H, Q, D], k is [B, G, T, D]
 * and v is [B, G, T, E], all of one type. Query head h uses head h / (H / G) of k and v. `mask` is
 * [B, H, Q, T], with 1 for any size but the last, or NULL. One of PLAIT_BOOL shows the keys where
 * it is true; one of a storage type hides them where it is that type's lowest value, or -inf. The
 * last query stands at the last key. With `causal`, a query sees no later key; with a `window`
 * above 0, only keys fewer than that many positions away. A query that sees none gets zeros.
 * `sinks` is [H], or NULL: one more logit for each head, whose value is zero. */
PLAIT_API plait_status plait_attention(const plait_tensor* q, const plait_tensor* k,
                                       const plait_tensor* v, const plait_tensor* mask,
                                       const plait_tensor* sinks, int32_t causal, int64_t window,
                                       double scale, const plait_tensor* out,
                                       const plait_context* context);

typedef PLAIT_ENUM(plait_activation_function){
    PLAIT_SIGMOID = 0,  PLAIT_SILU = 1, PLAIT_GELU_TANH = 2, /* GELU's approximation by tanh */
    PLAIT_SOFTPLUS = 3, PLAIT_EXP = 4,
} plait_activation_function;

/* Of each element, with the same bits wherever it lies. `out` has x's type, and may be x itself. */
PLAIT_API plait_status plait_activation(const plait_tensor* x, plait_activation_function function,
                                        const plait_tensor* out, const plait_context* context);

/* ---- Groups -----------------------------------------------------------------------------------
 * Ranks that call collectives together, in the same order, from one thread at a time. Those on one
 * host share memory, and an engine carries the rest. plait/mpi.h makes a group from a communicator.
 *
 * A call on which the ranks disagree, or whose arguments one of them refuses, fails on the others
 * with PLAIT_INVALID_VALUE, and the group can go on. One that fails while it runs may have written
 * part of its outputs, and the group refuses every later call. */

typedef struct plait_group plait_group;

/* Someone else's messages. Those from one rank to another arrive in order, into receives in the
 * order in which they were posted, and each has its receive's size. No function may block. Each
 * returns NULL, or why it failed. */
typedef struct plait_engine {
  size_t struct_size;
  int32_t rank;
  int32_t size;
  void* state;
  const char* (*send)(void* state, int32_t peer, const void* data, size_t bytes, void** request);
  const char* (*receive)(void* state, int32_t peer, void* data, size_t bytes, void** request);
  /* A request that is done is not tested again. */
  const char* (*test)(void* state, void* request, int32_t* is_done);
  /* May be NULL. Called when the group is freed or cannot be made, unless a request is unfinished.
   */
  void (*release)(void* state);
} plait_engine;

typedef PLAIT_ENUM(plait_link){
    PLAIT_LINK_AUTO = 0,
    PLAIT_LINK_ENGINE = 1, /* this rank shares no memory, as if it had a host of its own */
} plait_link;

#define PLAIT_DEFAULT_TIMEOUT 600.0

typedef struct plait_group_options {
  size_t struct_size;
  double timeout; /* the seconds that any one wait may take; 0: the default */
  plait_link link;
  int32_t (*interrupted)(void* state); /* asked now and then in a call, which anything but 0 ends */
  void* state;
} plait_group_options;

/* Every rank calls one of these at once. `options` may be NULL. */
PLAIT_API plait_status plait_group_from_engine(const plait_engine* engine,
                                               const plait_group_options* options,
                                               plait_group** group);
/* For processes or threads of one user on one host. Give each job a name of its own. */
PLAIT_API plait_status plait_group_from_name(const char* name, int32_t rank, int32_t size,
                                             const plait_group_options* options,
                                             plait_group** group);

typedef struct plait_group_info {
  size_t struct_size;
  int32_t rank;
  int32_t size;
  int32_t hosts;
  int32_t host_ranks; /* on this rank's host, itself included */
} plait_group_info;

PLAIT_API plait_status plait_group_get_info(const plait_group* group, plait_group_info* info);
/* This rank's share of the cores that it may use. Making a group lowers the pool to that many
 * threads, unless their number has been set. */
PLAIT_API plait_status plait_group_get_cores(const plait_group* group, int32_t* cores);
/* Changes the seconds that any one wait may take. Any thread may call it, and a wait that is under
 * way follows it. Waits on a GPU keep the timeout that the group had at its first call there. */
PLAIT_API plait_status plait_group_set_timeout(plait_group* group, double seconds);
/* Fails if the group is broken, or if a rank of this host has died or failed. */
PLAIT_API plait_status plait_group_check(plait_group* group);
/* Takes the place of a call that this rank cannot make, as when it has no memory for the result.
 * That call fails on the other ranks, and the next ones pair up as they should. */
PLAIT_API void plait_group_skip_call(plait_group* group);
/* Waits for nobody. */
PLAIT_API void plait_group_free(plait_group* group);

/* ---- Collectives ------------------------------------------------------------------------------
 * Shares are of the first axis, and the first (size % ranks) ranks get one more. Sums are made in
 * fp32, in a fixed tree over the ranks, and rounded once. The fused forms take what plait_matmul
 * does. */

#define PLAIT_EQUAL_SHARES (-1) /* as `total_rows`: every rank has as many rows as this one */

/* `out` may be x itself. */
PLAIT_API plait_status plait_all_reduce(const plait_tensor* x, const plait_tensor* out,
                                        plait_group* group, const plait_context* context);
PLAIT_API plait_status plait_reduce_scatter(const plait_tensor* x, const plait_tensor* out,
                                            plait_group* group, const plait_context* context);
PLAIT_API plait_status plait_all_gather(const plait_tensor* x, int64_t total_rows,
                                        const plait_tensor* out, plait_group* group,
                                        const plait_context* context);
/* The bias is added once, and every rank passes the same one. */
PLAIT_API plait_status plait_matmul_all_reduce(const plait_tensor* a, const plait_tensor* b,
                                               const plait_tensor* bias, const plait_tensor* out,
                                               plait_group* group, const plait_context* context);
PLAIT_API plait_status plait_matmul_reduce_scatter(const plait_tensor* a, const plait_tensor* b,
                                                   const plait_tensor* bias,
                                                   const plait_tensor* out, plait_group* group,
                                                   const plait_context* context);
/* The same two, with the whole K cut into `slices` that are added as ranks are. Each rank has
 * slices / ranks of them, all of one length. So the bits are the same on any power of two of ranks
 * up to `slices`, which is a power of two up to 64, or 0 for one on each rank. CPU only. */
PLAIT_API plait_status plait_sliced_matmul_all_reduce(const plait_tensor* a, const plait_tensor* b,
                                                      const plait_tensor* bias, int64_t slices,
                                                      const plait_tensor* out, plait_group* group,
                                                      const plait_context* context);
PLAIT_API plait_status plait_sliced_matmul_reduce_scatter(
    const plait_tensor* a, const plait_tensor* b, const plait_tensor* bias, int64_t slices,
    const plait_tensor* out, plait_group* group, const plait_context* context);
/* The same two on plait_linear. If each of 2, 4 or 8 ranks has its own slices of a product, which
 * `options` places, the bits are those of plait_linear on the whole. CPU only. */
PLAIT_API plait_status plait_linear_all_reduce(const plait_tensor* x, const plait_tensor* weight,
                                               const plait_tensor* bias, const plait_tensor* scales,
                                               const plait_linear_options* options,
                                               const plait_tensor* out, plait_group* group,
                                               const plait_context* context);
PLAIT_API plait_status plait_linear_reduce_scatter(
    const plait_tensor* x, const plait_tensor* weight, const plait_tensor* bias,
    const plait_tensor* scales, const plait_linear_options* options, const plait_tensor* out,
    plait_group* group, const plait_context* context);
/* `gathered`, unless it is NULL, gets all ranks' a. */
PLAIT_API plait_status plait_all_gather_matmul(const plait_tensor* a, const plait_tensor* b,
                                               const plait_tensor* bias, int64_t total_rows,
                                               const plait_tensor* out,
                                               const plait_tensor* gathered, plait_group* group,
                                               const plait_context* context);

/* ---- Gradients --------------------------------------------------------------------------------
 * Each call takes the gradients of an operator's results, then its inputs, then where to put the
 * inputs' gradients, which it overwrites. A gradient has the shape and type of what it belongs to.
 * NULL for one that goes in means zero, where the operator has several results; NULL for one that
 * comes out means that it is not wanted. None of those that come out may overlap anything. */

typedef struct plait_mhc_param_grads {
  size_t struct_size;
  const plait_tensor* fn;
  const plait_tensor* scale;
  const plait_tensor* base;
  const plait_tensor* norm_weight;
} plait_mhc_param_grads;

PLAIT_API plait_status plait_static_pre_backward(const plait_tensor* grad_out,
                                                 const plait_tensor* x, const plait_tensor* h,
                                                 const plait_tensor* grad_x,
                                                 const plait_tensor* grad_h,
                                                 const plait_context* context);
PLAIT_API plait_status plait_static_post_backward(const plait_tensor* grad_out,
                                                  const plait_tensor* y, const plait_tensor* h,
                                                  const plait_tensor* grad_y,
                                                  const plait_tensor* grad_h,
                                                  const plait_context* context);
PLAIT_API plait_status plait_static_res_backward(const plait_tensor* grad_out,
                                                 const plait_tensor* x, const plait_tensor* h,
                                                 const plait_tensor* grad_x,
                                                 const plait_tensor* grad_h,
                                                 const plait_context* context);
PLAIT_API plait_status plait_mhc_weights_backward(
    const plait_tensor* grad_pre, const plait_tensor* grad_post, const plait_tensor* grad_comb,
    const plait_tensor* x, const plait_mhc_params* params, const plait_tensor* grad_x,
    const plait_mhc_param_grads* param_grads, const plait_context* context);
PLAIT_API plait_status plait_mhc_mix_backward(const plait_tensor* grad_u, const plait_tensor* x,
                                              const plait_tensor* pre, const plait_tensor* grad_x,
                                              const plait_tensor* grad_pre,
                                              const plait_context* context);
PLAIT_API plait_status plait_mhc_pre_backward(
    const plait_tensor* grad_u, const plait_tensor* grad_post, const plait_tensor* grad_comb,
    const plait_tensor* x, const plait_mhc_params* params, const plait_tensor* grad_x,
    const plait_mhc_param_grads* param_grads, const plait_context* context);
PLAIT_API plait_status plait_mhc_post_backward(const plait_tensor* grad_out, const plait_tensor* y,
                                               const plait_tensor* x, const plait_tensor* post,
                                               const plait_tensor* comb, const plait_tensor* grad_y,
                                               const plait_tensor* grad_x,
                                               const plait_tensor* grad_post,
                                               const plait_tensor* grad_comb,
                                               const plait_context* context);
/* `out` is the streams that the forward call returned. */
PLAIT_API plait_status plait_mhc_post_pre_backward(
    const plait_tensor* grad_out, const plait_tensor* grad_u, const plait_tensor* grad_next_post,
    const plait_tensor* grad_next_comb, const plait_tensor* y, const plait_tensor* x,
    const plait_tensor* post, const plait_tensor* comb, const plait_mhc_params* params,
    const plait_tensor* out, const plait_tensor* grad_y, const plait_tensor* grad_x,
    const plait_tensor* grad_post, const plait_tensor* grad_comb,
    const plait_mhc_param_grads* param_grads, const plait_context* context);
PLAIT_API plait_status plait_mhc_delayed_post_pre_backward(
    const plait_tensor* grad_out, const plait_tensor* grad_u, const plait_tensor* grad_next_pre,
    const plait_tensor* grad_next_post, const plait_tensor* grad_next_comb, const plait_tensor* y,
    const plait_tensor* x, const plait_tensor* pre, const plait_tensor* post,
    const plait_tensor* comb, const plait_mhc_params* params, const plait_tensor* out,
    const plait_tensor* grad_y, const plait_tensor* grad_x, const plait_tensor* grad_pre,
    const plait_tensor* grad_post, const plait_tensor* grad_comb,
    const plait_mhc_param_grads* param_grads, const plait_context* context);
PLAIT_API plait_status plait_mhc_head_backward(const plait_tensor* grad_u, const plait_tensor* x,
                                               const plait_mhc_params* params,
                                               const plait_tensor* grad_x,
                                               const plait_mhc_param_grads* param_grads,
                                               const plait_context* context);
PLAIT_API plait_status plait_sinkhorn_backward(const plait_tensor* grad_comb,
                                               const plait_tensor* logits,
                                               const plait_variant* variant,
                                               const plait_tensor* grad_logits,
                                               const plait_context* context);
PLAIT_API plait_status plait_stream_norm_backward(const plait_tensor* grad_out,
                                                  const plait_tensor* x, const plait_tensor* weight,
                                                  double eps, const plait_tensor* grad_x,
                                                  const plait_tensor* grad_weight,
                                                  const plait_context* context);
PLAIT_API plait_status plait_gated_mix_backward(const plait_tensor* grad_u, const plait_tensor* x,
                                                const plait_tensor* logits,
                                                const plait_tensor* grad_x,
                                                const plait_tensor* grad_logits,
                                                const plait_context* context);
PLAIT_API plait_status plait_rms_norm_backward(const plait_tensor* grad_out, const plait_tensor* x,
                                               const plait_tensor* weight, double eps,
                                               const plait_tensor* grad_x,
                                               const plait_tensor* grad_weight,
                                               const plait_context* context);
/* grad_out may have any storage type. A quantised weight has no gradient. */
PLAIT_API plait_status plait_linear_backward(
    const plait_tensor* grad_out, const plait_tensor* x, const plait_tensor* weight,
    const plait_tensor* bias, const plait_tensor* scales, const plait_linear_options* options,
    const plait_tensor* grad_x, const plait_tensor* grad_weight, const plait_tensor* grad_bias,
    const plait_context* context);
PLAIT_API plait_status plait_grouped_linear_backward(
    const plait_tensor* grad_out, const plait_tensor* x, const plait_tensor* weights,
    const plait_tensor* experts, const plait_tensor* bias, const plait_tensor* scales,
    const plait_linear_options* options, const plait_tensor* grad_x,
    const plait_tensor* grad_weights, const plait_tensor* grad_bias, const plait_context* context);

/* ---- Tuning -----------------------------------------------------------------------------------
 * A search times plans for one problem, and keeps the fastest in the tuning file. Later calls on
 * that problem, or on a nearby one, use it unless they set a knob themselves. No plan changes a
 * bit of a result. docs/tuning.md lists the operators, the knobs and the file's format. */

typedef struct plait_problem {
  size_t struct_size;
  const char* op; /* the operator's name without "plait_", such as "matmul_all_reduce" */
  plait_dtype dtype;
  plait_device device;
  int32_t device_index;
  int32_t transpose_a, transpose_b; /* whether a matmul's are stored as [K, M] and [N, K] */
  /* Of a product: M, K and N on each rank. Of a grouped one, M is each expert's. Of dynamic mHC:
   * the tokens, n and D. Of static mHC: B, N, and the values in a row. */
  int64_t sizes[3];
} plait_problem;

typedef PLAIT_ENUM(plait_search){
    PLAIT_SEARCH_QUICK = 0,      /* stops timing the losers early */
    PLAIT_SEARCH_EXHAUSTIVE = 1, /* times every candidate as often as the winner */
    PLAIT_SEARCH_LIST = 2,       /* runs nothing, but fails where the others would at once */
    PLAIT_SEARCH_SAVED = 3,      /* reports the tuning file's plan for these very sizes, if any */
} plait_search;

/* Its pointers are valid during the call that reports it. */
typedef struct plait_candidate {
  size_t struct_size;
  const char* plan;    /* each of the operator's knobs, such as "blockDim=8 stores=1" */
  int32_t is_untuned;  /* it is what the heuristics choose */
  const char* dropped; /* why it is out of the running, or NULL */
  double seconds;      /* of one call on the slowest rank: the samples' lower quartile */
  const double* samples;
  int64_t sample_count;
} plait_candidate;

typedef struct plait_tune_options {
  size_t struct_size;
  plait_search search;
  int32_t dry_run;          /* leaves the tuning file as it is */
  const char* const* plans; /* to try in place of the search's own, ended by NULL; or NULL */
  /* Either may be NULL. `done` runs from 0 to 1, and anything but 0 ends the search on all ranks.
   * `report` gets each candidate at the end: the fastest first, and the dropped ones last. */
  int32_t (*progress)(void* state, double done);
  void (*report)(void* state, const plait_candidate* candidate);
  void* state;
} plait_tune_options;

/* It works on arrays of its own, with the context's threads. `options` may be NULL, and so may
 * `group` unless the operator needs one. Every rank of a group calls this at once. */
PLAIT_API plait_status plait_tune(const plait_problem* problem, const plait_tune_options* options,
                                  plait_group* group, const plait_context* context);

/* The strings are valid until the calling thread asks again. */
typedef struct plait_tuning_info {
  size_t struct_size;
  const char* path;    /* empty if there is neither PLAIT_TUNING nor a cache folder */
  int64_t entries;     /* for this machine's CPU and GPUs */
  int64_t uses;        /* calls of this process that have found an entry */
  const char* problem; /* with the file, or else empty */
} plait_tuning_info;

PLAIT_API plait_status plait_get_tuning_info(plait_tuning_info* info);

/* ---- Link profile ---------------------------------------------------------------------------- */

#define PLAIT_MAX_LINK_BLOCKS 256

typedef PLAIT_ENUM(plait_transfer){
    PLAIT_PUT = 0,
    PLAIT_GET = 1,
} plait_transfer;

/* Rank `active` moves bytes to or from rank `passive`, in several blocks at once, each through a
 * staging buffer of its own. */
typedef struct plait_link_probe {
  size_t struct_size;
  plait_transfer transfer;
  plait_device device; /* a GPU has no engine's link */
  int32_t device_index;
  int32_t active, passive;
  int32_t blocks;
  int64_t shared_bytes; /* that each block moves over shared memory */
  int64_t engine_bytes; /* that it moves over the engine's link meanwhile */
  int64_t staging_bytes;
  int64_t count; /* of repeats */
} plait_link_probe;

/* Every rank calls this at once, and gets each block's cycles over all the repeats, and the cycles
 * in a second. It fails if any byte arrives wrong. */
PLAIT_API plait_status plait_measure_link(const plait_link_probe* probe, int64_t* cycles,
                                          double* clock_rate, plait_group* group);

/* ---- This build and this machine ------------------------------------------------------------- */

PLAIT_API const char* plait_version(void);

/* The strings live as long as the process. Lists are separated by spaces. */
typedef struct plait_cpu_info {
  size_t struct_size;
  const char* model;
  const char* features; /* those that matter to Plait */
  const char* levels;   /* the instruction-set levels that this build can run here, best last */
  /* The level in use: the best one that PLAIT_ISA allows. "amx" becomes "avx512_bf16" if Linux
   * refuses the tiles, which the first bf16 product asks for, or if they give other bits. */
  const char* isa;
} plait_cpu_info;

PLAIT_API plait_status plait_get_cpu_info(plait_cpu_info* info);

typedef struct plait_cuda_info {
  size_t struct_size;
  const char* architectures; /* those compiled in, such as "sm_80 sm_90"; empty without CUDA */
  int32_t devices;           /* that this process can use */
  const char* problem;       /* why there is none, or else empty */
} plait_cuda_info;

PLAIT_API plait_status plait_get_cuda_info(plait_cuda_info* info);

typedef struct plait_gpu_info {
  size_t struct_size;
  const char* model;
  int32_t architecture; /* 90 for sm_90 */
  int32_t multiprocessors;
  int64_t memory_bytes;
} plait_gpu_info;

PLAIT_API plait_status plait_get_gpu_info(int32_t device_index, plait_gpu_info* info);

typedef PLAIT_ENUM(plait_limit){
    PLAIT_LIMIT_READ = 0,      /* bytes a second, beyond the caches */
    PLAIT_LIMIT_WRITE = 1,     /* likewise */
    PLAIT_LIMIT_COPY = 2,      /* bytes read and written a second, beyond the caches */
    PLAIT_LIMIT_FP32 = 3,      /* floating-point operations a second, a multiply-add being two */
    PLAIT_LIMIT_FORK_JOIN = 4, /* times a second that every thread can be given a task */
} plait_limit;

/* Measures one of the machine's limits on the context's threads, in under a second or so. */
PLAIT_API plait_status plait_measure_limit(plait_limit limit, double* rate,
                                           const plait_context* context);

typedef struct plait_simulation {
  size_t struct_size;
  double seconds;        /* that the operators would take, if their threads met at no cost */
  double caller_seconds; /* the rest: the caller's own code, checks, and making results */
  int64_t fork_joins;
  int64_t meetings; /* of threads inside a fork-join */
} plait_simulation;

/* Runs calls(state) `repeats` times. The operators that it calls on this thread plan for `workers`
 * threads, and run their tasks one by one, with the usual results. The estimate, from each task's
 * median time, knows nothing of shared bandwidth, of NUMA, or of lines that pass between cores. */
PLAIT_API plait_status plait_simulate(int32_t workers, int32_t repeats, void (*calls)(void* state),
                                      void* state, plait_simulation* simulation);

#ifdef __cplusplus
}
#endif
#endif
