/* Fourier transforms of four lines at a time, one in each lane of a vector, in double precision.

   Lines are gathered into a workspace, transformed in place by decimation in frequency, and scattered from the
   places where that leaves them. So any strides serve, and the result may be the operand. Only the forward
   transform is here: the backward one conjugates what goes in and what comes out. See library/fourier.py. */
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"
#include "fourier.h"
#include "vectors.h"

#pragma GCC diagnostic ignored "-Wpsabi" /* No vector is passed to a function that is not inlined. */
HP_FUSED_FILE
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 4")

enum { LANES = 4, MAX_RADIX = 128, MAX_GROUPS = 4, ROWS_IN_TURN = 8, AHEAD = 24, CACHE_LINE = 64 };
enum { NEAR = 2080, KEPT_PLANS = 64, LONG_LINE = 1 << 16 };

typedef double reals __attribute__((vector_size(8 * LANES)));
typedef double pair __attribute__((vector_size(16), aligned(8), may_alias));
typedef struct { reals re, im; } lanes;

/* Compilers make poor code of the second spelling. */
#if defined __clang__ || __GNUC__ >= 12
#define PICK __builtin_shufflevector
#define HALF(a, k) __builtin_shufflevector(a, a, k, k + 1)
#else
#define LANE(a, b, k) (k < sizeof(a) / 8 ? (a)[k % (sizeof(a) / 8)] : (b)[k % (sizeof(a) / 8)])
#define PICK(a, b, i, j, k, l) ((reals){LANE(a, b, i), LANE(a, b, j), LANE(a, b, k), LANE(a, b, l)})
#define HALF(a, k) ((pair){a[k], a[k + 1]})
#endif

INLINE lanes plus(lanes a, lanes b) { return (lanes){a.re + b.re, a.im + b.im}; }
INLINE lanes minus(lanes a, lanes b) { return (lanes){a.re - b.re, a.im - b.im}; }
INLINE lanes plus_i(lanes a, lanes b) { return (lanes){a.re - b.im, a.im + b.re}; }
INLINE lanes minus_i(lanes a, lanes b) { return (lanes){a.re + b.im, a.im - b.re}; }
INLINE lanes conjugate(lanes a) { return (lanes){a.re, -a.im}; }
INLINE lanes scaled(lanes a, double by) { return (lanes){a.re * by, a.im * by}; }
#define TIMES(a, x, y) ((lanes){(a).re * (x) - (a).im * (y), (a).re * (y) + (a).im * (x)})
INLINE lanes turned(lanes a, const pair *by) { return TIMES(a, (*by)[0], (*by)[1]); }

/* Plans. `roots` are those of unity, of this `order`. Element k of a transform of `length` ends at `places[k]`. */

typedef struct { int64_t order, length, radices[64]; int32_t *places; pair roots[]; } plan;

/* Each is the product of two in extended precision, which is as exact as a sine and much quicker. */
static void find_roots(pair *roots, int64_t order)
{
    enum { BLOCK = 64 };
    const long double step = -6.283185307179586476925286766559L / order;
    long double near[BLOCK][2], re = 1, im = 0;
    for (int64_t k = 0; 2 * k <= order; ++k) {
        long double *rest = near[k % BLOCK];
        if (k < BLOCK)
            rest[0] = cosl(step * k), rest[1] = sinl(step * k);
        else if (k % BLOCK == 0)
            re = cosl(step * k), im = sinl(step * k);
        roots[k][0] = 4 * k == order ? 0 : re * rest[0] - im * rest[1];
        roots[k][1] = 2 * k == order ? 0 : re * rest[1] + im * rest[0];
        if (k)
            roots[order - k] = (pair){roots[k][0], -roots[k][1]};
    }
}

static plan *new_plan(int64_t order, int64_t length)
{
    plan *p = malloc(sizeof *p + order * sizeof(pair) + (length + 1) * sizeof(int32_t));
    if (!p)
        return 0;
    p->order = order, p->length = length, p->places = (int32_t *)(p->roots + order);
    find_roots(p->roots, order);
    p->places[0] = 0, p->places[length] = length;
    for (int64_t left = length, done = 1, *radix = p->radices; left > 1; done *= *radix++) {
        const int64_t odd = left >> __builtin_ctzll(left);
        for (*radix = odd > 1 ? 3 : left == 2 || left == 8 ? left : 4; odd > 1 && odd % *radix;)
            *radix += 2;
        left /= *radix;
        for (int64_t k = done; k < done * *radix; ++k)
            p->places[k] = p->places[k - done] + left;
    }
    return p;
}

