/* NumPy's and Python's arithmetic, where C's differs. */
#define HP_INLINE static inline __attribute__((always_inline, unused))

/* What branches or divides integers runs lane by lane in a call, so that the rest of a dear loop vectorizes. */
#if defined __x86_64__ && !defined __clang__
#define HP_LANEWISE static __attribute__((simd("notinbranch"), const, noinline, unused))
#else
#define HP_LANEWISE HP_INLINE
#endif

/* For b other than 0 and -1. Doubles divide narrow integers exactly, and do so in vectors. */
#define HP_QUOTIENT(T, a, b) (sizeof(T) <= 4 && !__builtin_constant_p(b) ? (T)((double)(a) / (b)) : (T)((a) / (b)))
#define HP_SAFE_DIVISOR(T, b) ((b == 0) | ((b < 0) & (b == (T)-1)) ? 1 : b)

/* GCC 12 would fuse products with the sums and differences in neighbouring lanes, though told not to. */
#if __GNUC__ == 12 && !defined __clang__
#define hp_unfused(x) __builtin_assoc_barrier(x)
#else
#define hp_unfused(x) (x)
#endif

#define HP_INTEGER(T, N) \
    HP_INLINE T hp_maximum_##N(T a, T b) { return a > b ? a : b; } \
    HP_INLINE T hp_minimum_##N(T a, T b) { return a < b ? a : b; } \
    HP_INLINE T hp_select_##N(_Bool which, T a, T b) { return which ? a : b; } \
    HP_INLINE T hp_floor_divide_##N(T a, T b) \
    { \
        const T by = HP_SAFE_DIVISOR(T, b), q = HP_QUOTIENT(T, a, by); \
        return b == 0 ? 0 : by != b ? -a : q - (((T)(q * b) != a) & ((a < 0) != (b < 0))); \
    } \
    HP_INLINE T hp_fmod_##N(T a, T b) \
    { const T by = HP_SAFE_DIVISOR(T, b); return a - HP_QUOTIENT(T, a, by) * by; } \
    HP_INLINE T hp_remainder_##N(T a, T b) \
    { T r = hp_fmod_##N(a, b); return r + (b & -((r != 0) & ((r < 0) != (b < 0)))); } \
    HP_INLINE T hp_power_##N(T a, T b) \
    { T r = 1; for (; b > 0; b >>= 1, a *= a) if (b & 1) r *= a; return r; } \
    HP_INLINE T hp_square_##N(T a) { return a * a; } \
    HP_INLINE T hp_left_shift_##N(T a, T b) { return (uint64_t)b < 8 * sizeof a ? (uint64_t)a << b : 0; } \
    HP_INLINE T hp_right_shift_##N(T a, T b) { return (uint64_t)b < 8 * sizeof a ? a >> b : -(a < 0); } \
    HP_INLINE T hp_absolute_##N(T a) { return a < 0 ? -a : a; } \
    HP_INLINE T hp_sign_##N(T a) { return (a > 0) - (a < 0); } \
    HP_INLINE T hp_gcd_##N(T a, T b) \
    { while (b) { T r = hp_fmod_##N(a, b); a = b; b = r; } return hp_absolute_##N(a); } \
    HP_INLINE T hp_lcm_##N(T a, T b) \
    { T g = hp_gcd_##N(a, b); return g ? hp_absolute_##N(a) / g * hp_absolute_##N(b) : 0; }

/* F is the suffix of the C library's functions for the type, which holds every integer below WHOLE. */
#define HP_REAL(T, N, F, WHOLE) \
    HP_INLINE T hp_maximum_##N(T a, T b) { return (a > b) | (a != a) ? a : b; } \
    HP_INLINE T hp_minimum_##N(T a, T b) { return (a < b) | (a != a) ? a : b; } \
    HP_INLINE T hp_fmax_##N(T a, T b) { return (a > b) | (b != b) ? a : b; } \
    HP_INLINE T hp_fmin_##N(T a, T b) { return (a < b) | (b != b) ? a : b; } \
    HP_INLINE T hp_select_##N(_Bool which, T a, T b) { return which ? a : b; } \
    HP_INLINE T hp_fmod_##N(T a, T b) /* The library's divides bit by bit. This is exact too. */ \
    { \
        T x = __builtin_fabs##F(a), y = __builtin_fabs##F(b), q = __builtin_trunc##F(x / y); \
        if (__builtin_expect(!(q < WHOLE && y < __builtin_inf()), 0)) return __builtin_fmod##F(a, b); \
        T r = __builtin_fma##F(-q, y, x); \
        return __builtin_copysign##F(r < 0 ? r + y : r, a); \
    } \
    HP_INLINE T hp_remainder_##N(T a, T b) \
    { \
        T r = hp_fmod_##N(a, b); \
        return b == 0 ? r : r == 0 ? __builtin_copysign##F(0, b) : (r < 0) != (b < 0) ? r + b : r; \
    } \
    HP_INLINE T hp_floor_divide_##N(T a, T b) \
    { \
        T r = hp_fmod_##N(a, b), q = (a - r) / b - (r != 0 && (r < 0) != (b < 0)); \
        T whole = __builtin_floor##F(q); \
        return b == 0 ? a / b : q == 0 ? __builtin_copysign##F(0, a / b) : q - whole > 0.5 ? whole + 1 : whole; \
    } \
    HP_INLINE T hp_square_##N(T a) { return hp_unfused(a * a); } \
    HP_INLINE T hp_whole_power_##N(T a, int n) /* for a constant n; `low` keeps what `high` has rounded off */ \
    { \
        T high = a, low = 0; \
        _Pragma("GCC unroll 8") for (int bit = 30 - __builtin_clz(n); bit >= 0; --bit) { \
            T square = high * high, product = square * a; \
            low = __builtin_fma##F(high + high, low, __builtin_fma##F(high, high, -square)); \
            low = n >> bit & 1 ? __builtin_fma##F(low, a, __builtin_fma##F(square, a, -product)) : low; \
            high = n >> bit & 1 ? product : square; \
        } \
        return n > 3 && __builtin_fabs##F(low) < __builtin_fabs##F(high) ? high + low : high; \
    } \
    HP_INLINE T hp_half_power_##N(T a, int n) /* to the power n + 1/2; pow takes -inf and -0 as positive */ \
    { \
        T x = a == -__builtin_inf() ? -a : a + 0, root = __builtin_sqrt##F(x); \
        return n ? hp_whole_power_##N(x, n) * root : root; \
    } \
    HP_INLINE T hp_short_cut_##N(T a, T b, T power) /* what NumPy makes of an exponent that is a single number */ \
    { return b == 2 ? a * a : (b == 0.5) & (a <= 0) ? (a == 0 ? a : __builtin_nan##F("")) : power; } \
    HP_INLINE T hp_absolute_##N(T a) { return __builtin_fabs##F(a); } \
    HP_INLINE T hp_sign_##N(T a) { return __builtin_fabs##F(a) > 0 ? __builtin_copysign##F(1, a) : a + 0; } \
    HP_INLINE T hp_cube_root_##N(T a, T root) /* Programs truncate roots, so those of cubes must be whole. */ \
    { T n = __builtin_rint##F(root); return n * n * n == a ? n : root; } \
    HP_INLINE T hp_radicand_##N(T a) { return a < 0 ? __builtin_nan##F("") : a; } \
    HP_INLINE T hp_least_square_##N(T root) /* whose own root is no less. At most three numbers share a root. */ \
    { \
        T s = root <= 0 ? 0 : __builtin_nextafter##F(root * root, __builtin_inf()); \
        for (T less; s > 0 && __builtin_sqrt##F(less = __builtin_nextafter##F(s, 0)) >= root;) s = less; \
        return s; \
    } \
    HP_INLINE T hp_greatest_square_##N(T root) /* whose own root is no greater */ \
    { \
        T huge = __builtin_inf(), next = __builtin_nextafter##F(root, huge); \
        return root == huge ? huge : __builtin_nextafter##F(hp_least_square_##N(next), -huge); \
    } \
    HP_INLINE T hp_heaviside_##N(T a, T b) { return a > 0 ? 1 : a < 0 ? 0 : a == 0 ? b : a; } \
    HP_LANEWISE T hp_logaddexp_##N(T a, T b, T excess) /* Where the sum cancels, it takes NumPy's own roundings. */ \
    { \
        T larger = a > b ? a : b; \
        if (a == b) return a + (T)0.6931471805599453; \
        if (!(__builtin_fabs##F(larger + excess) < excess)) return larger + excess; \
        return larger + __builtin_log1p##F(__builtin_exp##F(-__builtin_fabs##F(a - b))); \
    }

#ifdef __FP_FAST_FMA
#define HP_FMA(F, a, b, c) __builtin_fma##F(a, b, c)
#else
#define HP_FMA(F, a, b, c) ((a) * (b) + (c))
#endif

/* Chebyshev fits of (exp(r) - 1 - r) / r^2 for |r| <= log(2) / 2, and of (2 atanh(s) / s - 2) / s^2 in s^2 <= 0.0295. */
static const float hp_exp_terms_float32[] = {0.5, 0.16666576, 0.041666552, 0.008363233, 0.001392625};
static const float hp_log_terms_float32[] = {0.66666687, 0.3998876, 0.29580986};
static const double hp_exp_terms_float64[] = {
    0.5000000000000001, 0.16666666666666669, 0.041666666666623824, 0.008333333333330039, 0.0013888888917367081,
    0.00019841269863171557, 2.4801521057868204e-05, 2.7557268276905696e-06, 2.7620201591031547e-07, 2.5100472505694996e-08};
static const double hp_log_terms_float64[] = {
    0.666666666666667, 0.3999999999989889, 0.28571428626253836, 0.22222211089379496, 0.1818289243253687,
    0.15331611722055008, 0.14617807153417325};
#define HP_SERIES(N, name, x) hp_series_##N(hp_##name##_terms_##N, sizeof hp_##name##_terms_##N / sizeof(x), x)

/* exp and log to about 1 ulp, by series. libmvec's stray further, and a call would spill every vector register.
   U has the bits of T: MANTISSA of them, after an exponent with BIAS. HIGH + LOW is log(2), and HIGH is
   short, so that its multiples are exact. Adding `shift` leaves the nearest integer in the low bits. */
#define HP_EXP_LOG(T, N, F, U, MANTISSA, BIAS, HIGH, LOW) \
    HP_INLINE T hp_series_##N(const T *terms, int count, T x) /* Even and odd terms are summed side by side. */ \
    { \
        T square = x * x, sums[2] = {0}; \
        _Pragma("GCC unroll 16") for (int n = count - 1; n >= 0; --n) \
            sums[n % 2] = n + 2 < count ? HP_FMA(F, sums[n % 2], square, terms[n]) : terms[n]; \
        return HP_FMA(F, sums[1], x, sums[0]); \
    } \
    HP_INLINE U hp_bits_##N(T x) { U u; __builtin_memcpy(&u, &x, sizeof u); return u; } \
    HP_INLINE T hp_from_bits_##N(U u) { T x; __builtin_memcpy(&x, &u, sizeof x); return x; } \
    HP_INLINE T hp_blend_##N(int which, T a, T b) /* GCC copies what follows a branch, and may not vectorize that */ \
    { U mask = -(U)which; return hp_from_bits_##N((hp_bits_##N(a) & mask) | (hp_bits_##N(b) & ~mask)); } \
    HP_INLINE T hp_exp_##N(T a) \
    { \
        const T far = BIAS, shift = 3 * (T)((U)1 << (MANTISSA - 1)) + 2 * BIAS; \
        T x = __builtin_fabs##F(a) > far ? __builtin_copysign##F(far, a) : a; \
        T shifted = HP_FMA(F, x, (T)1.4426950408889634, shift), k = shifted - shift; \
        T r = HP_FMA(F, k, -LOW, HP_FMA(F, k, -HIGH, x)), sum = 1 + HP_FMA(F, r * r, HP_SERIES(N, exp, r), r); \
        U both = hp_bits_##N(shifted), half = both >> 1; /* 2^k in two factors, since it may be out of range */ \
        return sum * hp_from_bits_##N(half << MANTISSA) * hp_from_bits_##N((both - half) << MANTISSA); \
    } \
    HP_INLINE T hp_logarithm_##N(T a, int decimal) /* a = 2^k (1 + f), and log(1 + f) = 2 atanh(s) */ \
    { \
        const T whole = (U)1 << MANTISSA, root = 0.7071067811865476, huge = __builtin_inf(); \
        int subnormal = a < hp_from_bits_##N((U)1 << MANTISSA); \
        U bits = hp_bits_##N(hp_blend_##N(subnormal, a * whole, a)) + (hp_bits_##N(1) - hp_bits_##N(root)); \
        T k = hp_from_bits_##N(bits >> MANTISSA | hp_bits_##N(whole)) - (whole + BIAS) - hp_blend_##N(subnormal, MANTISSA, 0); \
        T f = hp_from_bits_##N((bits & (((U)1 << MANTISSA) - 1)) + hp_bits_##N(root)) - 1; \
        T s = f / (2 + f), z = s * s, half_square = f * f / 2, sum = HP_SERIES(N, log, z); \
        T rest = HP_FMA(F, s, HP_FMA(F, sum, z, half_square), decimal ? 0 : k * LOW) - half_square; \
        T tail = HP_FMA(F, rest + f, (T)0.4342944819032518, k * (T)4.605038981195214e-06); \
        T y = decimal ? HP_FMA(F, k, (T)0.301025390625, tail) : HP_FMA(F, k, HIGH, rest + f); \
        T special = hp_blend_##N(a == 0, -huge, hp_blend_##N(a == huge, huge, __builtin_nan(""))); \
        return hp_blend_##N((a > 0) & (a < huge), y, special); \
    } \
    HP_INLINE T hp_log_##N(T a) { return hp_logarithm_##N(a, 0); } \
    HP_INLINE T hp_log10_##N(T a) { return hp_logarithm_##N(a, 1); } /* Unlike libmvec's, whole at powers of 10. */

/* Integers I that are ordered as the floats are, with every NaN at one end. Both ends turn back into NaN. */
#define HP_RANK(T, N, I, M, MIN, MAX) \
    HP_INLINE I hp_mirrored_##M(I k) { return k < 0 ? k ^ MAX : k; } \
    HP_INLINE I hp_rank_nan_first_##N(T a) { I k = hp_mirrored_##M(hp_bits_##N(a)); return a != a ? MIN : k; } \
    HP_INLINE I hp_rank_nan_last_##N(T a) { I k = hp_mirrored_##M(hp_bits_##N(a)); return a != a ? MAX : k; } \
    HP_INLINE I hp_rank_magnitude_##N(T a) { return hp_bits_##N(a); } /* With no sign, NaN is last anyway. */ \
    HP_INLINE T hp_unrank_##M(I k) { return hp_from_bits_##N(hp_mirrored_##M(k)); }

/* Squares stay in range if numbers beyond FAR or below 1 / FAR are first scaled by its square. */
#define HP_COMPLEX(T, N, R, M, F, FAR) \
    HP_INLINE T hp_complex_##N(R x, R y) { T z; __real__ z = x; __imag__ z = y; return z; } \
    HP_INLINE T hp_select_##N(_Bool which, T a, T b) \
    { return hp_complex_##N(which ? __real__ a : __real__ b, which ? __imag__ a : __imag__ b); } \
    HP_INLINE T hp_multiply_##N(T a, T b) \
    { \
        R x = __real__ a, y = __imag__ a, u = __real__ b, v = __imag__ b; \
        return hp_complex_##N(x * u - y * v, x * v + y * u); \
    } \
    HP_INLINE T hp_square_##N(T a) { return hp_multiply_##N(a, a); } \
    HP_INLINE T hp_divide_##N(T a, T b) /* Smith's method, which keeps the denominator in range */ \
    { \
        R x = __real__ a, y = __imag__ a, u = __real__ b, v = __imag__ b; \
        int is_real = __builtin_constant_p(v) && v == 0, flat = is_real || __builtin_fabs##F(u) >= __builtin_fabs##F(v); \
        int zero = (u == 0) & (v == 0); /* GCC cannot vectorize a `?:` on such a truth if the loop leaves it alone. */ \
        R large = hp_blend_##M(flat, u, v), small = hp_blend_##M(flat, v, u); \
        R ratio = is_real ? v * __builtin_copysign##F(1, u) : small / large; \
        R scale = hp_blend_##M(zero, __builtin_inf##F(), 1 / (large + small * ratio)); \
        R real = hp_blend_##M(flat, x + y * ratio, x * ratio + y), imag = hp_blend_##M(flat, y - x * ratio, y * ratio - x); \
        return hp_complex_##N(hp_blend_##M(zero, x, real) * scale, hp_blend_##M(zero, y, imag) * scale); \
    } \
    HP_INLINE T hp_reciprocal_##N(T a) \
    { \
        R u = __real__ a, v = __imag__ a; \
        int flat = __builtin_fabs##F(u) >= __builtin_fabs##F(v); \
        R large = hp_blend_##M(flat, u, v), small = hp_blend_##M(flat, v, u), ratio = small / large; \
        R size = large + small * ratio; \
        return hp_complex_##N(hp_blend_##M(flat, 1, ratio) / size, -hp_blend_##M(flat, ratio, 1) / size); \
    } \
    HP_INLINE R hp_absolute_##N(T a) /* scaled like hypot, but inline, so that loops vectorize */ \
    { \
        R x = __builtin_fabs##F(__real__ a), y = __builtin_fabs##F(__imag__ a), huge = __builtin_inf(); \
        R size = x + y, up = FAR * FAR, down = 1 / up; \
        R scale = size > FAR ? down : size < 1 / FAR ? up : 1, back = size > FAR ? up : size < 1 / FAR ? down : 1; \
        R root = __builtin_sqrt##F((x * scale) * (x * scale) + (y * scale) * (y * scale)) * back; \
        return (x == huge) | (y == huge) ? huge : root; \
    } \
    HP_INLINE R hp_scale_##N(R size) { return size > FAR ? 1 / (FAR * FAR) : size < 1 / FAR ? FAR * FAR : 1; } \
    HP_INLINE R hp_sum_of_squares_##N(T a, R scale) \
    { R x = __real__ a * scale, y = __imag__ a * scale; return x * x + y * y; } \
    HP_INLINE R hp_squared_modulus_##N(T a, R scale) \
    { \
        R sum = hp_sum_of_squares_##N(a, scale), huge = __builtin_inf(); \
        return (__builtin_fabs##F(__real__ a) == huge) | (__builtin_fabs##F(__imag__ a) == huge) ? huge : sum; \
    } \
    HP_INLINE T hp_polar_##N(R r, R angle, R c, R s) /* A step back onto the unit circle mends most of libmvec's error. */ \
    { \
        R large = c * c > s * s ? c : s, small = c * c > s * s ? s : c; \
        R excess = ((large - 1) * (large + 1) + small * small) / 2; \
        return hp_complex_##N(r * (c - c * excess), angle == 0 ? angle : r * (s - s * excess)); \
    } \
    HP_INLINE T hp_root_##N(T a) \
    { \
        R x = __real__ a, y = __imag__ a, huge = __builtin_inf(), size = __builtin_fabs##F(x) + __builtin_fabs##F(y); \
        R scale = hp_scale_##N(size), back = size > FAR ? FAR : size < 1 / FAR ? 1 / FAR : 1; \
        R modulus = __builtin_sqrt##F(hp_sum_of_squares_##N(a, scale)); \
        R large = __builtin_sqrt##F((__builtin_fabs##F(x * scale) + modulus) / 2) * back; \
        large = (__builtin_fabs##F(x) == huge) | (__builtin_fabs##F(y) == huge) ? huge : large; \
        R small = __builtin_fabs##F(y) == huge ? huge : size == 0 ? 0 : __builtin_fabs##F(y) / (2 * large); \
        return hp_complex_##N(x < 0 ? small : large, __builtin_copysign##F(x < 0 ? large : small, y)); \
    } \
    HP_INLINE T hp_power_##N(T a, T b) \
    { \
        R n = __real__ b; \
        if (a == 0 && b != 0) return n > 0 ? 0 : hp_complex_##N(__builtin_nan(""), __builtin_nan("")); \
        if (__imag__ b != 0 || !(n > -100 && n < 100) || n != (int)n) return __builtin_cpow##F(a, b); \
        T r = 1; \
        for (int k = n < 0 ? -n : n; k; k >>= 1, a = hp_multiply_##N(a, a)) \
            if (k & 1) r = r == 1 ? a : hp_multiply_##N(r, a); \
        return n < 0 ? hp_divide_##N(1, r) : r; \
    }

HP_INTEGER(int8_t, int8) HP_INTEGER(int16_t, int16) HP_INTEGER(int32_t, int32) HP_INTEGER(int64_t, int64)
HP_INTEGER(uint8_t, uint8) HP_INTEGER(uint16_t, uint16) HP_INTEGER(uint32_t, uint32) HP_INTEGER(uint64_t, uint64)
HP_REAL(float, float32, f, 0x1p24f) HP_REAL(double, float64, , 0x1p53)
HP_EXP_LOG(float, float32, f, uint32_t, 23, 127, 0x1.62e4p-1f, 0x1.7f7d1cp-20f)
HP_EXP_LOG(double, float64, , uint64_t, 52, 1023, 0x1.62e42feep-1, 0x1.a39ef35793c76p-33)
HP_RANK(float, float32, int32_t, int32, INT32_MIN, INT32_MAX)
HP_RANK(double, float64, int64_t, int64, INT64_MIN, INT64_MAX)
HP_COMPLEX(float _Complex, complex64, float, float32, f, 0x1p48f)
HP_COMPLEX(double _Complex, complex128, double, float64, , 0x1p400)

/* In vectors, GCC would drop a conversion to single precision and back, unless something comes between. */
HP_INLINE float hp_single_float32(double x)
{
#if __GNUC__ < 14 && !defined __clang__
    return __builtin_copysignf((float)x + 0, (float)x);
#else
    return (float)x;
#endif
}

HP_INLINE float _Complex hp_single_complex64(double _Complex z)
{ return hp_complex_complex64(hp_single_float32(__real__ z), hp_single_float32(__imag__ z)); }

/* NumPy wraps a negative number on its way to an unsigned type; C leaves that undefined. */
HP_INLINE uint64_t hp_unsigned(double x) { return x < 0 ? (uint64_t)(int64_t)x : (uint64_t)x; }

/* x86 before AVX-512 has no vector instruction for this. The two halves are exact, so their sum rounds once. */
HP_INLINE double hp_lane_float64(int64_t x)
{
#if defined __AVX2__ && !defined __AVX512DQ__
    uint64_t biased = (uint64_t)x ^ (uint64_t)1 << 63;
    double high = hp_from_bits_float64(hp_bits_float64(0x1p84) | biased >> 32) - (0x1p84 + 0x1p63 + 0x1p52);
    return high + hp_from_bits_float64(hp_bits_float64(0x1p52) | (biased & 0xffffffff));
#else
    return x;
#endif
}

/* Nor for this. What does not fit gives the least integer, as x86's own instruction does. */
HP_INLINE int64_t hp_lane_int64(double x)
{
#if defined __AVX2__ && !defined __AVX512DQ__
    double whole = __builtin_trunc(x), high = __builtin_floor(whole * 0x1p-32), low = whole - high * 0x1p32;
    uint64_t both = hp_bits_float64(high + 0x1.8p52) << 32 | (hp_bits_float64(low + 0x1p52) & 0xffffffff);
    return __builtin_fabs(x) < 0x1p63 ? (int64_t)both : INT64_MIN;
#else
    return x;
#endif
}

/* Python's max and min keep the first operand unless the second beats it. */
#define hp_greatest(T, a, b) ({ T hp_a = (a), hp_b = (b); hp_b > hp_a ? hp_b : hp_a; })
#define hp_least(T, a, b) ({ T hp_a = (a), hp_b = (b); hp_b < hp_a ? hp_b : hp_a; })

/* A Python int that leaves 64 bits, or a subscript out of range, sets `failed` and yields something harmless. */
HP_INLINE int64_t hp_checked_add(int64_t a, int64_t b, int64_t *failed) /* The builtin does not vectorize. */
{ int64_t r = a + b; *failed |= (uint64_t)((a ^ r) & (b ^ r)) >> 63; return r; }
HP_INLINE int64_t hp_checked_subtract(int64_t a, int64_t b, int64_t *failed)
{ int64_t r = a - b; *failed |= (uint64_t)((a ^ b) & (a ^ r)) >> 63; return r; }
HP_INLINE int64_t hp_checked_multiply(int64_t a, int64_t b, int64_t *failed)
{ int64_t r; *failed |= __builtin_mul_overflow(a, b, &r); return r; }

/* Products that are reduced at once get 128 bits. Dividing those is slow, and seldom needed. */
__extension__ typedef __int128 hp_wide;
#define HP_CHECKED_WIDE(name, builtin) \
    HP_INLINE hp_wide hp_checked_wide_##name(hp_wide a, hp_wide b, int64_t *failed) \
    { hp_wide r; *failed |= builtin(a, b, &r); return r; }
HP_CHECKED_WIDE(add, __builtin_add_overflow)
HP_CHECKED_WIDE(multiply, __builtin_mul_overflow)

HP_INLINE int64_t hp_checked_narrow(hp_wide a, int64_t *failed)
{
    *failed |= a != (int64_t)a;
    return a;
}

HP_INLINE hp_wide hp_wide_remainder(hp_wide a, hp_wide b)
{
    if (a == (int64_t)a && b == (int64_t)b) return hp_remainder_int64(a, b);
    hp_wide r = b == 0 || b == -1 ? 0 : a % b;
    return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}

HP_INLINE hp_wide hp_wide_floor_divide(hp_wide a, hp_wide b)
{
    if (a == (int64_t)a && b == (int64_t)b && b != -1) return hp_floor_divide_int64(a, b);
    return b == 0 ? 0 : b == -1 ? -a : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

HP_INLINE hp_wide hp_wide_right_shift(hp_wide a, hp_wide b) { return a >> (b < 0 ? 0 : b < 127 ? b : 127); }
HP_INLINE hp_wide hp_wide_bitwise_and(hp_wide a, hp_wide b) { return a & b; }

/* A number with the sign of i - x, exactly, or NaN. */
HP_INLINE double hp_excess(int64_t i, double x)
{
    double near = i;
    return near != x ? near - x : x >= 0x1p63 ? -1 : i - (int64_t)x;
}

HP_INLINE int64_t hp_checked_power(int64_t a, int64_t b, int64_t *failed)
{
    int64_t r = 1;
    for (; b > 0; b >>= 1) {
        if (b & 1) r = hp_checked_multiply(r, a, failed);
        if (b > 1) a = hp_checked_multiply(a, a, failed);
    }
    return r;
}

/* A power that becomes a float at once, as in 1 / 2**k, may be as large as a float. */
HP_INLINE double hp_checked_real_power(int64_t a, int64_t b, int64_t *failed)
{
    int64_t is_wide = 0;
    const int64_t whole = hp_checked_power(a, b, &is_wide);
    const double real = is_wide ? __builtin_pow(a, b) : whole;
    *failed |= !__builtin_isfinite(real);
    return real;
}

HP_INLINE int64_t hp_checked_left_shift(int64_t a, int64_t b, int64_t *failed)
{
    int64_t r = hp_left_shift_int64(a, b);
    *failed |= hp_right_shift_int64(r, b) != a;
    return r;
}

HP_INLINE int64_t hp_checked_truncate(double x, int64_t *failed)
{
    int64_t fits = x >= -0x1p63 && x < 0x1p63;
    *failed |= !fits && x == x;
    return fits ? x : 0;
}

HP_INLINE int64_t hp_checked_lane_truncate(double x, int64_t *failed)
{
    int64_t fits = (x >= -0x1p63) & (x < 0x1p63);
    *failed |= !fits & (x == x);
    return hp_lane_int64(fits ? x : 0);
}

HP_INLINE double hp_checked_finite(double x, int64_t *failed)
{
    *failed |= !__builtin_isfinite(x);
    return x;
}

/* Hides a value from the C compiler, which would put its own arithmetic in place of the C library's. */
HP_INLINE double hp_opaque(double x)
{
    volatile double hidden = x;
    return hidden;
}

HP_INLINE int64_t hp_checked_signed(uint64_t a, int64_t *failed)
{
    *failed |= a >> 63;
    return a;
}

HP_INLINE int64_t hp_checked_lane(int64_t i, int64_t n, int64_t *failed)
{
    i += i < 0 ? n : 0;
    *failed |= (uint64_t)i >= (uint64_t)n;
    return (uint64_t)i < (uint64_t)n ? i : 0;
}
HP_INLINE int64_t hp_checked_index(int64_t i, int64_t n, int64_t *failed)
{
    return __builtin_expect((uint64_t)i < (uint64_t)n, 1) ? i : hp_checked_lane(i, n, failed);
}

/* A pointer that GCC cannot take apart again. Clang has no `ivdep`, and must see where it comes from. Early
   versions of GCC might forget that it is based on a `restrict` one. */
HP_INLINE void *hp_row(const void *start)
{
#if __GNUC__ >= 11 && !defined __clang__
    __asm__("" : "+r"(start));
#endif
    return (void *)start;
}

/* Keeps the loop around it from vectors, which GCC would get wrong (see hazards.py). */
HP_INLINE void hp_no_vectors(void)
{
#if __GNUC__ < 14 && !defined __clang__
    __asm__ volatile("");
#endif
}

/* Where a long loop, which starts at `element`, reaches a cache line; `stop` if that gains nothing. */
#define hp_line_start(element, start, stop) \
    hp_after_lead((-(uintptr_t)&(element) & 63) / sizeof(element), 12 * 64 / sizeof(element), start, stop)
HP_INLINE int64_t hp_after_lead(int64_t lead, int64_t shortest, int64_t start, int64_t stop)
{
    return lead && stop - start >= shortest ? start + lead : stop;
}

/* Python's %, quick where it wraps at most once. */
HP_INLINE int64_t hp_wrap(int64_t i, int64_t n)
{
    int64_t r = i < 0 ? i + n : i >= n ? i - n : i;
    return __builtin_expect(r >= 0 && r < n, 1) ? r : hp_remainder_int64(i, n);
}

#define HP_DIVISIONS(T, N, remainder) \
    HP_LANEWISE T hp_lanewise_remainder_##N(T a, T b) { return remainder(a, b); } \
    HP_LANEWISE T hp_lanewise_floor_divide_##N(T a, T b) { return hp_floor_divide_##N(a, b); } \
    HP_LANEWISE T hp_lanewise_fmod_##N(T a, T b) { return hp_fmod_##N(a, b); }
HP_DIVISIONS(int64_t, int64, hp_wrap)
HP_DIVISIONS(float, float32, hp_remainder_float32) HP_DIVISIONS(double, float64, hp_remainder_float64)

/* Replace up to 256 truth values by the places of those that hold, four at a time, and count these. */
static __attribute__((noinline, unused)) int64_t hp_list_true(uint8_t *flags, int64_t n)
{
    static const uint8_t places[16][4] = {
        {0}, {0}, {1}, {0, 1}, {2}, {0, 2}, {1, 2}, {0, 1, 2},
        {3}, {0, 3}, {1, 3}, {0, 1, 3}, {2, 3}, {0, 2, 3}, {1, 2, 3}, {0, 1, 2, 3}};
    int64_t count = 0;
    uint64_t any = 0, eight;
    for (int64_t k = n; k % 8; ++k)
        flags[k] = 0;
    for (int64_t k = 0; k < n; k += 8) {
        __builtin_memcpy(&eight, flags + k, 8);
        any |= eight;
    }
    if (!any) return 0;
    for (int64_t k = 0; k < n; k += 4) {
        const uint8_t *at = flags + k;
        uint32_t four = at[0] | at[1] << 8 | at[2] << 16 | (uint32_t)at[3] << 24, listed;
        __builtin_memcpy(&listed, places[four * 0x10204080 >> 28], 4);
        listed += k * 0x01010101;
        __builtin_memcpy(flags + count, &listed, 4);
        count += four * 0x01010101 >> 24;
    }
    return count;
}

/* Memory for an array that is private to one iteration: kept, and grown, until the kernel returns. */
typedef struct { void *start; int64_t bytes; } hp_local;
void *aligned_alloc(__SIZE_TYPE__, __SIZE_TYPE__); /* stdlib.h would claim names that kernels may use */

HP_INLINE void *hp_reserve(hp_local *local, uint64_t count, int64_t size)
{
    if (count > (uint64_t)(INT64_MAX / 2 / size)) return 0;
    int64_t bytes = (int64_t)count * size;
    if (bytes > local->bytes || !local->start) {
        __builtin_free(local->start);
        local->bytes = (bytes + bytes / 8 + 127) / 64 * 64;
        local->start = aligned_alloc(64, local->bytes);
    }
    return local->start;
}
