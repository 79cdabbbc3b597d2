/* A row-parallel layer under MPI: each rank has a slice of K.
 *
 *   mpicc all_reduce_mpi.c $(plait config --cflags --libs) && mpiexec -n 2 ./a.out */
#include <stdio.h>

#include "plait/mpi.h"

enum { M = 4, N = 8, K = 16 };

int main(int argc, char** argv) {
  static float a[M * K], b[K * N], c[M * N];
  for (int i = 0; i < M * K; ++i) a[i] = 1;
  for (int i = 0; i < K * N; ++i) b[i] = 0.5F;
  const plait_tensor left = plait_dense(a, PLAIT_FP32, 2, (int64_t[]){M, K});
  const plait_tensor right = plait_dense(b, PLAIT_FP32, 2, (int64_t[]){K, N});
  const plait_tensor out = plait_dense(c, PLAIT_FP32, 2, (int64_t[]){M, N});

  MPI_Init(&argc, &argv);
  plait_group* group = NULL;
  plait_group_info info = {.struct_size = sizeof info};
  if (plait_group_from_mpi(MPI_COMM_WORLD, NULL, &group) != PLAIT_OK ||
      plait_group_get_info(group, &info) != PLAIT_OK ||
      plait_matmul_all_reduce(&left, &right, NULL, &out, group, NULL) != PLAIT_OK) {
    fprintf(stderr, "%s\n", plait_last_error());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  if (info.rank == 0) printf("%d ranks: c[0][0] = %g\n", info.size, c[0]);
  plait_group_free(group);
  MPI_Finalize();
  return 0;
}
