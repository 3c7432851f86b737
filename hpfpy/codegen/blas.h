/* c = a @ b, for real or complex elements of so many bytes. It is in the runtime's products.c. */
enum { HP_AS_IS, HP_TRANSPOSED };
enum { HP_REALS, HP_COMPLEXES };
__attribute__((visibility("hidden"))) void hp_gemm(int kind, int64_t bytes, int64_t m, int64_t n, int64_t k, void *c,
                                                   int64_t ldc, int how_a, const void *a, int64_t lda, int how_b,
                                                   const void *b, int64_t ldb);
