/* NumPy's commonest random draws, bit for bit, by many threads and ranks at once. See library/streams.py.

   Each thread makes its own *part*. Most kinds of draw take a varying number of words, so a part starts a little
   before where it is expected, and is soon in step with the true stream. A running sum of the parts' counts then
   tells it how many of its draws to drop.

   Of the ziggurats, only the test that accepts most words is here. Their tables are found by trying NumPy's own
   routines, which also deal with the other words. */
#include <math.h>
#include <stdatomic.h>

#include "executor.h"
#include "streams.h"

enum { UNIFORM, NORMAL, EXPONENTIAL, SINGLE, INTEGER, OLD_UNIFORM, OLD_NORMAL, OLD_EXPONENTIAL, OLD_INTEGER };
enum { PERMUTATION = OLD_INTEGER + 1, OLD_PERMUTATION }; /* These are not made in parts. */
enum { BLOCK = 1024 };
#define NEVER INT64_MAX

/* NumPy's `bitgen_t`. */
typedef struct { void *state; uint64_t (*word)(void *); void *half_word; double (*real)(void *); void *raw; } hp_bits;

typedef struct { double (*numpy)(hp_bits *); uint64_t limits[256]; double widths[512]; } hp_ziggurat;

/* The `count` draws from number `first` on. It has `stored` some, and made `mine` when it meets the next part,
   which has made `theirs` by then. */
typedef struct { hp_stream stream; int64_t first, count, stored, mine, theirs, dropped; } hp_part;

/* A rank's `count` draws from number `first` on, of `bytes` each, for an array of `shape`. Integers go from `low`
   to `low + range`. `stream` is the origin at first, and where the draws end at last. */
typedef struct {
    const int64_t *shape; /* It comes first, since direct code sets it. */
    int64_t kind, bytes, low, range, first, count, threads, grain, ndim;
    void *state;
    hp_legacy *legacy;
    const hp_ziggurat *ziggurat;
    hp_pool *pool;
    char *out;
    int64_t parts, padding, failed;
    union { hp_stream stream; char room[2592]; };
    hp_part part[];
} hp_draws;

_Static_assert(sizeof(hp_stream) <= 2592 && sizeof(hp_part) <= 2688, "streams.py has these sizes");

static inline double fraction(uint64_t word) { return (double)(int64_t)(word >> 11) * 0x1p-53; }

static inline double old_fraction(const uint32_t *words)
{
    return ((int32_t)(words[0] >> 5) * 0x1p26 + (int32_t)(words[1] >> 6)) * 0x1p-53;
}

/* Ziggurats. A word holds a layer, perhaps a sign, and a magnitude, which is accepted below the layer's limit. */

/* The words from `next` to `end` have been taken from the stream already. */
typedef struct { hp_stream *stream; const uint64_t *next, *end; } hp_cursor;

static uint64_t lend_word(void *cursor)
{
    hp_cursor *at = cursor;
    return at->next < at->end ? *at->next++ : (++at->stream->words, next_word(&at->stream->pcg));
}

static double lend_fraction(void *cursor) { return fraction(lend_word(cursor)); }

static double ask_numpy(const hp_ziggurat *z, hp_cursor *at)
{
    return z->numpy(&(hp_bits){at, lend_word, 0, lend_fraction, 0});
}

void hp_survey_ziggurat(hp_ziggurat *z, int64_t kind)
{
    const int layer_shift = kind == NORMAL ? 0 : 3, shift = kind == NORMAL ? 9 : 11;
    hp_stream s = {.pcg = {1, 1}};
    for (uint64_t layer = 0; layer < 256; ++layer) {
        uint64_t word, low = 0, high = (uint64_t)1 << (kind == NORMAL ? 52 : 53);
        while (low < high) {
            const uint64_t middle = (low + high) / 2;
            s.words = 0, word = middle << shift | layer << layer_shift;
            ask_numpy(z, &(hp_cursor){&s, &word, &word + 1});
            if (s.words)
                high = middle;
            else
                low = middle + 1;
        }
        z->limits[layer] = low, word = 1 << shift | layer << layer_shift;
        z->widths[layer] = ask_numpy(z, &(hp_cursor){&s, &word, &word + 1});
        z->widths[layer + 256] = -z->widths[layer];
    }
}

