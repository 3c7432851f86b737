/* Matrix products by NumPy's own BLAS, whose entry points the runtime fills in. */
__attribute__((weak, visibility("default"))) struct { void *float32, *float64; int64_t wide; } hp_blas;

enum { HP_ROW_MAJOR = 101, HP_AS_IS = 111, HP_TRANSPOSED = 112 };

/* c = a @ b. `wide` says whether the library's integers have 64 bits. */
#define HP_GEMM(T, name)                                                                                \
    static inline void hp_gemm_##name(int64_t m, int64_t n, int64_t k, T *c, int64_t ldc, int how_a,    \
                                      const T *a, int64_t lda, int how_b, const T *b, int64_t ldb)      \
    {                                                                                                   \
        k = k < 0 ? 0 : k, lda = lda < 1 ? 1 : lda, ldb = ldb < 1 ? 1 : ldb;                            \
        if (k == 0)                                                                                     \
            for (int64_t i = 0; i < m; ++i) __builtin_memset(c + i * ldc, 0, n * sizeof(T));            \
        else if (hp_blas.wide)                                                                          \
            ((void (*)(int, int, int, int64_t, int64_t, int64_t, T, const T *, int64_t, const T *,      \
                       int64_t, T, T *, int64_t))hp_blas.name)(                                         \
                HP_ROW_MAJOR, how_a, how_b, m, n, k, 1, a, lda, b, ldb, 0, c, ldc);                     \
        else                                                                                            \
            ((void (*)(int, int, int, int, int, int, T, const T *, int, const T *, int, T, T *,         \
                       int))hp_blas.name)(                                                              \
                HP_ROW_MAJOR, how_a, how_b, m, n, k, 1, a, lda, b, ldb, 0, c, ldc);                     \
    }
HP_GEMM(float, float32)
HP_GEMM(double, float64)
