/* Matrix products, by kernels of our own or by NumPy's BLAS, whose entry points the runtime fills in.

   OpenBLAS's threads spin for a tenth of a second after a call, which takes the cores from the loops that
   follow. So the pool's threads each take a part, unless a product lasts longer and the parts would be narrow. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "executor.h"
#include "products.h"

/* `wide` says whether its integers have 64 bits. Other libraries than OpenBLAS have no `threads`. */
struct { void (*gemm[4])(void), (*syrk[4])(void); int64_t wide; int (*threads)(void); void (*set_threads)(int); } hp_blas;
hp_pool *hp_blas_pool;

enum { ROW_MAJOR = 101, AS_IS = 111, TRANSPOSED = 112, UPPER = 121 };
enum { NARROWEST = 16, BROAD = 512, ELEMENT_WORK = 8, WIDE = 64, MIRRORED = 32 };
/* Multiplications: below which BLAS wakes no thread, that are worth a thread, and that outlast the spinning. */
static const double SHORT = 1 << 17, THREAD_WORK = 3e5, LONG = 4e9;

typedef struct { hp_product whole; int axis, parts; char *partial; atomic_int next; } hp_parts;

#define CALL(I, T, one, zero)                                                                                    \
    ((void (*)(int, int, int, I, I, I, T, const void *, I, const void *, I, T, const void *, I))gemm)(       \
        ROW_MAJOR, p->a.transposed ? TRANSPOSED : AS_IS, p->b.transposed ? TRANSPOSED : AS_IS,               \
        p->extents[ROWS], p->extents[COLUMNS], p->extents[INNER], one, p->a.start, p->a.pitch, p->b.start,   \
        p->b.pitch, zero, p->c.start, p->c.pitch)

#define CALL_GRAM(I, T, one, zero)                                                                               \
    ((void (*)(int, int, int, I, I, T, const void *, I, T, const void *, I))syrk)(                           \
        ROW_MAJOR, UPPER, p->a.transposed ? TRANSPOSED : AS_IS, p->extents[ROWS], p->extents[INNER], one,    \
        p->a.start, p->a.pitch, zero, p->c.start, p->c.pitch)

/* A matrix times its own transpose takes half the work, and must be exactly symmetric, as in NumPy. */
static int is_gram(const hp_product *p)
{
    return p->a.start == p->b.start && p->a.pitch == p->b.pitch && p->a.transposed != p->b.transposed
           && p->extents[ROWS] == p->extents[COLUMNS];
}

/* Copy the upper triangle into the lower, so many columns at a time. */
static inline __attribute__((always_inline)) void mirror_of(const hp_product *p, int64_t bytes)
{
    char *const c = (char *)p->c.start;
    const int64_t n = p->extents[ROWS], pitch = p->c.pitch * bytes;
    for (int64_t first = 0; first < n; first += MIRRORED)
        for (int64_t i = first; i < n; ++i)
            for (int64_t j = first; j < (i < first + MIRRORED ? i : first + MIRRORED); ++j)
                memcpy(c + i * pitch + j * bytes, c + j * pitch + i * bytes, bytes);
}

static void mirror(const hp_product *p)
{
    p->bytes == 4 ? mirror_of(p, 4) : p->bytes == 8 ? mirror_of(p, 8) : mirror_of(p, 16);
}

static void by_blas(const hp_product *p)
{
    static const double doubles[] = {1, 0, 0};
    static const float floats[] = {1, 0, 0};
    const int is_double = p->bytes == 8 << p->is_complex;
    const char *one = is_double ? (const char *)doubles : (const char *)floats, *zero = one + p->bytes / 2;
    void (*gemm)(void) = hp_blas.gemm[2 * p->is_complex + is_double];
    void (*syrk)(void) = hp_blas.syrk[2 * p->is_complex + is_double];
    if (is_gram(p)) {
        if (p->is_complex)
            hp_blas.wide ? CALL_GRAM(int64_t, const void *, one, zero) : CALL_GRAM(int, const void *, one, zero);
        else if (is_double)
            hp_blas.wide ? CALL_GRAM(int64_t, double, 1, 0) : CALL_GRAM(int, double, 1, 0);
        else
            hp_blas.wide ? CALL_GRAM(int64_t, float, 1, 0) : CALL_GRAM(int, float, 1, 0);
        mirror(p);
    } else if (p->is_complex)
        hp_blas.wide ? CALL(int64_t, const void *, one, zero) : CALL(int, const void *, one, zero);
    else if (is_double)
        hp_blas.wide ? CALL(int64_t, double, 1, 0) : CALL(int, double, 1, 0);
    else
        hp_blas.wide ? CALL(int64_t, float, 1, 0) : CALL(int, float, 1, 0);
}