/* Kinds of draw. Each makes `tries` attempts, and returns how many numbers these give. */

static inline int64_t from_ziggurat(hp_stream *s, const hp_ziggurat *z, int is_normal, double *out, int64_t tries)
{
    uint64_t words[BLOCK];
    int64_t made = 0, k = 0;
    take_wide(s, words, tries);
    while (k < tries) {
        const uint64_t word = words[k++], magnitude = is_normal ? word >> 9 & ((1ull << 52) - 1) : word >> 11;
        const unsigned layer = is_normal ? word & 511 : word >> 3 & 255;
        out[made++] = (double)(int64_t)magnitude * z->widths[layer];
        if (__builtin_expect(magnitude >= z->limits[layer & 255], 0)) {
            hp_cursor at = {s, words + k - 1, words + tries};
            out[made - 1] = ask_numpy(z, &at);
            k = at.next - words;
        }
    }
    return made;
}

/* Marsaglia's polar method gives two numbers. The second is kept if there is no `room` for it. */
static int64_t from_circle(hp_stream *s, const uint32_t *words, double *out, int64_t tries, int64_t room)
{
    double x[BLOCK / 4], y[BLOCK / 4], squared[BLOCK / 4], logs[BLOCK / 4];
    int64_t made = 0;
    for (int64_t k = 0; k < tries; ++k) {
        const double a = 2 * old_fraction(words + 4 * k) - 1, b = 2 * old_fraction(words + 4 * k + 2) - 1;
        x[made] = a, y[made] = b, squared[made] = a * a + b * b;
        made += (squared[made] < 1) & (squared[made] != 0);
    }
    for (int64_t k = 0; k < made; ++k)
        logs[k] = log(squared[k]);
#pragma omp simd
    for (int64_t k = 0; k < made; ++k) {
        const double factor = sqrt(-2 * logs[k] / squared[k]);
        x[k] *= factor, y[k] *= factor;
    }
#pragma omp simd
    for (int64_t k = 0; k < (2 * made > room ? made - 1 : made); ++k)
        out[2 * k] = y[k], out[2 * k + 1] = x[k];
    if (2 * made <= room)
        return 2 * made;
    out[room - 1] = y[made - 1], s->spare = x[made - 1], s->has_spare = 1;
    return room;
}

static uint32_t mask_of(const hp_draws *d) { return UINT32_MAX >> __builtin_clz(d->range); }

/* Lemire's method rejects a product whose low half is below this. */
static uint32_t threshold_of(const hp_draws *d) { return ((uint64_t)1 << 32) % (d->range + 1); }

static int64_t integers(const hp_draws *d, uint32_t *words, void *out, int64_t tries)
{
    const uint32_t mask = mask_of(d), range = d->range, threshold = threshold_of(d);
    int64_t made = 0;
    uint32_t least = UINT32_MAX;
#pragma omp simd reduction(min : least)
    for (int64_t k = 0; k < tries; ++k)
        least = words[k] * (range + 1) < least ? words[k] * (range + 1) : least;
    if (d->kind == OLD_INTEGER) {
        for (int64_t k = 0; k < tries; ++k)
            made += (words[made] = words[k] & mask) <= range;
    } else {
        for (int64_t k = 0; least < threshold && k < tries; ++k)
            made += (words[made] = words[k]) * (range + 1) >= threshold;
        made = least < threshold ? made : tries;
#pragma omp simd
        for (int64_t k = 0; k < made; ++k)
            words[k] = ((uint64_t)words[k] * range + words[k]) >> 32;
    }
    const int64_t low = d->low;
    if (d->bytes == 8)
#pragma omp simd
        for (int64_t k = 0; k < made; ++k)
            ((int64_t *)out)[k] = low + words[k];
    else
#pragma omp simd
        for (int64_t k = 0; k < made; ++k)
            ((uint32_t *)out)[k] = (uint32_t)low + words[k];
    return made;
}

static int words_in_try(int kind) { return kind == OLD_NORMAL ? 4 : kind == OLD_UNIFORM || kind == OLD_EXPONENTIAL ? 2 : 1; }

