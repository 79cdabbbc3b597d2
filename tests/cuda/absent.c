/* A build without CUDA says how to get one with it. */
#include <string.h>

#include "../cpp/expect.h"
#include "plait/plait.h"

int main(void) {
  float data[1] = {1};
  plait_tensor x = plait_dense(data, PLAIT_FP32, 1, (int64_t[]){1});
  x.device = PLAIT_CUDA;
  EXPECT(plait_static_pre(&x, &x, &x, NULL) == PLAIT_INVALID_VALUE);
  EXPECT(strstr(plait_last_error(), "x is on device cuda:0, but this build of Plait has no CUDA"));
  EXPECT(strstr(plait_last_error(), "-DPLAIT_CUDA=ON"));
  return failures != 0;
}
