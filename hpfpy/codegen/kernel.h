/* NumPy's and Python's arithmetic, where C's differs. */
#define HP_INLINE static inline __attribute__((always_inline, unused))

#define HP_INTEGER(T, N) \
    HP_INLINE T hp_maximum_##N(T a, T b) { return a > b ? a : b; } \
    HP_INLINE T hp_minimum_##N(T a, T b) { return a < b ? a : b; } \
    HP_INLINE T hp_floor_divide_##N(T a, T b) \
    { return b == 0 ? 0 : b < 0 && b == (T)-1 ? -a : a / b - (a % b != 0 && (a < 0) != (b < 0)); } \
    HP_INLINE T hp_fmod_##N(T a, T b) { return b == 0 || (b < 0 && b == (T)-1) ? 0 : a % b; } \
    HP_INLINE T hp_remainder_##N(T a, T b) \
    { T r = hp_fmod_##N(a, b); return r != 0 && (r < 0) != (b < 0) ? r + b : r; } \
    HP_INLINE T hp_power_##N(T a, T b) \
    { T r = 1; for (; b > 0; b >>= 1, a *= a) if (b & 1) r *= a; return r; } \
    HP_INLINE T hp_left_shift_##N(T a, T b) { return (uint64_t)b < 8 * sizeof a ? (uint64_t)a << b : 0; } \
    HP_INLINE T hp_right_shift_##N(T a, T b) { return (uint64_t)b < 8 * sizeof a ? a >> b : -(a < 0); } \
    HP_INLINE T hp_absolute_##N(T a) { return a < 0 ? -a : a; } \
    HP_INLINE T hp_sign_##N(T a) { return (a > 0) - (a < 0); } \
    HP_INLINE T hp_gcd_##N(T a, T b) \
    { while (b) { T r = hp_fmod_##N(a, b); a = b; b = r; } return hp_absolute_##N(a); } \
    HP_INLINE T hp_lcm_##N(T a, T b) \
    { T g = hp_gcd_##N(a, b); return g ? hp_absolute_##N(a) / g * hp_absolute_##N(b) : 0; }

/* F is the suffix of the C library's functions for the type. */
#define HP_REAL(T, N, F) \
    HP_INLINE T hp_maximum_##N(T a, T b) { return a > b || a != a ? a : b; } \
    HP_INLINE T hp_minimum_##N(T a, T b) { return a < b || a != a ? a : b; } \
    HP_INLINE T hp_fmax_##N(T a, T b) { return a > b || b != b ? a : b; } \
    HP_INLINE T hp_fmin_##N(T a, T b) { return a < b || b != b ? a : b; } \
    HP_INLINE T hp_fmod_##N(T a, T b) { return __builtin_fmod##F(a, b); } \
    HP_INLINE T hp_remainder_##N(T a, T b) \
    { \
        T r = __builtin_fmod##F(a, b); \
        return b == 0 ? r : r == 0 ? __builtin_copysign##F(0, b) : (r < 0) != (b < 0) ? r + b : r; \
    } \
    HP_INLINE T hp_floor_divide_##N(T a, T b) \
    { \
        T r = __builtin_fmod##F(a, b), q = (a - r) / b - (r != 0 && (r < 0) != (b < 0)); \
        T whole = __builtin_floor##F(q); \
        return b == 0 ? a / b : q == 0 ? __builtin_copysign##F(0, a / b) : q - whole > 0.5 ? whole + 1 : whole; \
    } \
    HP_INLINE T hp_absolute_##N(T a) { return __builtin_fabs##F(a); } \
    HP_INLINE T hp_sign_##N(T a) { return a > 0 ? 1 : a < 0 ? -1 : a == 0 ? 0 : a; } \
    HP_INLINE T hp_heaviside_##N(T a, T b) { return a > 0 ? 1 : a < 0 ? 0 : a == 0 ? b : a; } \
    HP_INLINE T hp_logaddexp_##N(T a, T b) \
    { \
        T gap = -__builtin_fabs##F(a - b); \
        return a == b ? a + (T)0.6931471805599453 : (a > b ? a : b) + __builtin_log1p##F(__builtin_exp##F(gap)); \
    }

#define HP_COMPLEX(T, N, R, F) \
    HP_INLINE T hp_complex_##N(R x, R y) { T z; __real__ z = x; __imag__ z = y; return z; } \
    HP_INLINE T hp_multiply_##N(T a, T b) \
    { \
        R x = __real__ a, y = __imag__ a, u = __real__ b, v = __imag__ b; \
        return hp_complex_##N(x * u - y * v, x * v + y * u); \
    } \
    HP_INLINE T hp_divide_##N(T a, T b) /* Smith's method, which keeps the denominator in range */ \
    { \
        R x = __real__ a, y = __imag__ a, u = __real__ b, v = __imag__ b; \
        if (u == 0 && v == 0) \
            return hp_complex_##N(x / (R)0, y / (R)0); \
        if (__builtin_fabs##F(u) >= __builtin_fabs##F(v)) { \
            R ratio = v / u, scale = 1 / (u + v * ratio); \
            return hp_complex_##N((x + y * ratio) * scale, (y - x * ratio) * scale); \
        } \
        R ratio = u / v, scale = 1 / (v + u * ratio); \
        return hp_complex_##N((x * ratio + y) * scale, (y * ratio - x) * scale); \
    } \
    HP_INLINE R hp_absolute_##N(T a) /* scaled like hypot, but inline, so that loops vectorize */ \
    { \
        R x = __builtin_fabs##F(__real__ a), y = __builtin_fabs##F(__imag__ a), huge = __builtin_inf(); \
        R large = x > y ? x : y, small = x > y ? y : x, ratio = small == 0 ? 0 : small / large; \
        return x == huge || y == huge ? huge : large * __builtin_sqrt##F(1 + ratio * ratio); \
    } \
    HP_INLINE T hp_power_##N(T a, T b) \
    { \
        R n = __real__ b; \
        if (__imag__ b != 0 || !(n > -100 && n < 100) || n != (int)n) \
            return a == 0 && n > 0 ? 0 : __builtin_cpow##F(a, b); \
        T r = 1; \
        for (int k = n < 0 ? -n : n; k; k >>= 1, a = hp_multiply_##N(a, a)) \
            if (k & 1) r = r == 1 ? a : hp_multiply_##N(r, a); \
        return n < 0 ? hp_divide_##N(1, r) : r; \
    }

HP_INTEGER(int8_t, int8) HP_INTEGER(int16_t, int16) HP_INTEGER(int32_t, int32) HP_INTEGER(int64_t, int64)
HP_INTEGER(uint8_t, uint8) HP_INTEGER(uint16_t, uint16) HP_INTEGER(uint32_t, uint32) HP_INTEGER(uint64_t, uint64)
HP_REAL(float, float32, f) HP_REAL(double, float64, )
HP_COMPLEX(float _Complex, complex64, float, f) HP_COMPLEX(double _Complex, complex128, double, )

/* Python's max and min keep the first operand unless the second beats it. */
#define hp_greatest(T, a, b) ({ T hp_a = (a), hp_b = (b); hp_b > hp_a ? hp_b : hp_a; })
#define hp_least(T, a, b) ({ T hp_a = (a), hp_b = (b); hp_b < hp_a ? hp_b : hp_a; })

/* A Python int that leaves 64 bits, or a subscript out of range, sets `failed` and yields something harmless. */
#define HP_CHECKED(name, builtin) \
    HP_INLINE int64_t hp_checked_##name(int64_t a, int64_t b, int64_t *failed) \
    { int64_t r; *failed |= builtin(a, b, &r); return r; }
HP_CHECKED(add, __builtin_add_overflow)
HP_CHECKED(subtract, __builtin_sub_overflow)
HP_CHECKED(multiply, __builtin_mul_overflow)

HP_INLINE int64_t hp_checked_power(int64_t a, int64_t b, int64_t *failed)
{
    int64_t r = 1;
    for (; b > 0; b >>= 1) {
        if (b & 1) r = hp_checked_multiply(r, a, failed);
        if (b > 1) a = hp_checked_multiply(a, a, failed);
    }
    return r;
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

HP_INLINE int64_t hp_checked_index(int64_t i, int64_t n, int64_t *failed)
{
    i += i < 0 ? n : 0;
    *failed |= (uint64_t)i >= (uint64_t)n;
    return (uint64_t)i < (uint64_t)n ? i : 0;
}

/* Python's %, quick where it wraps at most once. */
HP_INLINE int64_t hp_wrap(int64_t i, int64_t n)
{
    int64_t r = i < 0 ? i + n : i >= n ? i - n : i;
    return __builtin_expect(r >= 0 && r < n, 1) ? r : hp_remainder_int64(i, n);
}

/* Memory for an array that is private to one iteration: kept, and grown, until the kernel returns. */
typedef struct { void *start; int64_t bytes; } hp_local;

HP_INLINE void *hp_reserve(hp_local *local, int64_t bytes)
{
    if (bytes > local->bytes || !local->start) {
        __builtin_free(local->start);
        local->bytes = (bytes + bytes / 8 + 127) / 64 * 64;
        local->start = __builtin_aligned_alloc(64, local->bytes);
    }
    return local->start;
}
