/* Products of a large matrix with a few columns. BLAS would first pack the matrix, which takes longer than using it.

   A row of the few is one vector, padded with zeros. Several rows of the matrix go side by side, so that no
   sum waits for the last. Where they do not come out even, the last is taken again. */
#include <stdlib.h>

#include "products.h"

enum { SUMMED = 256 }; /* Terms, before they are put by. */

#ifdef __clang__
#define CONTRACTED
#else
#define CONTRACTED __attribute__((optimize("fp-contract=fast")))
#endif

#define BY_COLUMNS(T, LANES, ABREAST)                                                                        \
    CONTRACTED static int by_columns_##T##LANES(const hp_product *p)                                         \
    {                                                                                                        \
        typedef T vector __attribute__((vector_size(LANES * sizeof(T))));                                    \
        const int64_t m = p->extents[ROWS], n = p->extents[COLUMNS], depth = p->extents[INNER];              \
        const int64_t down = p->b.transposed ? 1 : p->b.pitch, across = p->b.transposed ? p->b.pitch : 1;    \
        vector *b = aligned_alloc(64, (depth * sizeof *b + 63) / 64 * 64);                                   \
        if (!b)                                                                                              \
            return 0;                                                                                        \
        for (int64_t k = 0; k < depth; ++k)                                                                  \
            for (int j = 0; j < LANES; ++j)                                                                  \
                ((T *)b)[k * LANES + j] = j < n ? ((const T *)p->b.start)[k * down + j * across] : 0;        \
        for (int64_t i = 0; i < m; i += ABREAST) {                                                           \
            const T *a[ABREAST];                                                                             \
            vector totals[ABREAST] = {{0}};                                                                  \
            for (int r = 0; r < ABREAST; ++r)                                                                \
                a[r] = (const T *)p->a.start + (i + r < m ? i + r : m - 1) * p->a.pitch;                     \
            for (int64_t k = 0, end; (end = k + SUMMED < depth ? k + SUMMED : depth) > k;) {                 \
                vector sums[ABREAST] = {{0}};                                                                \
                for (; k < end; ++k)                                                                         \
                    _Pragma("GCC unroll 8") for (int r = 0; r < ABREAST; ++r) sums[r] += a[r][k] * b[k];     \
                _Pragma("GCC unroll 8") for (int r = 0; r < ABREAST; ++r) totals[r] += sums[r];              \
            }                                                                                                \
            for (int r = 0; r < ABREAST && i + r < m; ++r)                                                   \
                for (int j = 0; j < n; ++j)                                                                  \
                    ((T *)p->c.start)[(i + r) * p->c.pitch + j] = totals[r][j];                              \
        }                                                                                                    \
        free(b);                                                                                             \
        return 1;                                                                                            \
    }
BY_COLUMNS(float, 8, 8)
BY_COLUMNS(double, 4, 8)

int hp_multiply_few_columns(const hp_product *p)
{
    if (p->bytes == 4)
        return by_columns_float8(p);
    for (hp_product half = *p; half.extents[COLUMNS] > 0; half.c.start += 4 * sizeof(double)) {
        const int64_t left = half.extents[COLUMNS];
        half.extents[COLUMNS] = left < 4 ? left : 4;
        if (!by_columns_double4(&half))
            return 0;
        half.extents[COLUMNS] = left - 4, half.b.start += 4 * sizeof(double) * (p->b.transposed ? p->b.pitch : 1);
    }
    return 1;
}
