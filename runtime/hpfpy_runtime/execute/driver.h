/* The calling convention between the runtime and generated kernels. */
#ifndef HPFPY_DRIVER_H
#define HPFPY_DRIVER_H

#include <stdint.h>

typedef union { int64_t i; uint64_t u; double d; void *p; } hp_slot;
typedef struct { _Alignas(16) char value[16]; int64_t stamp; } hp_result;

/* A kernel runs the positions in `box` (lo0, hi0, lo1, hi1, ...: half-open, not empty), folds its
   scalar results into `results`, and returns 0 or an error number.

   `args` holds, for each buffer, the address that global element (0, ..., 0) would have and, if it
   has two axes or more, a ring mask and the element strides of all axes but the last. Sizes and
   scalars follow. Element (i, j, k) of a scratch buffer is p[(i & mask) * s0 + j * s1 + k]. */
#define HP_PARAMETERS const int64_t *box, const hp_slot *args, hp_result *results
typedef int64_t (*hp_kernel)(HP_PARAMETERS);
enum { HP_NO_MEMORY = -1 }; /* An error number that any kernel may return. */

/* A subscript names the elements from `first` to `last`, plus the position along `dim` unless that is -1. If
   those two are a constant apart it has a `form`, and subscripts of one form are a constant apart too. Else -1. */
typedef struct { int64_t dim, form, first, last; } hp_subscript;

/* The box of a region whose sizes keep changing, from those sizes; and unless `reach` is null, the subscripts of
   all the accesses in its footprint. Returns the operations of a position. */
typedef int64_t (*hp_measure)(int64_t *box, const hp_slot *sizes, hp_subscript *reach);

/* A steady loop calls `hp_round` at the top of each round, and `hp_event` for each launch, with the number of
   its region, or each allocation. That gives the results, or null if Python must take over. */
enum { HP_ALLOCATION = -1, HP_ROOM = -2 };
typedef struct hp_tape hp_tape;
enum { HP_DIVERGED, HP_WITHIN_PERIOD, HP_NEW_PERIOD };
int hp_round(hp_tape *tape);
const hp_result *hp_event(hp_tape *tape, int64_t site, const hp_slot *values);

/* Direct code (see direct.py) is a kernel whose arguments are its run, its scalar variables and its array
   variables, of HP_ARRAY_WORDS each. Its box is the place at which it goes on, after it left for Python. */
enum { HP_DIRECT_AXES = 8, HP_ARRAY_WORDS = 20 };
typedef struct hp_direct hp_direct;
/* For an array that may be HP_LASTING, `hp_new` may answer that it HP_ASKS Python for memory first. */
enum { HP_ZEROED = 1, HP_LASTING = 2, HP_ASKS = 1 };
int64_t hp_new(hp_direct *run, int64_t variable, int64_t itemsize, int flags, int64_t ndim, const int64_t *shape);
void hp_bind(hp_direct *run, int64_t count, const int64_t *targets, const int64_t *sources);
void hp_drop(hp_direct *run, int64_t variable);
/* `sums` is null, or tells for each operand whether the positions along the first dim only add to it, and what. */
enum { HP_NO_SUM, HP_INTEGER_SUM, HP_REAL_SUM, HP_COMPLEX_SUM };
int64_t hp_launch(hp_direct *run, int64_t site, const int64_t *box, int64_t work, int64_t operands,
                  const int64_t *variables, int64_t count, const hp_slot *values, const char *sums);
const hp_result *hp_results(const hp_direct *run);
/* Whether Python must look at a launch with these values; and has then made it. */
int hp_is_new(hp_direct *run, int64_t site, int64_t count, const hp_slot *values);
int hp_is_served(const hp_direct *run);
/* Keep the values for a statement that Python makes later. Nonzero if it must do that now, to make room. */
int hp_note(hp_direct *run, int64_t site, int64_t count, const hp_slot *values);
int hp_is_due(hp_direct *run);
int64_t hp_leave(hp_direct *run, int64_t site, int64_t place, int64_t status);

#endif
