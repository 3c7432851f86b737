/* Functions of libmvec, declared so that the loops that call them vectorize.

   Its variants for different widths round differently, and which one meets an element depends on where a
   rank's block begins. So on x86 the scalar function, and each variant that the compiler may call in its
   place, pads its operands for the widest. V has a "v" for each operand, as names in the vector ABI
   do; a function of one operand ignores the second register. n16 counts the lanes of 16 bytes. */
#define HP_SIMD __attribute__((simd("notinbranch"), const, nothrow))

#ifndef __x86_64__
#define HP_MATH(T, name, parameters, V, n16, n32, n64) T hp_##name parameters __asm__(#name) HP_SIMD;
#define HP_POWERS(T, F, n16, n32, n64) \
    T hp_pow##F(T, T) __asm__("pow" #F) HP_SIMD; \
    HP_INLINE T hp_raised##F(T a, T b) { return b == 2 ? a * a : b == 0.5 ? __builtin_sqrt##F(a) : hp_pow##F(a, b); }
#define HP_PERIODIC(T, N, avx_lanes) HP_INLINE T hp_periodic_##N(T a, T b) { return hp_remainder_##N(a, b); }
#else

#if defined __AVX512F__
#define HP_WIDTH 64
#define HP_WIDEST(n16, n32, n64) "eN" #n64
#define HP_WIDER(f, avx, n32, n64, ...) f(c, avx, __VA_ARGS__) f(d, n32, __VA_ARGS__) f(e, n64, __VA_ARGS__)
#define HP_HAS_ZERO(x) __builtin_ia32_cmppd512_mask(x, (__typeof__(x)){0}, 0, -1, 4)
#define HP_HAS_ZEROf(x) __builtin_ia32_cmpps512_mask(x, (__typeof__(x)){0}, 0, -1, 4)
#elif defined __AVX2__
#define HP_WIDTH 32
#define HP_WIDEST(n16, n32, n64) "dN" #n32
#define HP_WIDER(f, avx, n32, n64, ...) f(c, avx, __VA_ARGS__) f(d, n32, __VA_ARGS__)
#elif defined __AVX__
#define HP_WIDTH 32
#define HP_WIDEST(n16, n32, n64) "cN" #n32
#define HP_WIDER(f, avx, n32, n64, ...) f(c, avx, __VA_ARGS__)
#else
#define HP_WIDTH 16
#define HP_WIDEST(n16, n32, n64) "bN" #n16
#define HP_WIDER(f, avx, n32, n64, ...)
#endif

#if HP_WIDTH == 32
#define HP_HAS_ZERO(x) __builtin_ia32_movmskpd256((__typeof__(x))(x == 0))
#define HP_HAS_ZEROf(x) __builtin_ia32_movmskps256((__typeof__(x))(x == 0))
#elif HP_WIDTH == 16
#define HP_HAS_ZERO(x) __builtin_ia32_movmskpd((__typeof__(x))(x == 0))
#define HP_HAS_ZEROf(x) __builtin_ia32_movmskps((__typeof__(x))(x == 0))
#endif

