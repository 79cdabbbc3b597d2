/* One sublayer between a pre and a post.
 *
 *     cc sublayer.c $(plait config --cflags --libs) && ./a.out
 */
#include <stdio.h>

#include "plait/plait.h"

enum { kTokens = 2, kStreams = 4, kDim = 8, kRows = kStreams * (kStreams + 2) };

#define FP32(array, rank, ...) plait_dense(array, PLAIT_FP32, rank, (int64_t[]){__VA_ARGS__})

int main(void) {
  static float x[kTokens][kStreams][kDim], u[kTokens][kDim];
  static float post[kTokens][kStreams], comb[kTokens][kStreams][kStreams];
  static float fn[kRows][kStreams * kDim], base[kRows], scale[3] = {1, 1, 1};
  x[0][0][0] = 4;

  const plait_tensor x_view = FP32(x, 3, kTokens, kStreams, kDim);
  const plait_tensor u_view = FP32(u, 2, kTokens, kDim);
  const plait_tensor post_view = FP32(post, 2, kTokens, kStreams);
  const plait_tensor comb_view = FP32(comb, 3, kTokens, kStreams, kStreams);
  const plait_tensor fn_view = FP32(fn, 2, kRows, (int64_t)kStreams * kDim);
  const plait_tensor scale_view = FP32(scale, 1, 3);
  const plait_tensor base_view = FP32(base, 1, kRows);
  const plait_mhc_params params = {
      .struct_size = sizeof params, .fn = &fn_view, .scale = &scale_view, .base = &base_view};

  /* The sublayer here is the identity, so y is u. The post updates x in place. */
  if (plait_mhc_pre(&x_view, &params, &u_view, &post_view, &comb_view, NULL) != PLAIT_OK ||
      plait_mhc_post(&u_view, &x_view, &post_view, &comb_view, &x_view, NULL) != PLAIT_OK) {
    fprintf(stderr, "%s\n", plait_last_error());
    return 1;
  }
  /* With zero logits, pre is 1/2, post is 1 and comb is 1/4 throughout: 4/2 + 4/4. */
  printf("x[0][1][0] = %.3f\n", x[0][1][0]);
  return x[0][1][0] > 2.999F && x[0][1][0] < 3.001F ? 0 : 1;
}