/* The first plans are kept for good, so threads need no lock. A later one is also put in `own`, to be freed. */
static const plan *find_plan(int64_t order, int64_t length, plan **own)
{
    static _Atomic(plan *) kept[KEPT_PLANS];
    for (int k = 0; k < KEPT_PLANS; ++k) {
        plan *found = atomic_load(kept + k);
        if (!found && !*own && !(*own = new_plan(order, length)))
            return 0;
        if (!found && atomic_compare_exchange_strong(kept + k, &found, *own))
            found = *own, *own = 0;
        if (found->order == order && found->length == length)
            return found;
    }
    return *own ? *own : (*own = new_plan(order, length));
}

/* Butterflies, on elements `gap` apart. Output j is turned by root j * `turn`. */

INLINE void butterfly_4(lanes *x, int64_t gap, const pair *roots, int64_t turn)
{
    const lanes a = plus(x[0], x[2 * gap]), b = minus(x[0], x[2 * gap]);
    const lanes c = plus(x[gap], x[3 * gap]), d = minus(x[gap], x[3 * gap]);
    x[0] = plus(a, c);
    x[gap] = turn ? turned(minus_i(b, d), roots + turn) : minus_i(b, d);
    x[2 * gap] = turn ? turned(minus(a, c), roots + 2 * turn) : minus(a, c);
    x[3 * gap] = turn ? turned(plus_i(b, d), roots + 3 * turn) : plus_i(b, d);
}

INLINE void butterfly_8(lanes *x)
{
    const double half_root = 0.70710678118654752440;
    lanes y[8];
    UNROLLED for (int k = 0; k < 4; ++k)
        y[k] = plus(x[k], x[k + 4]), y[k + 4] = minus(x[k], x[k + 4]);
    y[5] = scaled(minus_i(y[5], y[5]), half_root), y[7] = scaled(plus_i(y[7], y[7]), -half_root);
    y[6] = (lanes){y[6].im, -y[6].re};
    butterfly_4(y, 1, 0, 0), butterfly_4(y + 4, 1, 0, 0);
    UNROLLED for (int k = 0; k < 4; ++k)
        x[2 * k] = y[k], x[2 * k + 1] = y[k + 4];
}

INLINE void butterfly_odd(int64_t radix, lanes *x, int64_t gap, const pair *own, const pair *roots, int64_t turn)
{
    lanes sums[MAX_RADIX / 2], differences[MAX_RADIX / 2], first = x[0], total = first;
    UNROLLED for (int64_t k = 1; 2 * k < radix; ++k) {
        sums[k] = plus(x[k * gap], x[(radix - k) * gap]), differences[k] = minus(x[k * gap], x[(radix - k) * gap]);
        total = plus(total, sums[k]);
    }
    x[0] = total;
    UNROLLED for (int64_t j = 1; 2 * j < radix; ++j) {
        lanes even = plus(first, scaled(sums[1], own[j][0])), odd = scaled(differences[1], own[j][1]);
        UNROLLED for (int64_t k = 2, at = j; 2 * k < radix; ++k) {
            at += at + j < radix ? j : j - radix;
            even = plus(even, scaled(sums[k], own[at][0])), odd = plus(odd, scaled(differences[k], own[at][1]));
        }
        x[j * gap] = turn ? turned(plus_i(even, odd), roots + j * turn) : plus_i(even, odd);
        x[(radix - j) * gap] = turn ? turned(minus_i(even, odd), roots + (radix - j) * turn) : minus_i(even, odd);
    }
}

/* Each butterfly asks for a cache line of the next lines' operand and result, which hides the wait for them. */
typedef struct { uintptr_t from, to; int64_t from_step, to_step; } prefetcher;

INLINE void look_ahead(prefetcher *next)
{
    __builtin_prefetch((void *)(next->from += next->from_step), 0, 2);
    __builtin_prefetch((void *)(next->to += next->to_step), 1, 2);
}

