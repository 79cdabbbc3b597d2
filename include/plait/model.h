/* The model runtime's C interface. docs/runtime.md describes it, and examples/generate.cpp uses it.
 *
 * Load a model, submit requests, and call plait_model_step until each has ended. Every step
 * advances all the requests that have room, as one batch. A request's results have the same bits
 * whatever else is in that batch. Every function may be called from many threads at once. */
#ifndef PLAIT_MODEL_H
#define PLAIT_MODEL_H

#include "plait/plait.h"

#define PLAIT_MAX_VOCABULARY (1 << 20)
#define PLAIT_MAX_STEP_TOKENS 2048
#define PLAIT_MAX_ALTERNATIVES 64

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Loading --------------------------------------------------------------------------------- */

/* One value of config.json, as text with no quotes: {"hidden_size", "576"}. Dots lead into objects
 * and lists, as in {"rope_scaling.type", "yarn"} and {"compress_ratios.2", "4"}. */
typedef struct plait_setting {
  const char* name;
  const char* value;
} plait_setting;

/* A row-major array, in a file or in memory. It is needed only while the model loads. */
typedef struct plait_stored_array {
  plait_dtype dtype; /* PLAIT_UINT8 or PLAIT_INT8 for MXFP4, whose rows have two values in a byte */
  int32_t rank;
  int64_t shape[3];
  const char* file; /* NULL: it is at `data` */
  int64_t offset;   /* in the file, in bytes */
  const void* data;
} plait_stored_array;

typedef struct plait_stored_tensor {
  const char* name; /* as the checkpoint has it */
  plait_stored_array values;
  /* Of a quantised weight, as plait_linear takes them, but of any float type. Otherwise zeroed. */
  plait_stored_array scales;
  int64_t block_rows, block_columns; /* 0: as the shapes imply */
} plait_stored_tensor;

/* A tensor that the model has no place for is an error. */
typedef struct plait_model_source {
  size_t struct_size;
  const plait_setting* settings;
  int64_t setting_count;
  const plait_stored_tensor* tensors;
  int64_t tensor_count;
} plait_model_source;

typedef PLAIT_ENUM(plait_quantize){
    PLAIT_KEEP_WEIGHTS = 0,
    PLAIT_QUANTIZE_FP8 = 1,
    PLAIT_QUANTIZE_MXFP4 = 2,
} plait_quantize;

/* Zero is each one's default. Only the first two can change a result. */
typedef struct plait_model_options {
  size_t struct_size;
  plait_dtype dtype; /* of the activations and the cache. By default, the embedding's */
  plait_quantize quantize;
  int64_t cache_bytes;      /* the cache's budget, on each rank */
  int64_t step_tokens;      /* the most tokens in one step. Longer prompts are cut into chunks */
  int32_t forgets_prefixes; /* turns the prefix cache off */
  /* The ranks to split the model over. They all load it at once, and the group must outlive it. */
  plait_group* group;
  /* Comes on the calling thread, with counts of bytes. Anything but 0 abandons the loading. */
  int32_t (*progress)(void* state, int64_t done, int64_t total);
  void* state;
} plait_model_options;

typedef struct plait_model plait_model;

/* Fails unless the runtime has the family, as a caller may want to know before it downloads. */
PLAIT_API plait_status plait_model_check_family(const char* model_type);

/* `options` may be NULL. Only the executor of a context applies to a model. With a group on
 * several hosts, a step may call that executor from other threads, one call at a time. */
PLAIT_API plait_status plait_model_load(const plait_model_source* source,
                                        const plait_model_options* options, plait_model** model,
                                        const plait_context* context);
/* No other call on the model may be under way. */
PLAIT_API void plait_model_free(plait_model* model);

typedef struct plait_model_info {
  size_t struct_size;
  plait_dtype dtype;
  int32_t has_common_bits; /* whether other CPUs and numbers of ranks give these very results */
  int64_t vocabulary;
  int64_t context;          /* the most tokens of a request: the model's, or what the cache holds */
  int64_t trained_context;  /* the model's own */
  int64_t weight_bytes;     /* that this rank holds */
  int64_t token_bytes;      /* of those, what one token reads */
  int64_t cache_bytes;      /* the budget */
  int64_t used_cache_bytes; /* by requests and by remembered prefixes */
  int64_t page_tokens;      /* prefixes are shared in whole pages */
  int64_t step_tokens;
  int64_t running, waiting;  /* requests */
  int64_t steps;             /* so far */
  int64_t drafted, accepted; /* tokens that speculation has guessed so far, and guessed right */
} plait_model_info;

