/* A Plait group from an MPI communicator. It is all in this header, so that libplait needs no MPI
 * and works with any. MPI is called only from the threads that call Plait, so their use of a group
 * must suit the level that MPI_Init_thread gave. */
#ifndef PLAIT_MPI_H
#define PLAIT_MPI_H

#include <mpi.h>
#include <stdlib.h>

#include "plait/plait.h"

typedef struct plait_mpi_state {
  MPI_Comm comm;
  char message[MPI_MAX_ERROR_STRING];
} plait_mpi_state;

static inline const char* plait_mpi_failure(void* state, int code) {
  char* const message = ((plait_mpi_state*)state)->message;
  int length = 0;
  if (code == MPI_SUCCESS) return NULL;
  return MPI_Error_string(code, message, &length) == MPI_SUCCESS ? message : "an unknown MPI error";
}

/* MPI would abort the process on any other call. */
static inline int plait_mpi_has_ended(void) {
  int has_ended = 0;
  MPI_Finalized(&has_ended);
  return has_ended;
}

/* Plait's messages are bytes, and far too short to overflow MPI's counts. */
static inline const char* plait_mpi_send(void* state, int32_t peer, const void* data, size_t bytes,
                                         void** request) {
  if (plait_mpi_has_ended()) return "MPI is finalised";
  *request = malloc(sizeof(MPI_Request));
  if (*request == NULL) return "out of memory";
  return plait_mpi_failure(
      state, MPI_Isend(data, (int)bytes, MPI_BYTE, peer, 0, ((plait_mpi_state*)state)->comm,
                       (MPI_Request*)*request));
}

static inline const char* plait_mpi_receive(void* state, int32_t peer, void* data, size_t bytes,
                                            void** request) {
  if (plait_mpi_has_ended()) return "MPI is finalised";
  *request = malloc(sizeof(MPI_Request));
  if (*request == NULL) return "out of memory";
  return plait_mpi_failure(
      state, MPI_Irecv(data, (int)bytes, MPI_BYTE, peer, 0, ((plait_mpi_state*)state)->comm,
                       (MPI_Request*)*request));
}

static inline const char* plait_mpi_test(void* state, void* request, int32_t* is_done) {
  int flag = 0;
  if (plait_mpi_has_ended()) return "MPI is finalised";
  const int code = MPI_Test((MPI_Request*)request, &flag, MPI_STATUS_IGNORE);
  *is_done = flag;
  if (code == MPI_SUCCESS && flag) free(request);
  return plait_mpi_failure(state, code);
}

static inline void plait_mpi_release(void* state) {
  if (!plait_mpi_has_ended()) MPI_Comm_free(&((plait_mpi_state*)state)->comm);
  free(state);
}

/* Returns NULL, or why it failed. MPI_Comm_dup would wait for ever for a rank that never calls. */
static inline const char* plait_mpi_duplicate(MPI_Comm comm, plait_mpi_state* state,
                                              double timeout) {
  const double deadline = MPI_Wtime() + timeout;
  MPI_Request request;
  int is_done = 0;
  int code = MPI_Comm_idup(comm, &state->comm, &request);
  while (code == MPI_SUCCESS && !is_done) {
    if (MPI_Wtime() > deadline) return "timed out waiting for comm's other ranks";
    code = MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
  }
  return plait_mpi_failure(state, code);
}

/* Every rank of `comm` calls this. The group has a duplicate of it, so it meets no message of
 * yours. MPI counts freeing that as collective, so every rank must free the group. */
static inline plait_status plait_group_from_mpi(MPI_Comm comm, const plait_group_options* options,
                                                plait_group** group) {
  plait_engine engine = {
      sizeof engine,    0, 0, NULL, plait_mpi_send, plait_mpi_receive, plait_mpi_test,
      plait_mpi_release};
  int is_inter = 1;
  int rank = 0;
  int size = 0;
  int has_started = 0;
  MPI_Initialized(&has_started);
  if (!has_started || plait_mpi_has_ended())
    return plait_set_error(PLAIT_INVALID_VALUE, "group_from_mpi",
                           "MPI is not initialised, or is finalised");
  if (comm == MPI_COMM_NULL || MPI_Comm_test_inter(comm, &is_inter) != MPI_SUCCESS || is_inter) {
    return plait_set_error(PLAIT_INVALID_VALUE, "group_from_mpi",
                           "comm is null or an intercommunicator");
  }
  plait_mpi_state* const state = (plait_mpi_state*)malloc(sizeof(plait_mpi_state));
  if (state == NULL) return plait_set_error(PLAIT_OUT_OF_MEMORY, "group_from_mpi", "out of memory");
  const int has_timeout =
      options != NULL && options->struct_size == sizeof *options && options->timeout > 0;
  const char* const failure =
      plait_mpi_duplicate(comm, state, has_timeout ? options->timeout : PLAIT_DEFAULT_TIMEOUT);
  /* `state` is then kept, as MPI may still write to it. */
  if (failure != NULL) return plait_set_error(PLAIT_RUNTIME_ERROR, "group_from_mpi", failure);
  MPI_Comm_set_errhandler(state->comm, MPI_ERRORS_RETURN);
  MPI_Comm_rank(comm, &rank);
  MPI_Comm_size(comm, &size);
  engine.rank = rank;
  engine.size = size;
  engine.state = state;
  return plait_group_from_engine(&engine, options, group);
}

#endif