/* One pass over `count` elements, which are transforms of `span` each. A radix of 2 or 8 comes only last. */
INLINE void pass(int64_t radix, const plan *p, lanes *x, int64_t count, int64_t span, int is_odd, prefetcher *ahead)
{
    const int64_t gap = span / radix, step = p->order / span;
    prefetcher next = *ahead;
    pair own[MAX_RADIX];
    for (int64_t k = 0; is_odd && k < radix; ++k)
        own[k] = p->roots[k * gap * step];
    for (lanes *end = x + count; x < end; x += span)
        if (is_odd) {
            for (int64_t k = 0; k < gap; ++k)
                look_ahead(&next), butterfly_odd(radix, x + k, gap, own, p->roots, k * step);
        } else if (radix == 4) {
            look_ahead(&next), butterfly_4(x, gap, 0, 0);
            for (int64_t k = 1; k < gap; ++k)
                look_ahead(&next), butterfly_4(x + k, gap, p->roots, k * step);
        } else if (radix == 8) {
            look_ahead(&next), look_ahead(&next), butterfly_8(x);
        } else {
            const lanes first = x[0];
            x[0] = plus(first, x[1]), x[1] = minus(first, x[1]);
        }
    *ahead = next;
}

/* Depth first, until the parts fit in the nearest cache. */
static void decimate(const plan *p, const int64_t *radix, lanes *x, int64_t count, prefetcher *ahead)
{
    for (int64_t span = count; span > 1; span /= *radix++) {
        if (span < count && count > 256) {
            for (int64_t start = 0; start < count; start += span)
                decimate(p, radix, x + start, span, ahead);
            return;
        }
        switch (*radix) {
        case 2: pass(2, p, x, count, span, 0, ahead); break;
        case 3: pass(3, p, x, count, span, 1, ahead); break;
        case 4: pass(4, p, x, count, span, 0, ahead); break;
        case 5: pass(5, p, x, count, span, 1, ahead); break;
        case 8: pass(8, p, x, count, span, 0, ahead); break;
        default: pass(*radix, p, x, count, span, 1, ahead);
        }
    }
}

/* Between the spectrum of real numbers, and that of half as many complex ones that hold them in pairs. */
INLINE void fold(const plan *p, lanes *x, int is_forward)
{
    const int64_t half = p->length, step = p->order / (2 * half);
    for (int64_t k = 0; 2 * k <= half; ++k) {
        lanes *low = x + (is_forward ? p->places[k] : k), *high = x + (is_forward ? p->places[half - k] : half - k);
        const lanes even = plus(*low, conjugate(*high));
        const lanes odd = turned(minus(*low, conjugate(*high)), p->roots + k * step);
        *low = is_forward ? minus_i(even, odd) : plus_i(even, odd);
        *high = conjugate(is_forward ? plus_i(even, odd) : minus_i(even, odd));
    }
}

/* Transform `n` numbers, of which real ones are in pairs if `n` is even. Their spectrum then comes out doubled. */
static void transform(const plan *p, int kind, int64_t n, lanes *x, prefetcher ahead)
{
    if (kind == HP_TO_REAL) {
        x[0].im = (reals){0};
        if (n % 2 == 0)
            x[n / 2].im = (reals){0}, fold(p, x, 0);
        for (int64_t k = 1; n % 2 && 2 * k < n; ++k)
            x[n - k] = conjugate(x[k]);
    }
    decimate(p, p->radices, x, p->length, &ahead);
    if (kind == HP_TO_HALF && n % 2 == 0) {
        x[n / 2] = x[0];
        fold(p, x, 1);
        x[0].im = x[n / 2].im = (reals){0};
    }
}

/* Moving numbers. In the `groups` of lines at `starts`, elements are `step` bytes apart. An element's second
   part is `gap` bytes after its first, or is ABSENT. Each part is multiplied by its `factor`. */

enum { ABSENT = 1 };
typedef struct { char *starts[MAX_GROUPS][LANES]; int64_t groups, step, gap, bytes; pair factor; } lines;

