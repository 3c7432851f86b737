/* For products whose sums stay in vector registers: HP_ROWS by HP_VECTORS of them. */
#ifndef HP_VECTORS_H
#define HP_VECTORS_H

#if defined __AVX512F__
enum { HP_VECTOR_BYTES = 64, HP_VECTORS = 4 };
#elif defined __AVX__
enum { HP_VECTOR_BYTES = 32, HP_VECTORS = 2 };
#elif defined __aarch64__
enum { HP_VECTOR_BYTES = 16, HP_VECTORS = 4 };
#else
enum { HP_VECTOR_BYTES = 16, HP_VECTORS = 2 };
#endif
enum { HP_ROWS = 6 };

/* Where terms may be rounded differently, multiplications fuse with additions: in a function that is HP_FUSED
   and starts with HP_FUSED_BLOCK, or in all that follows HP_FUSED_FILE. */
#ifdef __clang__
#define HP_FUSED
#define HP_FUSED_BLOCK _Pragma("clang fp contract(on)")
#define HP_FUSED_FILE HP_FUSED_BLOCK
#else
#define HP_FUSED __attribute__((optimize("fp-contract=fast", "expensive-optimizations")))
#define HP_FUSED_BLOCK
#define HP_FUSED_FILE _Pragma("GCC optimize(\"fp-contract=fast\", \"expensive-optimizations\")")
#endif
#define HP_UNROLLED(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < (count); ++index)

#endif
