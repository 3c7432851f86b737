/* Support for kernels that run a box of a permutable band. */

#define HP_MAX_DIMS 8

/* Run a box as its two halves, in order, and so on down to the size `leaf`, whose sides are powers of two.
   Each level of cache gets boxes that fit it. `shortcut` may deal with a box at once, and then returns 1. */
static int64_t hp_bisect(const int64_t *box, int dims, const int64_t *leaf, hp_kernel shortcut,
                         hp_kernel loops, const hp_slot *args, hp_result *results)
{
    if (shortcut(box, args, results))
        return 0;
    int cut = 0;
    double longest = 0;
    for (int d = 0; d < dims; ++d) {
        double leaves = (double)(box[2 * d + 1] - box[2 * d]) / leaf[d];
        if (leaves > longest)
            cut = d, longest = leaves;
    }
    if (longest <= 1)
        return loops(box, args, results);
    /* Cuts fall on multiples of the leaf's side, so that those of different dims meet on a diagonal. */
    int64_t low = box[2 * cut], high = box[2 * cut + 1], half[2 * HP_MAX_DIMS];
    int64_t middle = (low + (high - low + leaf[cut]) / 2) & -leaf[cut];
    middle += middle <= low ? leaf[cut] : middle >= high ? -leaf[cut] : 0;
    __builtin_memcpy(half, box, 2 * dims * sizeof *box);
    half[2 * cut + 1] = middle;
    int64_t status = hp_bisect(half, dims, leaf, shortcut, loops, args, results);
    half[2 * cut] = middle, half[2 * cut + 1] = high;
    return status ? status : hp_bisect(half, dims, leaf, shortcut, loops, args, results);
}

/* A packed panel of the right factor, HP_DEPTH deep, stays in the first cache, and HP_HEIGHT rows of the left factor
   in the second. The rest is in the runtime's vectors.h. */
enum { HP_DEPTH = 128, HP_HEIGHT = 384 };

/* Defines name(m, n, depth, scale, c, ci, cj, a, ai, ak, b, bk, bj), which is c += scale * a @ b.
   Each matrix is followed by its strides. */
#define HP_DEFINE_PRODUCT(name, T)                                                                          \
    typedef T name##_vector __attribute__((vector_size(HP_VECTOR_BYTES), aligned(sizeof(T)), may_alias));   \
    enum { name##_width = HP_VECTORS * HP_VECTOR_BYTES / sizeof(T) };                                       \
                                                                                                            \
    /* Rows past the m-th repeat it, and columns past the n-th are zeros. Neither are stored. */            \
    HP_FUSED __attribute__((noinline)) static void name##_block(                                            \
        int64_t m, int64_t n, int64_t depth, T scale, T *c, int64_t ci, int64_t cj, const T *a, int64_t ai, \
        int64_t ak, const name##_vector *panel)                                                             \
    {                                                                                                       \
        HP_FUSED_BLOCK                                                                                      \
        name##_vector sums[HP_ROWS][HP_VECTORS];                                                            \
        const T *rows[HP_ROWS];                                                                             \
        HP_UNROLLED(i, HP_ROWS) {                                                                           \
            rows[i] = a + (i < m ? i : m - 1) * ai;                                                         \
            HP_UNROLLED(v, HP_VECTORS) {                                                                    \
                sums[i][v] = (name##_vector){0};                                                            \
                __builtin_prefetch((name##_vector *)(c + i * ci) + v, 1);                                   \
            }                                                                                               \
            __builtin_prefetch(c + i * ci + name##_width - 1, 1);                                           \
        }                                                                                                   \
        for (int64_t k = 0; k < depth; ++k)                                                                 \
            HP_UNROLLED(i, HP_ROWS) HP_UNROLLED(v, HP_VECTORS)                                              \
                sums[i][v] += rows[i][k * ak] * panel[k * HP_VECTORS + v];                                  \
        if (n == name##_width && cj == 1) {                                                                 \
            HP_UNROLLED(i, HP_ROWS) if (i < m) HP_UNROLLED(v, HP_VECTORS)                                   \
                ((name##_vector *)(c + i * ci))[v] += scale * sums[i][v];                                   \
            return;                                                                                         \
        }                                                                                                   \
        T spilled[HP_ROWS][name##_width];                                                                   \
        HP_UNROLLED(i, HP_ROWS) HP_UNROLLED(v, HP_VECTORS) ((name##_vector *)spilled[i])[v] = sums[i][v];   \
        for (int64_t i = 0; i < m; ++i)                                                                     \
            for (int64_t j = 0; j < n; ++j)                                                                 \
                c[i * ci + j * cj] += scale * spilled[i][j];                                                \
    }                                                                                                       \
                                                                                                            \
    static void name(int64_t m, int64_t n, int64_t depth, T scale, T *c, int64_t ci, int64_t cj,            \
                     const T *a, int64_t ai, int64_t ak, const T *b, int64_t bk, int64_t bj)                \
    {                                                                                                       \
        _Alignas(64) T panel[HP_DEPTH][name##_width];                                                       \
        for (int64_t k0 = 0; k0 < depth; k0 += HP_DEPTH)                                                    \
            for (int64_t i0 = 0; i0 < m; i0 += HP_HEIGHT)                                                   \
                for (int64_t j0 = 0; j0 < n; j0 += name##_width) {                                          \
                    int64_t deep = hp_least(int64_t, depth - k0, HP_DEPTH);                                 \
                    int64_t wide = hp_least(int64_t, n - j0, name##_width);                                 \
                    for (int64_t k = 0; k < deep; ++k) {                                                    \
                        const T *row = b + (k0 + k) * bk + j0 * bj;                                         \
                        if (wide == name##_width && bj == 1) {                                              \
                            __builtin_memcpy(panel[k], row, sizeof panel[k]);                               \
                            HP_UNROLLED(v, HP_VECTORS) /* The next panel, into the second cache. */         \
                                __builtin_prefetch((const name##_vector *)row + HP_VECTORS + v + 1, 0, 2);  \
                        } else                                                                              \
                            for (int64_t j = 0; j < name##_width; ++j)                                      \
                                panel[k][j] = j < wide ? row[j * bj] : 0;                                   \
                    }                                                                                       \
                    for (int64_t i = i0; i < m && i < i0 + HP_HEIGHT; i += HP_ROWS)                         \
                        name##_block(hp_least(int64_t, m - i, HP_ROWS), wide, deep, scale,                  \
                                     c + i * ci + j0 * cj, ci, cj, a + i * ai + k0 * ak, ai, ak,            \
                                     (const name##_vector *)panel);                                         \
                }                                                                                           \
    }

HP_DEFINE_PRODUCT(hp_product_float64, double)
HP_DEFINE_PRODUCT(hp_product_float32, float)