/* On this thread alone. */
static void multiply(const hp_product *p)
{
    const int is_flat = p->extents[ROWS] <= FEW_ROWS && p->extents[COLUMNS] >= WIDE;
    if (is_flat && !p->is_complex && !p->a.transposed && !p->b.transposed)
        hp_multiply_few_rows(p);
    else if (!hp_multiply_by_tiles(p, is_gram(p)))
        by_blas(p);
    else if (is_gram(p))
        mirror(p);
}

static void advance(hp_matrix *matrix, int axis, int64_t bytes)
{
    matrix->start += axis == matrix->transposed ? bytes * matrix->pitch : bytes;
}

static void multiply_parts(void *subject, int thread)
{
    hp_parts *all = subject;
    (void)thread;
    for (int number; (number = atomic_fetch_add(&all->next, 1)) < all->parts;) {
        hp_product p = all->whole;
        const int64_t extent = p.extents[all->axis], first = extent * number / all->parts;
        const int64_t columns = p.extents[COLUMNS], bytes = first * p.bytes;
        p.extents[all->axis] = extent * (number + 1) / all->parts - first;
        if (all->axis != COLUMNS)
            advance(&p.a, all->axis == INNER, bytes);
        if (all->axis != ROWS)
            advance(&p.b, all->axis == COLUMNS, bytes);
        if (all->axis != INNER)
            advance(&p.c, all->axis, bytes);
        else if (number)
            p.c = (hp_matrix){all->partial + (number - 1) * p.extents[ROWS] * columns * p.bytes, columns, 0};
        multiply(&p);
    }
}

static void add_partial(const hp_product *p, const char *partial, int count)
{
    const int64_t rows = p->extents[ROWS], columns = p->extents[COLUMNS] << p->is_complex;
    for (int64_t i = 0; i < count * rows; ++i)
        for (int64_t j = 0, at = i % rows * p->c.pitch << p->is_complex; j < columns; ++j)
            if (p->bytes == 8 << p->is_complex)
                ((double *)p->c.start)[at + j] += ((const double *)partial)[i * columns + j];
            else
                ((float *)p->c.start)[at + j] += ((const float *)partial)[i * columns + j];
}

__attribute__((visibility("hidden")))
void hp_gemm(int is_complex, int64_t bytes, int64_t m, int64_t n, int64_t k, void *c, int64_t ldc,
             int is_a_transposed, const void *a, int64_t lda, int is_b_transposed, const void *b, int64_t ldb)
{
    if (k <= 0 || m <= 0 || n <= 0) {
        for (int64_t i = 0; i < m && n > 0; ++i)
            memset((char *)c + i * ldc * bytes, 0, n * bytes);
        return;
    }
    hp_parts all = {.whole = {bytes, {m, n, k}, {a, lda < 1 ? 1 : lda, is_a_transposed},
                              {b, ldb < 1 ? 1 : ldb, is_b_transposed}, {c, ldc, 0}, is_complex}};
    const double work = (double)m * n * k * (is_complex ? 4 : 1);
    const int threads = work >= SHORT && hp_blas.threads ? hp_blas.threads() : 1;
    const int gram = is_gram(&all.whole);
    const int is_narrow = gram ? !hp_suits_tiles(&all.whole, 1) : m < BROAD * threads && n < BROAD * threads;
    const int is_long = work > LONG * threads && is_narrow;
    if (is_long || (gram && m > k && work > LONG / 16) || (work > LONG / 1000 && !hp_blas.threads)) {
        by_blas(&all.whole);
        return;
    }
    if (threads == 1) {
        multiply(&all.whole);
        return;
    }
    all.axis = gram || (k > 8 * m && k > 8 * n) ? INNER : m >= n ? ROWS : COLUMNS;
    const double worthwhile = (work + ELEMENT_WORK * ((double)(m + n) * k + (double)m * n)) / THREAD_WORK;
    for (all.parts = gram && m > k ? 1 : threads; all.parts > 1; --all.parts)
        if (all.parts <= worthwhile && all.parts * NARROWEST <= all.whole.extents[all.axis])
            break;
    if (all.axis == INNER && all.parts > 1 && !(all.partial = malloc((all.parts - 1) * m * n * bytes)))
        all.parts = 1;
    hp_blas.set_threads(1);
    hp_share(all.parts > 1 ? hp_blas_pool : 0, &(hp_offer){multiply_parts, &all, all.parts});
    hp_blas.set_threads(threads);
    if (all.partial)
        add_partial(&all.whole, all.partial, all.parts - 1);
    free(all.partial);
}