INLINE pair get(const char *at, int64_t gap, int64_t bytes)
{
    if (bytes == 8)
        return gap == 8 ? *(const pair *)at : (pair){*(const double *)at, gap == ABSENT ? 0 : *(const double *)(at + gap)};
    return (pair){*(const float *)at, gap == ABSENT ? 0 : *(const float *)(at + gap)};
}

INLINE void put(char *at, int64_t gap, int64_t bytes, pair value)
{
    char *second = gap == ABSENT ? at : at + gap;
    if (bytes == 4)
        *(float *)second = value[1], *(float *)at = value[0];
    else if (gap == 8)
        *(pair *)at = value;
    else
        *(double *)second = value[1], *(double *)at = value[0];
}

INLINE void gather_as(const lines *from, int group, int64_t gap, int64_t bytes, lanes *x, int64_t first, int64_t end)
{
    const char *a = from->starts[group][0], *b = from->starts[group][1];
    const char *c = from->starts[group][2], *d = from->starts[group][3];
    const double sign = from->factor[1];
    for (int64_t k = first, step = from->step, at = k * step; k < end; ++k, at += step) {
        const reals even = PICK(get(a + at, gap, bytes), get(c + at, gap, bytes), 0, 1, 2, 3);
        const reals odd = PICK(get(b + at, gap, bytes), get(d + at, gap, bytes), 0, 1, 2, 3);
        x[k] = (lanes){PICK(even, odd, 0, 4, 2, 6), PICK(even, odd, 1, 5, 3, 7) * sign};
    }
}

INLINE void scatter_as(const lines *to, int group, int64_t gap, int64_t bytes, const lanes *x, const int32_t *places,
                       int64_t first, int64_t end)
{
    char *a = to->starts[group][0], *b = to->starts[group][1], *c = to->starts[group][2], *d = to->starts[group][3];
    const pair factor = to->factor;
    for (int64_t k = first, step = to->step, at = k * step; k < end; ++k, at += step) {
        const reals re = x[places[k]].re * factor[0], im = x[places[k]].im * factor[1];
        const reals even = PICK(re, im, 0, 4, 2, 6), odd = PICK(re, im, 1, 5, 3, 7);
        put(a + at, gap, bytes, HALF(even, 0)), put(b + at, gap, bytes, HALF(odd, 0));
        put(c + at, gap, bytes, HALF(even, 2)), put(d + at, gap, bytes, HALF(odd, 2));
    }
}

/* Each group has `room` in `x`. Groups that lie side by side take turns, a few rows at a time. */
#define FOR_EACH_RUN(side)                                                                                       \
    for (int64_t run = (side)->groups > 1 ? ROWS_IN_TURN : end, stop; first < end; first = stop)                 \
        for (int group = 0; stop = first + run < end ? first + run : end, group < (side)->groups; ++group)

static void gather(const lines *from, lanes *x, int64_t room, int64_t first, int64_t end)
{
    FOR_EACH_RUN(from)
        if (from->bytes == 4)
            gather_as(from, group, from->gap, 4, x + group * room, first, stop);
        else if (from->gap == 8)
            gather_as(from, group, 8, 8, x + group * room, first, stop);
        else
            gather_as(from, group, from->gap, 8, x + group * room, first, stop);
}

static void scatter(const lines *to, const lanes *x, int64_t room, const int32_t *places, int64_t first, int64_t end)
{
    FOR_EACH_RUN(to)
        if (to->bytes == 4)
            scatter_as(to, group, to->gap, 4, x + group * room, places, first, stop);
        else if (to->gap == 8)
            scatter_as(to, group, 8, 8, x + group * room, places, first, stop);
        else
            scatter_as(to, group, to->gap, 8, x + group * room, places, first, stop);
}

/* A transform of `n` numbers, from lines of which `given` are there. A spectrum of real numbers is `mirrored`
   if both its halves are wanted. */
typedef struct { const plan *plan; int kind, mirrored; int64_t n, given, room; lanes *x; } job;

static prefetcher idle(const job *j) { return (prefetcher){(uintptr_t)j->x, (uintptr_t)j->x, 0, 0}; }

