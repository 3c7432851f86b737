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

/* Run the rows of a table, each `width` long: kernel, offset into args, offset into results, box.
   Stops at the first error, and returns its number. */
int64_t hp_run(const int64_t *table, int64_t rows, int64_t width, const hp_slot *args, hp_result *results)
{
    for (const int64_t *row = table; row < table + rows * width; row += width) {
        int64_t status = ((hp_kernel)(intptr_t)row[0])(row + 3, args + row[1], results + row[2]);
        if (status)
            return status;
    }
    return 0;
}

#endif
