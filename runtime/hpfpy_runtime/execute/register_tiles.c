/* Products without BLAS, which first packs both factors. That does not pay if they are small or thin.

   A tile of the result stays in vector registers. The left factor is read where it lies, unless it is transposed.
   The right one is copied in panels, which zeros pad to whole vectors. Where rows do not come out even, the last
   is taken again. A complex product is a real one of twice the depth and width, in which the panels hold
   [re im; -im re] for each number (the 1m method: Van Zee, 2020). */
#include <stdlib.h>
#include <string.h>

#include "products.h"
#include "vectors.h"

/* The terms that are summed before they are put by, and the bytes of a row of the panels that are in cache at once. */
enum { TILE_BYTES = HP_VECTORS * HP_VECTOR_BYTES, DEPTH = 256, SHALLOW = 64, BLOCK_BYTES = 6 * TILE_BYTES };
/* The rows that repay copying the right factor, the extent of a thin product, and the multiplications of a small one. */
enum { MANY_ROWS = 24, THIN = 32, SMALL = 1 << 22, TINY = 1 << 16 };

/* Part of the product: `depth` terms from `k` on, for `width` columns from `j` on. These count real numbers. */
typedef struct { int64_t k, depth, j, width; } hp_part;

static int64_t at_most(int64_t a, int64_t b) { return a < b ? a : b; }

#define TILE(T, N)                                                                                               \
    HP_FUSED static void tile_##T##N(const T *const *a, int64_t step, const T *b, hp_part part, T *c,            \
                                       int64_t pitch, int64_t rows)                                              \
    {                                                                                                            \
        HP_FUSED_BLOCK                                                                                           \
        typedef T vector __attribute__((vector_size(HP_VECTOR_BYTES), aligned(sizeof(T)), may_alias));           \
        enum { LANES = HP_VECTOR_BYTES / sizeof(T), VECTORS = N < HP_VECTORS ? N : HP_VECTORS };                 \
        vector sums[HP_ROWS][VECTORS], spilled[HP_ROWS][VECTORS];                                                \
        HP_UNROLLED(r, HP_ROWS) HP_UNROLLED(v, VECTORS) sums[r][v] = (vector){0};                                \
        for (int64_t k = 0; k < part.depth; ++k)                                                                 \
            HP_UNROLLED(r, HP_ROWS) HP_UNROLLED(v, VECTORS)                                                      \
                sums[r][v] += a[r][k * step] * ((const vector *)b)[k * VECTORS + v];                             \
        if (rows == HP_ROWS && part.width == VECTORS * LANES) {                                                  \
            if (part.k)                                                                                          \
                HP_UNROLLED(r, HP_ROWS) HP_UNROLLED(v, VECTORS) sums[r][v] += ((const vector *)(c + r * pitch))[v]; \
            HP_UNROLLED(r, HP_ROWS) HP_UNROLLED(v, VECTORS) ((vector *)(c + r * pitch))[v] = sums[r][v];         \
            return;                                                                                              \
        }                                                                                                        \
        HP_UNROLLED(r, HP_ROWS) HP_UNROLLED(v, VECTORS) spilled[r][v] = sums[r][v];                              \
        put_##T((const T *)spilled, VECTORS * LANES, part, c, pitch, rows);                                      \
    }