/* Just before where a group is likely to be in the next turn, and the step from one cache line of it to another. */
static uintptr_t next_turn(const lines *side, int group, int64_t *step)
{
    const uintptr_t start = (uintptr_t)side->starts[group][0];
    *step = side->step > CACHE_LINE ? side->step : CACHE_LINE;
    return start + ((uintptr_t)side->starts[group][1] - start) * LANES * side->groups - *step;
}

/* Longer lines would push the workspace out of the cache. */
static prefetcher following(const job *j, const lines *from, const lines *to, int group)
{
    prefetcher next = idle(j);
    if (from->groups * j->room <= NEAR)
        next.from = next_turn(from, group, &next.from_step), next.to = next_turn(to, group, &next.to_step);
    return next;
}

static void load(const job *j, lines from)
{
    const int64_t wanted = j->kind == HP_TO_REAL ? j->n / 2 + 1 : j->plan->length;
    const int is_paired = j->kind == HP_TO_HALF && j->n % 2 == 0;
    int64_t count = j->given >> is_paired < wanted ? j->given >> is_paired : wanted;
    if (is_paired)
        from.gap = from.step, from.step *= 2, from.factor[1] = 1;
    gather(&from, j->x, j->room, 0, count);
    if (is_paired && count < wanted && j->given % 2)
        from.gap = ABSENT, gather(&from, j->x, j->room, count, count + 1), ++count;
    for (int64_t group = 0; group < from.groups; ++group)
        memset(j->x + group * j->room + count, 0, (wanted - count) * sizeof(lanes));
}

static void store(const job *j, lines to)
{
    if (j->kind == HP_TO_REAL && j->n % 2 == 0)
        to.gap = to.step, to.step *= 2, to.factor[1] = to.factor[0];
    scatter(&to, j->x, j->room, j->plan->places, 0, j->kind == HP_TO_HALF ? j->n / 2 + 1 : j->plan->length);
    if (!j->mirrored)
        return;
    for (int64_t k = 0; k < to.groups * LANES; ++k)
        to.starts[k / LANES][k % LANES] += j->n * to.step;
    to.step = -to.step, to.factor[1] = -to.factor[1];
    scatter(&to, j->x, j->room, j->plan->places, 1, (j->n + 1) / 2);
}

/* A line by itself. Each lane takes every fourth of its numbers, and one more butterfly goes across the lanes. */

INLINE lanes across(lanes x)
{
    const reals signs = {1, 1, -1, -1};
    const reals re = PICK(x.re, x.re, 2, 3, 0, 1) + signs * x.re, im = PICK(x.im, x.im, 2, 3, 0, 1) + signs * x.im;
    return (lanes){PICK(re, re, 0, 2, 0, 2) + signs * PICK(re, im, 1, 7, 1, 7),
                   PICK(im, im, 0, 2, 0, 2) + (reals){1, -1, -1, 1} * PICK(im, re, 1, 7, 1, 7)};
}

INLINE lanes twisted(lanes x, const pair *roots, int64_t k)
{
    const reals even = PICK(roots[0], roots[2 * k], 0, 1, 2, 3), odd = PICK(roots[k], roots[3 * k], 0, 1, 2, 3);
    return TIMES(x, PICK(even, odd, 0, 4, 2, 6), PICK(even, odd, 1, 5, 3, 7));
}

static lines interleaved(lines line)
{
    for (int lane = 1; lane < LANES; ++lane)
        line.starts[0][lane] = line.starts[0][0] + lane * line.step;
    line.step *= LANES;
    return line;
}

/* The last butterfly. Of a spectrum that `is_half`, it has only half the elements to work on. */
INLINE void combine_lanes(const job *j, const lines *to, int is_half, int mirrored, int64_t gap, int64_t bytes)
{
    const int64_t quarter = j->n, n = LANES * quarter, last = is_half ? quarter / 2 : quarter - 1, step = to->step;
    const int32_t *places = j->plan->places;
    const pair factor = to->factor, *roots = j->plan->roots;
    const lanes *x = j->x;
    char *start = to->starts[0][0];
    for (int64_t k = 0; k <= last; ++k) {
        __builtin_prefetch(x + places[k + AHEAD <= last ? k + AHEAD : k]);
        const lanes y = across(twisted(x[places[k]], roots, k));
        const reals even = PICK(y.re, y.im, 0, 4, 2, 6), odd = PICK(y.re, y.im, 1, 5, 3, 7);
        const pair values[LANES] = {HALF(even, 0), HALF(odd, 0), HALF(even, 2), HALF(odd, 2)};
        UNROLLED for (int64_t lane = 0, at = k; lane < LANES; ++lane, at += quarter) {
            const pair value = values[lane] * factor;
            const int is_upper = lane == 3 || (lane == 2 && k);
            if (is_half && at && (mirrored || is_upper))
                put(start + (n - at) * step, gap, bytes, value * (pair){1, -1});
            if (!is_half || mirrored || !is_upper)
                put(start + at * step, gap, bytes, value);
        }
    }
}