static int64_t attempt(const hp_draws *d, hp_stream *s, void *out, int64_t tries, int64_t room)
{
    union { uint64_t wide[BLOCK]; uint32_t narrow[BLOCK]; } words;
    double *reals = out;
    s->words += tries * words_in_try(d->kind);
    if (d->kind == UNIFORM)
        take_wide(s, words.wide, tries);
    else if (d->kind >= SINGLE)
        take_narrow(s, words.narrow, tries * words_in_try(d->kind));
    switch (d->kind) {
    case UNIFORM:
#pragma omp simd
        for (int64_t k = 0; k < tries; ++k)
            reals[k] = ((int32_t)(words.wide[k] >> 38) * 0x1p27 + (int32_t)(words.wide[k] >> 11 & 0x7ffffff)) * 0x1p-53;
        return tries;
    case SINGLE:
#pragma omp simd
        for (int64_t k = 0; k < tries; ++k)
            ((float *)out)[k] = (int32_t)(words.narrow[k] >> 8) * 0x1p-24f;
        return tries;
    case OLD_UNIFORM:
    case OLD_EXPONENTIAL:
#pragma omp simd
        for (int64_t k = 0; k < tries; ++k)
            reals[k] = old_fraction(words.narrow + 2 * k);
        for (int64_t k = 0; d->kind == OLD_EXPONENTIAL && k < tries; ++k)
            reals[k] = -log(1 - reals[k]);
        return tries;
    case NORMAL: return from_ziggurat(s, d->ziggurat, 1, out, tries);
    case EXPONENTIAL: return from_ziggurat(s, d->ziggurat, 0, out, tries);
    case OLD_NORMAL: return from_circle(s, words.narrow, out, tries, room);
    default: return integers(d, words.narrow, out, tries);
    }
}

/* Draw up to `count` numbers, starting none at or after word `end`, and return how many. `out` may be null.
   No more attempts are made at once than are certainly needed, so the stream ends exactly where NumPy's does. */
static int64_t draw(const hp_draws *d, hp_stream *s, char *out, int64_t count, int64_t end)
{
    double discarded[BLOCK];
    const int width = words_in_try(d->kind);
    int64_t made = 0;
    if (s->has_spare && count > 0 && end > 0)
        *(out ? (double *)out : discarded) = s->spare, s->has_spare = 0, made = 1;
    while (made < count && s->words < end) {
        const int64_t room = count - made, needed = d->kind == OLD_NORMAL ? room - room / 2 : room;
        int64_t tries = (end - s->words) / width < needed ? (end - s->words) / width : needed;
        tries = tries < BLOCK / width ? tries : BLOCK / width;
        made += attempt(d, s, out ? out + made * d->bytes : (char *)discarded, tries, room);
    }
    return made;
}

/* Fisher and Yates, from the end. Each exchange takes at least one word, so none is taken too soon. */
static void permute(hp_stream *s, int64_t *out, int64_t count)
{
    uint32_t words[BLOCK];
    for (int64_t k = 0; k < count; ++k)
        out[k] = k;
    for (uint32_t last = count - 1; last > 0;) {
        const int tries = last < BLOCK ? last : BLOCK;
        take_narrow(s, words, tries);
        for (int k = 0; k < tries; ++k) {
            const uint32_t tried = words[k] & UINT32_MAX >> __builtin_clz(last), other = tried <= last ? tried : last;
            const int64_t held = out[other];
            out[other] = out[last], out[last] = held;
            last -= tried <= last;
        }
    }
}

/* Parts. */

static void enter(const hp_draws *d, hp_stream *s, int64_t word)
{
    *s = d->stream;
    if (d->kind < SINGLE)
        skip_wide(&s->pcg, word);
    else
        take_narrow(s, 0, word);
    s->words = word, s->has_spare &= !word;
}