PLAIT_API plait_status plait_model_describe(plait_model* model, plait_model_info* info);

/* ---- Requests -------------------------------------------------------------------------------- */

typedef struct plait_token_value {
  int32_t token;
  float value;
} plait_token_value;

/* Zero turns each setting off, so a zeroed request is greedy. They apply in this order. */
typedef struct plait_sampling {
  const plait_token_value* biases; /* added to the logits */
  int64_t bias_count;
  double repetition_penalty; /* divides the logits of all the tokens so far, if they are positive */
  double presence_penalty;   /* is taken from the logit of each token that has been generated */
  double frequency_penalty;  /* the same, for each time that it has been */
  double temperature;
  int64_t top_k;
  double top_p;
  double min_p;
  uint64_t seed; /* a token's random number depends only on this and on its position */
} plait_sampling;

/* All of it is copied, apart from `logits`. */
typedef struct plait_request {
  size_t struct_size;
  const int32_t* prompt;
  int64_t prompt_tokens;
  int64_t max_tokens;         /* to generate. It may be 0 */
  const int32_t* stop_tokens; /* each ends the request, as its last token */
  int64_t stop_count;
  plait_sampling sampling;
  int32_t scores_prompt; /* asks for an event for each token of the prompt but the first */
  int32_t alternatives;  /* how many of the likeliest tokens each event lists */
  int32_t speculates;    /* guesses tokens from the context. It changes nothing but the speed */
  float* logits; /* NULL, or [prompt_tokens, vocabulary] to fill until it ends or is cancelled */
} plait_request;

/* Queues a request, and gives it a number. With a group, only rank 0 does so. */
PLAIT_API plait_status plait_model_submit(plait_model* model, const plait_request* request,
                                          int64_t* number);
/* The next step frees its pages. A step under way may still report on it. */
PLAIT_API plait_status plait_model_cancel(plait_model* model, int64_t number);

typedef PLAIT_ENUM(plait_event_kind){
    PLAIT_PROMPT_TOKEN = 0,
    PLAIT_NEW_TOKEN = 1,
    /* A request's last event is one of these, and has no token. */
    PLAIT_STOPPED = 2,    /* by a stop token */
    PLAIT_AT_LENGTH = 3,  /* by max_tokens, or by the context */
    PLAIT_NOT_FINITE = 4, /* its logits held a NaN or an infinity */
} plait_event_kind;

typedef struct plait_event {
  int64_t request;
  plait_event_kind kind;
  int32_t token;
  float logprob; /* the model's own, before any setting of plait_sampling */
  int32_t alternative_count;
  const plait_token_value* alternatives; /* the likeliest first, with their log-probabilities */
  int64_t cached_tokens;                 /* of the prompt, which the prefix cache supplied */
} plait_event;

/* The functions come on the thread that steps, and any may be NULL. */
typedef struct plait_listener {
  size_t struct_size;
  /* At the end of the step. It may submit and cancel, but not step. */
  void (*hear)(void* state, const plait_event* event);
  /* Between layers. Anything but 0 fails the step, and leaves the model as it was before. */
  int32_t (*interrupted)(void* state);
  void* state;
  /* For each call of the step that takes its plan from the tuning file, as plait_tune takes it. */
  void (*see_problem)(void* state, const plait_problem* problem);
} plait_listener;

/* Runs one batch, or nothing if there is no request. Threads that call it take turns. */
PLAIT_API plait_status plait_model_step(plait_model* model, const plait_listener* listener,
                                        const plait_context* context);

/* ---- Ranks ----------------------------------------------------------------------------------- */

/* For the ranks other than 0: takes part in rank 0's steps until that rank announces something.
 * The message stays valid until the next call. If `is_patient`, the wait for a step has no time
 * limit, though it ends if rank 0 dies. */
PLAIT_API plait_status plait_model_follow(plait_model* model, int32_t is_patient,
                                          const void** message, size_t* bytes,
                                          const plait_context* context);
/* For rank 0: makes plait_model_follow return on the others, with a copy of the message. */
PLAIT_API plait_status plait_model_announce(plait_model* model, const void* message, size_t bytes);

#ifdef __cplusplus
}
#endif

#endif