static void line_to_spectrum(job j, const lines *from, const lines *to)
{
    const int64_t n = LANES * j.n;
    const int64_t given = j.given < n ? j.given : n, is_paired = j.plan->length < j.n;
    j.given /= LANES;
    load(&j, interleaved(*from));
    for (int64_t at = given - given % LANES; at < given; ++at) { /* These fill only some of the lanes. */
        const pair value = get(from->starts[0][0] + at * from->step, from->gap, from->bytes);
        lanes *x = j.x + (j.given >> is_paired);
        if (is_paired && j.given % 2)
            x->im[at % LANES] = value[0];
        else
            x->re[at % LANES] = value[0], x->im[at % LANES] = value[1] * from->factor[1];
    }
    transform(j.plan, j.kind, j.n, j.x, idle(&j));
    if (to->gap != 8 || j.mirrored)
        combine_lanes(&j, to, j.kind == HP_TO_HALF, j.mirrored, to->gap, to->bytes);
    else if (j.kind == HP_TO_HALF)
        combine_lanes(&j, to, 1, 0, 8, 8);
    else
        combine_lanes(&j, to, 0, 0, 8, 8);
}

static void spectrum_to_line(job j, const lines *from, const lines *to)
{
    const int64_t n = LANES * j.n, step = from->step;
    const char *start = from->starts[0][0];
    const double sign = from->factor[1];
    for (int64_t k = 0; 2 * k <= j.n; ++k) {
        pair e[LANES];
        if (k && from->gap == 8 && 2 * j.given > n) { /* Nothing is missing, and no element is real. */
            const pair *at[LANES] = {(void *)(start + k * step), (void *)(start + (j.n + k) * step),
                                     (void *)(start + (2 * j.n - k) * step), (void *)(start + (j.n - k) * step)};
            const reals even = PICK(*at[0], *at[2], 0, 1, 2, 3), odd = PICK(*at[1], *at[3], 0, 1, 2, 3);
            const lanes y = {PICK(even, odd, 0, 4, 2, 6), PICK(even, odd, 1, 5, 3, 7) * (reals){sign, sign, -sign, -sign}};
            j.x[k] = twisted(across(y), j.plan->roots, k);
            continue;
        }
        UNROLLED for (int64_t lane = 0, at = k; lane < LANES; ++lane, at += j.n) {
            const int64_t stored = 2 * at > n ? n - at : at;
            e[lane] = stored < j.given ? get(start + stored * step, from->gap, from->bytes) : (pair){0};
            e[lane][1] = at == 0 || 2 * at == n ? 0 : e[lane][1] * (stored == at ? sign : -sign);
        }
        const lanes y = {{e[0][0], e[1][0], e[2][0], e[3][0]}, {e[0][1], e[1][1], e[2][1], e[3][1]}};
        j.x[k] = twisted(across(y), j.plan->roots, k);
    }
    transform(j.plan, j.kind, j.n, j.x, idle(&j));
    store(&j, interleaved(*to));
}

/* The arrays, as driver.h describes them. */

static int64_t stride_of(int ndim, const hp_side *side, const hp_slot *words, int axis)
{
    return (axis == ndim - 1 ? 1 : words[2 + axis].i) * side->parts * side->bytes;
}

static lines lines_of(int ndim, const hp_side *side, const hp_slot *words, pair factor)
{
    const int gap = side->parts == 2 ? side->bytes : ABSENT;
    int along = 0;
    while (side->dims[along] != HP_ALONG)
        ++along;
    return (lines){{{0}}, 1, stride_of(ndim, side, words, along), gap, side->bytes, factor};
}