/* A word that comes no later than draw number `index`, but for a chance of 1 in 10**15. */
static int64_t early_word(const hp_draws *d, int64_t index)
{
    const double accepted = d->kind == INTEGER       ? 1 - threshold_of(d) * 0x1p-32
                            : d->kind == OLD_INTEGER ? (d->range + 1.0) / (mask_of(d) + 1.0)
                            : d->kind == OLD_NORMAL  ? 0.785398163397448
                                                     : 1;
    /* For ziggurats, a little under the mean number of words, and a little over their standard deviation. */
    const double mean = d->kind == NORMAL ? 1.022 : d->kind == EXPONENTIAL ? 1.0334 : 1 / accepted;
    const double spread = d->kind == NORMAL ? 0.2 : d->kind == EXPONENTIAL ? 0.3 : sqrt(1 - accepted) / accepted;
    const int64_t fewest = d->kind == OLD_NORMAL ? (index - d->stream.has_spare) / 2 : index;
    const int64_t likely = mean * fewest - 8 * spread * sqrt(fewest) - 64;
    return (likely > fewest ? likely : fewest) * words_in_try(d->kind);
}

static char *start_of(const hp_draws *d, const hp_part *part) { return d->out + (part->first - d->first) * d->bytes; }

/* Draw until the next part starts, and then until the two are in step. */
static void begin(const hp_draws *d, hp_part *part)
{
    const int64_t end = early_word(d, part->first + part->count);
    enter(d, &part->stream, early_word(d, part->first));
    part->stored = draw(d, &part->stream, start_of(d, part), part->count, end);
    hp_stream own = part->stream, following;
    part->mine = part->stored + draw(d, &own, 0, NEVER, end), part->theirs = 0;
    if (own.words == end)
        return;
    for (enter(d, &following, end); own.words != following.words;) {
        part->theirs += draw(d, &following, 0, NEVER, own.words);
        part->mine += draw(d, &own, 0, NEVER, following.words);
    }
}

static void finish(const hp_draws *d, hp_part *part)
{
    char *start = start_of(d, part);
    const int64_t kept = part->stored > part->dropped ? part->stored - part->dropped : 0;
    if (kept && part->dropped)
        memmove(start, start + part->dropped * d->bytes, kept * d->bytes);
    draw(d, &part->stream, 0, part->dropped - part->stored, NEVER);
    draw(d, &part->stream, start + kept * d->bytes, part->count - kept, NEVER);
}

typedef struct { hp_draws *draws; void (*stage)(const hp_draws *, hp_part *); atomic_int next; } hp_round_of_parts;

static void take_parts(void *subject, int thread)
{
    hp_round_of_parts *round = subject;
    (void)thread;
    for (int number; (number = atomic_fetch_add(&round->next, 1)) < round->draws->parts;)
        round->stage(round->draws, round->draws->part + number);
}

static void for_each_part(hp_draws *d, void (*stage)(const hp_draws *, hp_part *))
{
    hp_share(d->parts > 1 ? d->pool : 0, &(hp_offer){take_parts, &(hp_round_of_parts){d, stage, 0}, d->parts});
}

/* The steps of a draw, between which ranks talk. The first and the last are for those that have the generator. */

void hp_read_generator(hp_draws *d)
{
    hp_stream *s = &d->stream;
    const hp_pcg64 *pcg = d->state;
    s->words = s->has_spare = 0, s->is_twister = d->kind >= OLD_UNIFORM && d->kind != PERMUTATION;
    if (s->is_twister)
        s->mt = *(const hp_mt19937 *)d->state;
    else
        memcpy(&s->pcg, pcg->congruence, sizeof s->pcg), s->has_half = pcg->has_half, s->half = pcg->half;
    if (d->kind == OLD_NORMAL)
        s->has_spare = d->legacy->has_gauss, s->spare = d->legacy->gauss;
}

/* Returns by how many draws the next rank's first part starts later than this one's. */
int64_t hp_begin_draws(hp_draws *d)
{
    int64_t total = 0;
    d->parts = d->count / d->grain < d->threads ? d->count / d->grain : d->threads;
    d->parts += !d->parts && d->count;
    for (int64_t k = 0; k < d->parts; ++k) {
        d->part[k].first = d->first + d->count * k / d->parts;
        d->part[k].count = d->first + d->count * (k + 1) / d->parts - d->part[k].first;
    }
    for_each_part(d, begin);
    for (int64_t k = 0; k < d->parts; ++k)
        total += d->part[k].mine - d->part[k].theirs;
    return total;
}

