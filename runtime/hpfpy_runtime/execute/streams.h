/* The streams of NumPy's PCG64 and MT19937, which can be entered at any word. */
#include <stdint.h>
#include <string.h>

typedef unsigned __int128 hp_wide;
enum { KEY_WORDS = 624, KEY_LAG = 397 };

/* NumPy's own records: the bit generators' states, and what a RandomState adds. */
typedef struct { hp_wide state, increment; } hp_congruence;
typedef struct { void *congruence; int has_half; uint32_t half; } hp_pcg64;
typedef struct { uint32_t key[KEY_WORDS]; int next; } hp_mt19937;
typedef struct { void *bits; int has_gauss; double gauss; } hp_legacy;

/* `words` have been taken since the origin. They have 64 bits or 32, as the kind of draw has it. */
typedef struct {
    int64_t words, is_twister, has_spare;
    double spare;
    hp_congruence pcg;
    int has_half;
    uint32_t half;
    hp_mt19937 mt;
} hp_stream;

#define MULTIPLIER ((hp_wide)0x2360ED051FC65DA4u << 64 | 0x4385DF649FCCF645u)

static inline uint64_t permuted(hp_wide state)
{
    const uint64_t folded = (uint64_t)(state >> 64) ^ (uint64_t)state;
    const unsigned turn = (unsigned)(state >> 122);
    return folded >> turn | folded << (-turn & 63);
}

static inline uint64_t next_word(hp_congruence *pcg)
{
    return permuted(pcg->state = pcg->state * MULTIPLIER + pcg->increment);
}

/* Odd and even words are two streams with a double step, so that one need not wait for the other's product. */
static void take_wide(hp_stream *s, void *out, int64_t count)
{
    const hp_wide term = s->pcg.increment * (MULTIPLIER + 1);
    hp_wide even = s->pcg.state, odd = even * MULTIPLIER + s->pcg.increment;
    for (int64_t k = 0; k + 1 < count; k += 2, odd = odd * (MULTIPLIER * MULTIPLIER) + term) {
        const uint64_t first = permuted(odd), second = permuted(even = even * (MULTIPLIER * MULTIPLIER) + term);
        memcpy((char *)out + 8 * k, &first, 8), memcpy((char *)out + 8 * k + 8, &second, 8);
    }
    s->pcg.state = count % 2 ? odd : even;
    if (count % 2)
        memcpy((char *)out + 8 * (count - 1), &(uint64_t){permuted(odd)}, 8);
}

/* By squaring the step (Brown, Random Number Generation with Arbitrary Strides, 1994). */
static void skip_wide(hp_congruence *pcg, int64_t words)
{
    for (hp_wide factor = MULTIPLIER, term = pcg->increment; words; words >>= 1, term *= factor + 1, factor *= factor)
        if (words & 1)
            pcg->state = pcg->state * factor + term;
}

static inline uint32_t twisted(uint32_t own, uint32_t next, uint32_t far)
{
    return far ^ ((own & 0x80000000u) | (next & 0x7fffffffu)) >> 1 ^ (-(next & 1) & 0x9908b0dfu);
}

/* Each loop reads no word that it writes less than a vector earlier. */
static void twist(uint32_t *key)
{
    enum { NEAR = KEY_WORDS - KEY_LAG };
#pragma omp simd safelen(16)
    for (int k = 0; k < NEAR; ++k)
        key[k] = twisted(key[k], key[k + 1], key[k + KEY_LAG]);
#pragma omp simd safelen(16)
    for (int k = NEAR; k < KEY_WORDS - 1; ++k)
        key[k] = twisted(key[k], key[k + 1], key[k - NEAR]);
    key[KEY_WORDS - 1] = twisted(key[KEY_WORDS - 1], key[0], key[KEY_LAG - 1]);
}

/* With no `out`, the words are skipped, which takes a fraction of the time. */
static void take_twisted(hp_mt19937 *mt, uint32_t *restrict out, int64_t count)
{
    for (int64_t done = 0, run; done < count; done += run, mt->next += run) {
        if (mt->next >= KEY_WORDS)
            twist(mt->key), mt->next = 0;
        run = count - done < KEY_WORDS - mt->next ? count - done : KEY_WORDS - mt->next;
        const uint32_t *key = mt->key + mt->next;
#pragma omp simd
        for (int64_t k = 0; k < (out ? run : 0); ++k) {
            uint32_t y = key[k] ^ key[k] >> 11;
            y ^= y << 7 & 0x9d2c5680u;
            y ^= y << 15 & 0xefc60000u;
            out[done + k] = y ^ y >> 18;
        }
    }
}

/* Words of 32 bits. PCG64 gives the low half of each of its own, and keeps the high one for the next draw. */
static void take_narrow(hp_stream *s, uint32_t *out, int64_t count)
{
    if (s->is_twister) {
        take_twisted(&s->mt, out, count);
        return;
    }
    const int64_t kept = count && s->has_half, whole = (count - kept) / 2;
    if (kept && out)
        out[0] = s->half;
    s->has_half -= kept;
    if (out)
        take_wide(s, out + kept, whole);
    else
        skip_wide(&s->pcg, whole);
    if (whole)
        s->half = permuted(s->pcg.state) >> 32;
    if ((count - kept) % 2) {
        const uint64_t word = next_word(&s->pcg);
        s->has_half = 1, s->half = word >> 32;
        if (out)
            out[count - 1] = (uint32_t)word;
    }
}
