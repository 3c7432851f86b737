/* What the parts of the executor share. It is linked into every library of kernels.

   The records here are written by encoding.py and bound by executor.py. Built modules carry their executor,
   so a change to any of them needs a new format of modules. */
#ifndef HPFPY_EXECUTOR_H
#define HPFPY_EXECUTOR_H

#include "driver.h"

typedef struct hp_pool hp_pool;

/* The job, and how the last program ended. MPI is reached through the library that mpi4py has loaded, so
   that no mpi.h is needed: `comm` and `byte` are its handles, which take `handle_bytes`. */
typedef struct {
    void (*isend)(void), (*irecv)(void), (*wait)(void), (*iprobe)(void), (*bcast)(void), (*allgatherv)(void);
    hp_pool *pool;
    int64_t handle_bytes, comm, byte, rank, size, timed, status, mpi_error, moved_messages, moved_bytes;
    double computing, computed_until;
} hp_job;

/* How two elements combine, and what they are. */
enum { HP_STORE, HP_SUM, HP_PRODUCT, HP_MIN, HP_MAX, HP_AND, HP_OR, HP_XOR, HP_LAST };
enum { HP_SIGNED, HP_UNSIGNED, HP_REAL, HP_COMPLEX };
typedef struct { int64_t op, kind, bytes; } hp_combiner;

/* A kernel's scalar results: how each combines, and the values that they start from. */
typedef struct { int64_t count; const hp_combiner *combiners; const hp_result *initial; } hp_reduction;

/* The coordinates start, start + 1, ... or, if there is a list, those in it. */
typedef struct { int64_t count, start; const int64_t *list; } hp_axis;

/* A box of the array that the arguments from `frame` on describe, at `offset` bytes into a message. */
typedef struct { int64_t frame, offset, ndim; hp_combiner combiner; hp_axis axes[]; } hp_piece;

/* Kernel calls in tasks. A call is `width` words: its kernel, its frame, whether its results are discarded,
   and its box. Task t makes the calls from starts[t] to starts[t + 1], after the tasks that `after` lists
   from after_starts[t] on. Thread k prefers the tasks that `order` lists from order_starts[k] on. */
typedef struct {
    int64_t width, tasks, threads;
    const int64_t *calls, *starts, *after, *after_starts, *order, *order_starts;
} hp_run;

/* A kernel on a box that is cut along `dim`, if that is not -1. A thread must get `least` operations, and gets
   up to `each` tasks, of `grain` operations or more. */
typedef struct { hp_kernel kernel; int64_t frame, dims, dim, threads, least, each, grain; } hp_spread;

/* An access to the array at `frame`, by the subscripts from `first` on. There are `count` of its `parts`, of
   which this rank has those from `own_start` to `own_stop` (see `Touch` in operations.py). */
typedef struct {
    int64_t frame, ndim, itemsize, first, is_uniform;
    const int64_t *parts;
    int64_t count, own_start, own_stop;
} hp_touch;

/* A launch on whatever box `measure` gives for the arguments from `sizes` on (see `Spread` in operations.py). */
typedef struct {
    hp_spread spread;
    hp_measure measure;
    int64_t sizes, subscripts;
    const hp_touch *anchor, *reads;
    int64_t read_count;
} hp_moving;

/* Work for up to so many `threads`, which get their numbers. Any that join must between them do it all. */
typedef struct { void (*work)(void *subject, int thread); void *subject; int threads; } hp_offer;

enum { HP_PACK, HP_UNPACK, HP_RESET };

#pragma GCC visibility push(hidden)
void hp_fold_results(const hp_reduction *reduction, hp_result *total, const hp_result *part);
void hp_move_piece(const hp_piece *piece, const hp_slot *frames, char *packed, int direction);
char *hp_contiguous(const hp_piece *piece, const hp_slot *frames);
int64_t hp_fill(HP_PARAMETERS);
int64_t hp_fold(HP_PARAMETERS);
int64_t hp_run_tasks(const hp_run *run, const hp_job *job, const hp_slot *frames,
                     const hp_reduction *reduction, hp_result *results, char *workspace);
int64_t hp_run_spread(const hp_spread *spread, const int64_t *box, double work, const hp_job *job,
                      const hp_slot *frames, const hp_reduction *reduction, hp_result *results, char *workspace);
int64_t hp_run_moving(const hp_moving *launch, hp_job *job, const hp_slot *frames, const hp_reduction *reduction,
                      hp_result *results, char *workspace);
void hp_start_sending(hp_job *job, void *data, int bytes, int peer, int tag, int64_t *request);
void hp_start_receiving(hp_job *job, void *data, int bytes, int peer, int tag, int64_t *request);
void hp_finish(hp_job *job, int64_t *request);
void hp_broadcast(hp_job *job, void *data, int bytes, int root);
void hp_relax(int spins);
double hp_seconds(void);
#pragma GCC visibility pop

hp_pool *hp_new_pool(void);
void hp_share(hp_pool *pool, const hp_offer *offer);
int64_t hp_execute(const int64_t *code, const hp_slot *operands, const hp_slot *values, char *arena, hp_job *job,
                   int64_t resume);

#endif
