/* Stacks of small linear systems, one in each lane of a vector. See library/systems.py. */
#include "executor.h"

enum { SYSTEM_LANES = 4, MAX_ORDER = 16 };

typedef double hp_entries __attribute__((vector_size(8 * SYSTEM_LANES)));
typedef int64_t hp_choices __attribute__((vector_size(8 * SYSTEM_LANES)));

/* The steps to the next matrix, row and column are in elements. */
typedef struct { double *start; int64_t matrix, row, column; } hp_stack;

#define MAGNITUDE(x) ((hp_entries)((hp_choices)(x) & INT64_MAX))

/* Gaussian elimination with partial pivoting, where a swap is a blend. The solutions replace the right sides.
   Returns whether every pivot is far from zero. */
static int eliminate(int64_t n, int64_t width, hp_entries m[][2 * MAX_ORDER])
{
    hp_entries total = {0};
    hp_choices is_regular = total == 0;
    for (int64_t i = 0; i < n; ++i)
        for (int64_t j = 0; j < n; ++j)
            total += MAGNITUDE(m[i][j]);
    for (int64_t k = 0; k < n; ++k) {
        for (int64_t i = k + 1; i < n; ++i) {
            const hp_choices swaps = MAGNITUDE(m[i][k]) > MAGNITUDE(m[k][k]);
            for (int64_t j = swaps[0] | swaps[1] | swaps[2] | swaps[3] ? k : width; j < width; ++j) {
                const hp_choices change = ((hp_choices)m[i][j] ^ (hp_choices)m[k][j]) & swaps;
                m[i][j] = (hp_entries)((hp_choices)m[i][j] ^ change), m[k][j] = (hp_entries)((hp_choices)m[k][j] ^ change);
            }
        }
        is_regular &= MAGNITUDE(m[k][k]) > 0x1p-46 * total + 0x1p-1000;
        m[k][k] = 1 / m[k][k];
        for (int64_t i = k + 1; i < n; ++i) {
            const hp_entries factor = m[i][k] * m[k][k];
            for (int64_t j = k + 1; j < width; ++j)
                m[i][j] -= factor * m[k][j];
        }
    }
    for (int64_t k = n - 1; k >= 0; --k)
        for (int64_t j = n; j < width; ++j) {
            m[k][j] *= m[k][k];
            for (int64_t i = 0; i < k; ++i)
                m[i][j] -= m[i][k] * m[k][j];
        }
    return is_regular[0] & is_regular[1] & is_regular[2] & is_regular[3] & 1;
}

/* `count` systems of order `n` with so many right `sides`. The stacks are their matrices, those sides, and the
   solutions. Returns 0 if a matrix may be singular. */
int64_t hp_solve_stack(int64_t count, int64_t n, int64_t sides, const hp_stack *stacks)
{
    hp_entries m[MAX_ORDER][2 * MAX_ORDER];
    for (int64_t first = 0; first < count; first += SYSTEM_LANES) {
        double *at[3][SYSTEM_LANES];
        for (int lane = 0; lane < SYSTEM_LANES; ++lane)
            for (int s = 0; s < 3; ++s) /* Spare lanes repeat the last system. */
                at[s][lane] = stacks[s].start + (first + lane < count ? first + lane : count - 1) * stacks[s].matrix;
        for (int s = 0; s < 2; ++s)
            for (int64_t i = 0; i < n; ++i)
                for (int64_t j = 0, place = i * stacks[s].row; j < (s ? sides : n); ++j, place += stacks[s].column)
                    m[i][s * n + j] = (hp_entries){at[s][0][place], at[s][1][place], at[s][2][place], at[s][3][place]};
        if (!eliminate(n, n + sides, m))
            return 0;
        for (int64_t i = 0; i < n; ++i)
            for (int64_t j = 0; j < sides; ++j)
                for (int lane = 0; lane < SYSTEM_LANES; ++lane)
                    at[2][lane][i * stacks[2].row + j * stacks[2].column] = m[i][n + j][lane];
    }
    return 1;
}