#define HP_VARIANT(isa, lanes, T, name, V) \
    typedef T hp_##name##_##isa##_t __attribute__((vector_size(lanes * sizeof(T)))); \
    HP_FORWARD(hp_##name##_##isa, "_ZGV" #isa "N" #lanes V "_hp_" #name, hp_##name##_##isa##_t, T, name)

#define HP_FORWARD(function, symbol, Operand, T, name) \
    static Operand function(Operand, Operand) __asm__(symbol) __attribute__((used)); \
    static Operand function(Operand x, Operand y) \
    { \
        hp_##name##_t zero = {0}, wide_x = *(T *)&x - zero, wide_y = *(T *)&y - zero; \
        if (sizeof x > sizeof(T)) { \
            __builtin_memcpy(&wide_x, &x, sizeof x); \
            __builtin_memcpy(&wide_y, &y, sizeof y); \
        } \
        wide_x = hp_##name##_widest(wide_x, wide_y); \
        __builtin_memcpy(&x, &wide_x, sizeof x); \
        return x; \
    }

#define HP_LIBRARY(T, name, function, V, n16, n32, n64) \
    typedef T hp_##name##_t __attribute__((vector_size(HP_WIDTH))); \
    hp_##name##_t function(hp_##name##_t, hp_##name##_t) __asm__("_ZGV" HP_WIDEST(n16, n32, n64) V "_" #name);

#define HP_VARIANTS(T, name, parameters, V, n16, n32, n64) \
    HP_FORWARD(hp_##name##_scalar, "hp_" #name, T, T, name) \
    HP_VARIANT(b, n16, T, name, V) HP_WIDER(HP_VARIANT, n32, n32, n64, T, name, V) \
    T hp_##name parameters HP_SIMD;

#define HP_MATH(T, name, parameters, V, n16, n32, n64) \
    HP_LIBRARY(T, name, hp_##name##_widest, V, n16, n32, n64) HP_VARIANTS(T, name, parameters, V, n16, n32, n64)

/* A base of zero, as from `np.maximum(x, 0) ** p`, would have libmvec go lane by lane. `hp_raised` has one exponent
   for all lanes, and spares the call for the commonest. Like NumPy, it takes a square root for 0.5. */
#define HP_POWERS(T, F, n16, n32, n64) \
    HP_LIBRARY(T, pow##F, hp_library_pow##F, "vv", n16, n32, n64) \
    typedef hp_pow##F##_t hp_raised##F##_t; \
    static __attribute__((noinline, unused)) hp_pow##F##_t hp_pow##F##_of_zeros(hp_pow##F##_t x, hp_pow##F##_t y) \
    { \
        typedef __typeof__(x < y) mask; \
        const mask zero = ((mask)x == 0) & (y > 0); \
        return (__typeof__(x))((mask)hp_library_pow##F((__typeof__(x))((mask)x | ((mask)(x + 1) & zero)), y) & ~zero); \
    } \
    HP_INLINE hp_pow##F##_t hp_pow##F##_widest(hp_pow##F##_t x, hp_pow##F##_t y) \
    { return HP_HAS_ZERO##F(x) ? hp_pow##F##_of_zeros(x, y) : hp_library_pow##F(x, y); } \
    HP_INLINE hp_pow##F##_t hp_raised##F##_widest(hp_pow##F##_t x, hp_pow##F##_t y) \
    { \
        if (y[0] == 0.5) { \
            for (unsigned k = 0; k < sizeof x / sizeof(T); ++k) x[k] = __builtin_sqrt##F(x[k]); \
            return x; \
        } \
        return y[0] == 1 ? x : y[0] == 2 ? x * x : y[0] == 3 ? x * x * x : y[0] == -1 ? 1 / x \
               : y[0] == -2 ? (1 / x) * (1 / x) : hp_pow##F##_widest(x, y); \
    } \
    HP_VARIANTS(T, pow##F, (T, T), "vv", n16, n32, n64) HP_VARIANTS(T, raised##F, (T, T), "vv", n16, n32, n64)

/* A remainder of 8 bytes. What wraps round a periodic box is seldom more than one period out, which needs no division. */
#define HP_ALL(test, lanes) \
    ({ const mask fits = test; int64_t all = -1; _Pragma("GCC unroll 8") for (int k = 0; k < lanes; ++k) all &= fits[k]; all; })
#define HP_PERIODIC_VARIANT(isa, lanes, T, N) \
    typedef T hp_##N##_##isa##_t __attribute__((vector_size(lanes * 8))); \
    static hp_##N##_##isa##_t hp_periodic_##N##_##isa(hp_##N##_##isa##_t, hp_##N##_##isa##_t) \
        __asm__("_ZGV" #isa "N" #lanes "vv_hp_periodic_" #N) __attribute__((used)); \
    static hp_##N##_##isa##_t hp_periodic_##N##_##isa(hp_##N##_##isa##_t a, hp_##N##_##isa##_t b) \
    { \
        typedef __typeof__(a < b) mask; \
        __typeof__(a) r = a + (__typeof__(a))((mask)b & (a < 0)) - (__typeof__(a))((mask)b & (a >= b)); \
        if (HP_ALL((r >= 0) & (r < b), lanes)) return r; \
        if ((T)0.5 == 0 && HP_ALL((a < (T)0x1p52) & (a > (T)-0x1p52) & (b > 0), lanes)) { /* Doubles divide these exactly. */ \
            typedef double reals __attribute__((vector_size(lanes * 8))); \
            const reals quotient = __builtin_convertvector(a, reals) / __builtin_convertvector(b, reals); \
            r = a - __builtin_convertvector(quotient, __typeof__(a)) * b; \
            return r + (__typeof__(a))((mask)b & (r < 0)); \
        } \
        for (int k = 0; k < lanes; ++k) r[k] = hp_periodic_##N##_scalar(a[k], b[k]); \
        return r; \
    }

#define HP_PERIODIC(T, N, avx_lanes) \
    static T hp_periodic_##N##_scalar(T, T) __asm__("hp_periodic_" #N) __attribute__((used, noinline)); \
    static T hp_periodic_##N##_scalar(T a, T b) { return (a >= 0) & (a < b) ? a + 0 : hp_remainder_##N(a, b); } \
    HP_PERIODIC_VARIANT(b, 2, T, N) HP_WIDER(HP_PERIODIC_VARIANT, avx_lanes, 4, 8, T, N) \
    T hp_periodic_##N(T, T) HP_SIMD;
#endif
