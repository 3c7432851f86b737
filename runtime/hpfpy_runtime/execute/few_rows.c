/* Products of a few rows with a large matrix. BLAS would first pack that, which takes longer than using it.

   These read it where it lies, four of its rows for two of the few at a time. Where rows do not come out
   even, the last is taken again. */
#include <string.h>

#include "products.h"

/* The columns whose sums stay in the first cache, and the terms that are summed before they are put by. */
enum { PANEL = 512, TERMS = 256 };

#ifdef __FP_FAST_FMA
#define FMA(x, y, sum) _Generic(sum, float: __builtin_fmaf(x, y, sum), double: __builtin_fma(x, y, sum))
#else
#define FMA(x, y, sum) ((x) * (y) + (sum))
#endif
#define ROW(T, matrix, i) ((T *)p->matrix.start + (i) * p->matrix.pitch)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))

#define MULTIPLY(T)                                                                                          \
    static void add_block_##T(const hp_product *p, int64_t column, int64_t width, int64_t k, int64_t end)    \
    {                                                                                                        \
        static const T zeros[PANEL];                                                                         \
        const int64_t m = p->extents[ROWS];                                                                  \
        _Alignas(64) T sums[FEW_ROWS][PANEL];                                                                \
        memset(sums, 0, (m + m % 2) * sizeof *sums);                                                         \
        for (; k < end; k += 4)                                                                              \
            for (int64_t i = 0; i < m; i += 2) {                                                             \
                const T *b[4];                                                                               \
                T x[4], y[4];                                                                                \
                for (int n = 0; n < 4; ++n) {                                                                \
                    b[n] = k + n < end ? ROW(T, b, k + n) + column : zeros;                                  \
                    x[n] = k + n < end ? ROW(T, a, i)[k + n] : 0;                                            \
                    y[n] = k + n < end ? ROW(T, a, LEAST(i + 1, m - 1))[k + n] : 0;                          \
                }                                                                                            \
                _Pragma("omp simd") for (int64_t j = 0; j < width; ++j) {                                    \
                    const T s = b[0][j], t = b[1][j], u = b[2][j], v = b[3][j];                              \
                    T *upper = sums[i] + j, *lower = sums[i + 1] + j;                                        \
                    *upper = FMA(x[3], v, FMA(x[2], u, FMA(x[1], t, FMA(x[0], s, *upper))));                 \
                    *lower = FMA(y[3], v, FMA(y[2], u, FMA(y[1], t, FMA(y[0], s, *lower))));                 \
                }                                                                                            \
            }                                                                                                \
        for (int64_t i = 0; i < m; ++i)                                                                      \
            _Pragma("omp simd") for (int64_t j = 0; j < width; ++j)                                          \
                ROW(T, c, i)[column + j] += sums[i][j];                                                      \
    }                                                                                                        \
    static void by_rows_##T(const hp_product *p)                                                             \
    {                                                                                                        \
        const int64_t n = p->extents[COLUMNS], depth = p->extents[INNER];                                    \
        for (int64_t i = 0; i < p->extents[ROWS]; ++i)                                                       \
            memset(ROW(T, c, i), 0, n * sizeof(T));                                                          \
        for (int64_t k = 0; k < depth; k += TERMS)                                                           \
            for (int64_t j = 0; j < n; j += PANEL)                                                           \
                add_block_##T(p, j, LEAST(n - j, PANEL), k, LEAST(k + TERMS, depth));                        \
    }
MULTIPLY(float)
MULTIPLY(double)

void hp_multiply_few_rows(const hp_product *p) { p->bytes == 8 ? by_rows_double(p) : by_rows_float(p); }