static char *line_at(int ndim, const hp_side *side, const hp_slot *words, const int64_t *position)
{
    uint64_t address = words[0].u;
    for (int axis = 0; axis < ndim; ++axis)
        if (side->dims[axis] != HP_ALONG)
            address += (position[side->dims[axis]] & (axis ? -1 : words[1].i)) * stride_of(ndim, side, words, axis);
    return (char *)(uintptr_t)address;
}

/* Take up to `most` lines of the box, from `position` on. Spare lanes repeat the last. False if none is left. */
static int take_lines(const hp_fourier *form, const int64_t *box, const hp_slot *const words[2], int64_t *position,
                      int most, lines *to, lines *from)
{
    int taken = 0, dim = 0;
    for (; taken < most ? dim >= 0 || taken % LANES : 0; ++taken) {
        const int line = dim < 0 ? taken - 1 : taken;
        char **target = &to->starts[line / LANES][line % LANES], **source = &from->starts[line / LANES][line % LANES];
        if (dim < 0) {
            target[1] = *target, source[1] = *source;
            continue;
        }
        *target = line_at(form->ndim, &form->to, words[0], position);
        *source = line_at(form->ndim, &form->from, words[1], position);
        for (dim = form->ndim - 2; dim >= 0 && ++position[dim] == box[2 * dim + 1]; --dim)
            position[dim] = box[2 * dim];
    }
    to->groups = from->groups = (taken + LANES - 1) / LANES;
    return dim >= 0;
}

int64_t hp_transform(const hp_fourier *form, const int64_t *box, const hp_slot *args, const int64_t *sizes)
{
    const int ndim = form->ndim, width = ndim > 1 ? ndim + 1 : 1;
    const hp_slot *const words[2] = {args, args + width};
    const int64_t given = sizes[ndim - 1], n = sizes[ndim];
    int64_t position[HP_MAX_AXES], count = 1;
    for (int dim = 0; dim < ndim - 1; ++dim)
        position[dim] = box[2 * dim], count *= sizes[dim];

    job j = {.mirrored = form->kind == HP_TO_COMPLEX && form->from.parts == 1};
    j.kind = j.mirrored ? HP_TO_HALF : form->kind;
    /* The whole batch decides, so that the bits do not depend on who has which lines. */
    const int is_alone = (count < 3 || n >= LONG_LINE) && n % LANES == 0;
    j.n = is_alone ? n / LANES : n, j.given = given;
    const int64_t length = j.kind != HP_TO_COMPLEX && j.n % 2 == 0 ? j.n / 2 : j.n;
    const double scale = (j.kind == HP_TO_HALF && length < j.n ? 0.5 : 1) / pow(n, form->power);
    lines to = lines_of(ndim, &form->to, words[0], (pair){scale, -form->sign * scale});
    lines from = lines_of(ndim, &form->from, words[1], (pair){1, -form->sign});

    /* Lines that lie side by side are moved many at a time, so that memory is read in long runs. */
    const int groups = !is_alone && form->from.dims[ndim - 1] != HP_ALONG && length <= 4096 ? MAX_GROUPS : 1;
    lanes near[NEAR];
    plan *own = 0;
    j.room = length + 1, j.plan = find_plan(n, length, &own);
    j.x = groups * j.room <= NEAR ? near : aligned_alloc(sizeof(lanes), groups * j.room * sizeof(lanes));
    for (int any_left = j.plan && j.x; any_left;) {
        any_left = take_lines(form, box, words, position, is_alone ? 1 : groups * LANES, &to, &from);
        if (is_alone) {
            (j.kind == HP_TO_REAL ? spectrum_to_line : line_to_spectrum)(j, &from, &to);
            continue;
        }
        load(&j, from);
        for (int64_t group = 0; group < from.groups; ++group)
            transform(j.plan, j.kind, j.n, j.x + group * j.room, following(&j, &from, &to, group));
        store(&j, to);
    }
    const int64_t status = j.plan && j.x ? 0 : HP_NO_MEMORY;
    free(j.x == near ? 0 : j.x);
    free(own);
    return status;
}
