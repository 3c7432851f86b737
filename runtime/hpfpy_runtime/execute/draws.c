/* PCG64's stream, and NumPy's uniform and normal draws from it. See library/draws.py.

   Normal draws use a ziggurat. Only the test that accepts 99% of the words is here: its tables are found by
   trying NumPy's own routine, which also deals with the other words. So the bits are NumPy's. */
#include <stdint.h>

typedef unsigned __int128 hp_wide;
typedef struct { uint64_t state[2], increment[2]; int64_t words; } hp_stream;

/* NumPy's `bitgen_t`. */
typedef struct { void *state; uint64_t (*word)(void *); void *half_word; double (*real)(void *); void *raw; } hp_bits;

typedef struct { double (*numpy)(hp_bits *); uint64_t limits[256]; double widths[512]; } hp_ziggurat;
typedef struct { hp_wide state, increment; int64_t words; const uint64_t *first; } hp_cursor;

#define HP_MULTIPLIER ((hp_wide)0x2360ED051FC65DA4u << 64 | 0x4385DF649FCCF645u)
#define HP_MANTISSA ((uint64_t)1 << 52)

static hp_cursor hp_open(const hp_stream *s)
{
    return (hp_cursor){(hp_wide)s->state[1] << 64 | s->state[0], (hp_wide)s->increment[1] << 64 | s->increment[0],
                       s->words, 0};
}

static void hp_close(hp_stream *s, hp_cursor at)
{
    s->state[0] = (uint64_t)at.state, s->state[1] = (uint64_t)(at.state >> 64), s->words = at.words;
}

static inline uint64_t hp_step(hp_cursor *at)
{
    at->state = at->state * HP_MULTIPLIER + at->increment;
    at->words += 1;
    const uint64_t folded = (uint64_t)(at->state >> 64) ^ (uint64_t)at->state;
    const unsigned turn = (unsigned)(at->state >> 122);
    return folded >> turn | folded << (-turn & 63);
}

static inline double hp_fraction(uint64_t word) { return (double)(int64_t)(word >> 11) * 0x1p-53; }

static uint64_t hp_next_word(void *cursor)
{
    hp_cursor *at = cursor;
    const uint64_t *first = at->first;
    at->first = 0;
    return first ? *first : hp_step(at);
}

static double hp_next_real(void *cursor) { return hp_fraction(hp_next_word(cursor)); }

/* NumPy's draw that starts with `word`, and takes any further words from `at`. */
static double hp_ask_numpy(const hp_ziggurat *z, uint64_t word, hp_cursor *at)
{
    at->first = &word;
    return z->numpy(&(hp_bits){at, hp_next_word, 0, hp_next_real, 0});
}

/* A word holds a layer in 8 bits, then a sign, then a magnitude, which is accepted below the layer's limit. */
void hp_survey_ziggurat(hp_ziggurat *z)
{
    for (uint64_t layer = 0; layer < 256; ++layer) {
        hp_cursor at = {1, 1, 0, 0};
        uint64_t low = 0, high = HP_MANTISSA;
        while (low < high) {
            const uint64_t middle = (low + high) / 2;
            at.words = 0;
            hp_ask_numpy(z, middle << 9 | layer, &at);
            if (at.words)
                high = middle;
            else
                low = middle + 1;
        }
        z->limits[layer] = low;
        z->widths[layer] = hp_ask_numpy(z, 1 << 9 | layer, &at);
        z->widths[layer + 256] = -z->widths[layer];
    }
}

/* Skip `words`, by squaring the step (Brown, Random Number Generation with Arbitrary Strides, 1994). */
void hp_skip_words(hp_stream *stream, int64_t words)
{
    hp_cursor at = hp_open(stream);
    hp_wide factor = HP_MULTIPLIER, term = at.increment;
    at.words += words;
    for (; words; words >>= 1, term *= factor + 1, factor *= factor)
        if (words & 1)
            at.state = at.state * factor + term;
    hp_close(stream, at);
}

void hp_draw_uniform(hp_stream *stream, double *out, int64_t count)
{
    hp_cursor at = hp_open(stream);
    for (int64_t k = 0; k < count; ++k)
        out[k] = hp_fraction(hp_step(&at));
    hp_close(stream, at);
}

/* Draw up to `count` numbers, starting none at or after word `end`, and return how many. `out` may be null. */
int64_t hp_draw_normal(hp_stream *stream, double *out, int64_t count, int64_t end, const hp_ziggurat *z)
{
    hp_cursor at = hp_open(stream);
    int64_t k = 0;
    for (; k < count && at.words < end; ++k) {
        const uint64_t word = hp_step(&at), magnitude = word >> 9 & (HP_MANTISSA - 1);
        double x = (double)(int64_t)magnitude * z->widths[word & 511];
        if (__builtin_expect(magnitude >= z->limits[word & 255], 0)) {
            hp_cursor lent = at; /* A copy, so that `at` stays in registers. */
            x = hp_ask_numpy(z, word, &lent);
            at.state = lent.state, at.words = lent.words;
        }
        if (out)
            out[k] = x;
    }
    hp_close(stream, at);
    return k;
}
