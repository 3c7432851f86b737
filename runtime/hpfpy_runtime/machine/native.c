/* The loops that Python cannot run precisely enough: waiting for an instant, and calibration. */
#define _POSIX_C_SOURCE 200809L
#include <sched.h>
#include <stdint.h>
#include <time.h>

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

/* Return when CLOCK_MONOTONIC reaches `instant`: 1, or 0 if it had passed already. */
int hp_wait_until(double instant) {
    double left = instant - now();
    if (left < 0) return 0;
    for (; left > 0; left = instant - now())
        if (left > 100e-6) sched_yield(); /* A rank that shares this core may still be on its way. */
    return 1;
}

/* 16 operations on each element, for data that fit in the first cache. One stream alone would measure
   the latency of an operation, not the rate. */
void hp_arithmetic(double *x, int64_t n, int64_t repeats) {
    enum { STREAMS = 8 };
    n /= STREAMS;
    for (int64_t r = 0; r < repeats; ++r)
#pragma GCC ivdep
        for (int64_t i = 0; i < n; ++i) {
            double y[STREAMS];
            for (int s = 0; s < STREAMS; ++s) y[s] = x[s * n + i];
#pragma GCC unroll 8
            for (int k = 0; k < 8; ++k)
                for (int s = 0; s < STREAMS; ++s) y[s] = 0.5 * y[s] + 0.25;
            for (int s = 0; s < STREAMS; ++s) x[s * n + i] = y[s];
        }
}

/* An addition for each element, which must wait for the one before. */
double hp_recurrence(const double *x, int64_t n) {
    double sum = 0;
    for (int64_t i = 0; i < n; ++i) sum += x[i];
    return sum;
}

/* A division for each element, for data that fit in the first cache. */
void hp_division(double *x, int64_t n, int64_t repeats) {
    for (int64_t r = 0; r < repeats; ++r)
        for (int64_t i = 0; i < n; ++i) x[i] = 2.25 / x[i];
}

/* 24 bytes of traffic for each element. */
void hp_triad(double *restrict a, const double *restrict b, const double *restrict c, int64_t n,
              int64_t repeats) {
    for (int64_t r = 0; r < repeats; ++r) {
        for (int64_t i = 0; i < n; ++i) a[i] = b[i] + 3.0 * c[i];
        __asm__ volatile("" ::: "memory"); /* Keep the repeats. */
    }
}
