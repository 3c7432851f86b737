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

#endif