/* The first part began with draw number `start`. It has `failed` if any part began too late. */
void hp_finish_draws(hp_draws *d, int64_t start)
{
    d->failed = 0;
    for (hp_part *part = d->part; part < d->part + d->parts; ++part) {
        part->dropped = part->first - start;
        start += part->mine - part->theirs;
        d->failed |= part->dropped < 0 || part->first + part->count - start < part->theirs;
    }
    if (d->failed || !d->parts)
        return;
    for_each_part(d, finish);
    d->stream = d->part[d->parts - 1].stream;
}

void hp_write_generator(const hp_draws *d)
{
    const hp_stream *s = &d->stream;
    hp_pcg64 *pcg = d->state;
    if (s->is_twister)
        *(hp_mt19937 *)d->state = s->mt;
    else
        memcpy(pcg->congruence, &s->pcg, sizeof s->pcg), pcg->has_half = s->has_half, pcg->half = s->half;
    if (d->kind == OLD_NORMAL)
        d->legacy->has_gauss = s->has_spare, d->legacy->gauss = s->has_spare ? s->spare : 0;
}

/* A kernel that makes all the steps on a single rank. It takes the draws, and then the array. */
int64_t hp_draw(HP_PARAMETERS)
{
    hp_draws *d = args[0].p;
    (void)box, (void)results;
    d->out = args[1].p, d->failed = d->count = 1;
    for (int64_t axis = 0; axis < d->ndim; ++axis)
        d->count *= d->shape[axis];
    if (!d->count)
        return 0;
    hp_read_generator(d);
    if (d->kind >= PERMUTATION)
        permute(&d->stream, (int64_t *)d->out, d->count), d->failed = 0;
    else if (d->threads > 1 && d->count >= 2 * d->grain)
        hp_begin_draws(d), hp_finish_draws(d, 0);
    if (d->failed)
        draw(d, &d->stream, d->out, d->count, NEVER);
    hp_write_generator(d);
    /* The array's rows may be padded. */
    const int64_t width = d->shape[d->ndim - 1];
    for (int64_t row = d->count / width; --row > 0;) {
        int64_t offset = 0;
        for (int64_t axis = d->ndim - 2, left = row; axis >= 0; left /= d->shape[axis--])
            offset += left % d->shape[axis] * args[3 + axis].i;
        if (offset == row * width)
            break;
        memmove(d->out + offset * d->bytes, d->out + row * width * d->bytes, width * d->bytes);
    }
    return 0;
}

/* Other distributions, by NumPy's own `routine`. See library/distributions.py. */

enum { REAL_RESULT, WHOLE_RESULT, BINOMIAL, BOUNDED, OLD_BOUNDED };

typedef struct { const int64_t *shape; void (*routine)(void); hp_bits *bits; int64_t form, arity, count; } hp_distribution;

#define ROUTINE(result, ...) ((result (*)(hp_bits *, __VA_ARGS__))d->routine)
#define ONE_DRAW(result) (d->arity == 1 ? ROUTINE(result, double)(d->bits, a) : ROUTINE(result, double, double)(d->bits, a, b))

/* A kernel that takes the distribution, the vector to fill, and that of the parameters. */
int64_t hp_draw_each(HP_PARAMETERS)
{
    const hp_distribution *d = args[0].p;
    const int64_t count = d->shape[0];
    const double *first = args[2].p, *last = first + (d->arity - 1) * count;
    int64_t *whole = args[1].p;
    struct { int is_set; double room[32]; } binomial; /* NumPy keeps its set-up here. */
    (void)box, (void)results;
    binomial.is_set = 0;
    for (int64_t k = 0; k < count; ++k) {
        const double a = first[k], b = last[k];
        if (d->form == REAL_RESULT)
            ((double *)args[1].p)[k] = ONE_DRAW(double);
        else if (d->form == WHOLE_RESULT)
            whole[k] = ONE_DRAW(int64_t);
        else if (d->form == BINOMIAL)
            whole[k] = ROUTINE(int64_t, double, int64_t, void *)(d->bits, b, a, &binomial);
        else
            ROUTINE(void, uint64_t, uint64_t, intptr_t, _Bool, void *)(
                d->bits, (int64_t)a, (int64_t)(b - a) - 1, 1, d->form == OLD_BOUNDED, whole + k);
    }
    return 0;
}
