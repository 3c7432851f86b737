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
#define HP_DIVISION(T, N, op, ...) HP_INLINE T hp_vector_##op##_##N(T a, T b) { return hp_##op##_##N(a, b); }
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

/* `%` and `//` by a positive number. Doubles are exact for all but huge quotients, and what wraps round a periodic box
   is seldom more than one period out, which needs no division. */
HP_INLINE double hp_rest_remainder(double q, double r, double b) { return r < 0 ? r + b : r; }
HP_INLINE double hp_rest_floor_divide(double q, double r, double b) { return r < 0 ? q - 1 : q; }
enum { hp_wraps_remainder = 1, hp_wraps_floor_divide = 0 };

#define HP_IN_LANES _Pragma("omp simd reduction(&:fits)") for (int k = 0; k < LANES; ++k)
#define HP_DIVISION_VARIANT(isa, lanes, T, op, name) \
    typedef T name##_##isa##_t __attribute__((vector_size(lanes * sizeof(T)))); \
    static name##_##isa##_t name##_##isa(name##_##isa##_t, name##_##isa##_t) \
        __asm__("_ZGV" #isa "N" #lanes "vv_" #name) __attribute__((used)); \
    static name##_##isa##_t name##_##isa(name##_##isa##_t x, name##_##isa##_t y) \
    { \
        enum { LANES = lanes }; \
        union { name##_##isa##_t all; T at[LANES]; } a = {x}, b = {y}, out; \
        __typeof__((x < y)[0]) fits = hp_wraps_##op; \
        if (fits) HP_IN_LANES { \
            out.at[k] = a.at[k] + (a.at[k] < 0 ? b.at[k] : a.at[k] >= b.at[k] ? -b.at[k] : 0); \
            fits &= (out.at[k] >= 0) & (out.at[k] < b.at[k]); \
        } \
        if (fits) return out.all; \
        fits = 1; \
        HP_IN_LANES { \
            const double n = HP_REAL_OF(T, a.at[k]), d = HP_REAL_OF(T, b.at[k]), q = __builtin_floor(n / d); \
            const double found = hp_rest_##op(q, __builtin_fma(-q, d, n), d); \
            out.at[k] = (T)0.5 == 0 ? hp_lane_int64(found) : (T)found; \
            fits &= (d > 0) & (d + __builtin_fabs(n) < 0x1p52) & (__builtin_fabs(q) < (sizeof(T) == 4 ? 0x1p20 : 0x1p49)); \
        } \
        for (int k = 0; k < LANES && !fits; ++k) out.at[k] = name##_scalar(a.at[k], b.at[k]); \
        return out.all; \
    }
#define HP_REAL_OF(T, x) ((T)0.5 == 0 ? hp_lane_float64(x) : (double)(x))

#define HP_DIVISION(T, N, op, n16, avx, n32, n64) \
    static T hp_vector_##op##_##N##_scalar(T, T) __asm__("hp_vector_" #op "_" #N) __attribute__((used, noinline)); \
    static T hp_vector_##op##_##N##_scalar(T a, T b) \
    { return hp_wraps_##op & (a >= 0) & (a < b) ? a + 0 : hp_##op##_##N(a, b); } \
    HP_DIVISION_VARIANT(b, n16, T, op, hp_vector_##op##_##N) \
    HP_WIDER(HP_DIVISION_VARIANT, avx, n32, n64, T, op, hp_vector_##op##_##N) \
    T hp_vector_##op##_##N(T, T) HP_SIMD;
#endif