#define BY_TILES(T)                                                                                              \
    __attribute__((noinline)) static void put_##T(const T *sums, int64_t step, hp_part part, T *c, int64_t pitch, \
                                                  int64_t rows)                                                  \
    {                                                                                                            \
        for (; rows--; c += pitch, sums += step)                                                                 \
            for (int64_t j = 0; j < part.width; ++j)                                                             \
                c[j] = part.k ? c[j] + sums[j] : sums[j];                                                        \
    }                                                                                                            \
    TILE(T, 1) TILE(T, 2) TILE(T, 3) TILE(T, 4)                                                                  \
    static void pack_##T(const hp_product *p, hp_part part, T *restrict panel, int64_t padded)                   \
    {                                                                                                            \
        const int64_t parts = 1 + p->is_complex, pitch = p->b.pitch * parts;                                     \
        const int64_t down = p->b.transposed ? parts : pitch, across = p->b.transposed ? pitch : parts;          \
        const T *b = (const T *)p->b.start + part.k / parts * down + part.j / parts * across;                    \
        if (padded > part.width)                                                                                 \
            memset(panel, 0, part.depth * padded * sizeof(T));                                                   \
        for (int64_t k = 0; k < part.depth; k += parts, b += down, panel += parts * padded)                      \
            if (p->is_complex)                                                                                   \
                for (int64_t j = 0; j < part.width; j += 2) {                                                    \
                    panel[j] = panel[padded + j + 1] = b[j / 2 * across];                                        \
                    panel[padded + j] = -(panel[j + 1] = b[j / 2 * across + 1]);                                 \
                }                                                                                                \
            else if (across == 1 && part.width == TILE_BYTES / sizeof(T))                                        \
                memcpy(panel, b, TILE_BYTES);                                                                    \
            else                                                                                                 \
                for (int64_t j = 0; j < part.width; ++j)                                                         \
                    panel[j] = b[j * across];                                                                    \
    }                                                                                                            \
    /* Points `a` at the rows from `i` on, and returns the step along them. */                                   \
    static int64_t rows_##T(const hp_product *p, hp_part part, int64_t i, int64_t rows, const T **a, T *copy)    \
    {                                                                                                            \
        const int64_t parts = 1 + p->is_complex, pitch = p->a.pitch * parts;                                     \
        const T *whole = (const T *)p->a.start, *first = whole + part.k / parts * pitch + i * parts;             \
        const int is_copied = p->a.transposed && (p->is_complex || part.width * sizeof(T) > TILE_BYTES);         \
        for (int64_t r = 0, row; row = at_most(r, rows - 1), r < HP_ROWS; ++r)                                   \
            a[r] = is_copied ? copy + row : p->a.transposed ? first + row : whole + (i + row) * pitch + part.k;  \
        for (int64_t k = 0; is_copied && k < part.depth; k += parts, first += pitch)                             \
            if (!p->is_complex && rows == HP_ROWS)                                                               \
                memcpy(copy + k * HP_ROWS, first, HP_ROWS * sizeof(T));                                          \
            else                                                                                                 \
                for (int64_t n = 0; n < rows * parts; ++n)                                                       \
                    copy[(k + (n & p->is_complex)) * HP_ROWS + (n >> p->is_complex)] = first[n];                 \
        return is_copied ? HP_ROWS : p->a.transposed ? pitch : 1;                                                \
    }                                                                                                            \
    static void add_part_##T(const hp_product *p, hp_part part, T *panels, int is_upper)                         \
    {                                                                                                            \
        enum { LANES = HP_VECTOR_BYTES / sizeof(T), WIDTH = TILE_BYTES / sizeof(T) };                            \
        static __typeof__(tile_##T##1) *const tiles[] = {tile_##T##1, tile_##T##2, tile_##T##3, tile_##T##4};    \
        const int64_t pitch = p->c.pitch << p->is_complex;                                                       \
        for (int64_t j = 0; j < part.width; j += WIDTH) {                                                        \
            const hp_part panel = {part.k, part.depth, part.j + j, at_most(part.width - j, WIDTH)};              \
            pack_##T(p, panel, panels + j * part.depth, (panel.width + LANES - 1) / LANES * LANES);              \
        }                                                                                                        \
        for (int64_t i = 0; i < (is_upper ? part.j + part.width : p->extents[ROWS]); i += HP_ROWS) {             \
            const T *a[HP_ROWS];                                                                                 \
            T copy[DEPTH * HP_ROWS], *c = (T *)p->c.start + i * pitch + part.j;                                  \
            const int64_t rows = at_most(p->extents[ROWS] - i, HP_ROWS), step = rows_##T(p, part, i, rows, a, copy); \
            for (int64_t j = 0; j < part.width; j += WIDTH) {                                                    \
                const hp_part panel = {part.k, part.depth, part.j + j, at_most(part.width - j, WIDTH)};          \
                if (!is_upper || panel.j + panel.width > i)                                                      \
                    tiles[(panel.width - 1) / LANES](a, step, panels + j * part.depth, panel, c + j, pitch, rows); \
            }                                                                                                    \
        }                                                                                                        \
    }
BY_TILES(float)
BY_TILES(double)

/* With vectors of 64 bytes, tiles keep up with OpenBLAS at any size. */
int hp_suits_tiles(const hp_product *p, int is_upper)
{
    const int64_t m = p->extents[ROWS], n = p->extents[COLUMNS], k = p->extents[INNER];
    const double work = (double)m * n * k;
    if (is_upper)
        return HP_VECTOR_BYTES == 64 && !p->is_complex;
    if (p->is_complex)
        return HP_VECTOR_BYTES == 64 && (m >= 3 * MANY_ROWS || work < TINY) && (n >= THIN || !p->a.transposed);
    return work < TINY || (m >= MANY_ROWS && (HP_VECTOR_BYTES == 64 || n <= THIN || k <= THIN || work < SMALL));
}

int hp_multiply_by_tiles(const hp_product *p, int is_upper)
{
    if (!hp_suits_tiles(p, is_upper))
        return 0;
    const int64_t size = p->bytes >> p->is_complex, block = BLOCK_BYTES / size;
    const int64_t depth = p->extents[INNER] << p->is_complex, width = p->extents[COLUMNS] << p->is_complex;
    /* Columns of the left factor that are used once come from memory, and only so many streams are prefetched. */
    const int64_t turns = (depth - 1) / (p->a.transposed && width * size <= TILE_BYTES ? SHALLOW : DEPTH) + 1;
    const int64_t terms = ((depth - 1) / turns + 2) / 2 * 2;
    char *memory = malloc(terms * (at_most(width, block) * size + HP_VECTOR_BYTES) + HP_VECTOR_BYTES);
    if (!memory)
        return 0;
    void *panels = memory + -(uintptr_t)memory % HP_VECTOR_BYTES;
    for (int64_t j = 0; j < width; j += block)
        for (int64_t k = 0; k < depth; k += terms) {
            const hp_part part = {k, at_most(depth - k, terms), j, at_most(width - j, block)};
            size == sizeof(double) ? add_part_double(p, part, panels, is_upper) : add_part_float(p, part, panels, is_upper);
        }
    free(memory);
    return 1;
}
