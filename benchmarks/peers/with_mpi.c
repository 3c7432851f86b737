/* Stencils, solvers and a transpose in C and MPI, tuned by hand in the usual ways: nonblocking halo
 * exchange behind the interior, vectorized inner loops, and blocking for the cache in space.
 *
 * Rank r owns rows [r * n / P, (r + 1) * n / P), of which there must be at least one. The stencils'
 * arrays have a ghost row on each side. */
#include <math.h>
#include <mpi.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __AVX__
#include <immintrin.h>
#endif

typedef int64_t index_t;

static index_t least(index_t a, index_t b) { return a < b ? a : b; }

/* Update the local rows [first, last) of a grid whose other extents are all n. */
typedef void sweep_t(const double *old, double *new, index_t first, index_t last, index_t n, double r);

static void relax(const double *restrict old, double *restrict new, index_t first, index_t last, index_t n,
                  double r) {
    (void)r;
    for (index_t i = first; i < last; ++i)
        for (index_t p = i * n + 1; p < (i + 1) * n - 1; ++p)
            new[p] = 0.25 * (old[p - n] + old[p + n] + old[p - 1] + old[p + 1]);
}

static void conduct(const double *restrict old, double *restrict new, index_t first, index_t last, index_t n,
                    double r) {
    const index_t plane = n * n, band = 1 + (128 << 10) / (8 * n); /* Four bands fit in the second cache. */
    for (index_t j0 = 1; j0 < n - 1; j0 += band)
        for (index_t i = first; i < last; ++i)
            for (index_t j = j0; j < least(j0 + band, n - 1); ++j)
                for (index_t p = i * plane + j * n + 1; p < i * plane + (j + 1) * n - 1; ++p) {
                    double around =
                        old[p - plane] + old[p + plane] + old[p - n] + old[p + n] + old[p - 1] + old[p + 1];
                    new[p] = old[p] + r * (around - 6 * old[p]);
                }
}

static void iterate(sweep_t *sweep, double *old, double *new, index_t rows, index_t n, int row, double r,
                    index_t sweeps) {
    int rank, size;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    const int up = rank > 0 ? rank - 1 : MPI_PROC_NULL, down = rank < size - 1 ? rank + 1 : MPI_PROC_NULL;
    const index_t first = rank > 0 ? 1 : 2, last = rank < size - 1 ? rows + 1 : rows;

    for (index_t s = 0; s < sweeps; ++s) {
        MPI_Request requests[4];
        MPI_Status statuses[4];
        MPI_Irecv(old, row, MPI_DOUBLE, up, 0, MPI_COMM_WORLD, &requests[0]);
        MPI_Irecv(old + (rows + 1) * row, row, MPI_DOUBLE, down, 0, MPI_COMM_WORLD, &requests[1]);
        MPI_Isend(old + row, row, MPI_DOUBLE, up, 0, MPI_COMM_WORLD, &requests[2]);
        MPI_Isend(old + rows * row, row, MPI_DOUBLE, down, 0, MPI_COMM_WORLD, &requests[3]);
        sweep(old, new, 2, rows, n, r);
        MPI_Waitall(4, requests, statuses);
        sweep(old, new, first, least(2, last), n, r);
        if (rows > 1) sweep(old, new, rows, last, n, r);
        double *swap = old;
        old = new;
        new = swap;
    }
}

void jacobi2d(double *a, double *b, index_t rows, index_t n, index_t steps) {
    iterate(relax, a, b, rows, n, (int)n, 0, 2 * steps);
}

void heat3d(double *a, double *b, index_t rows, index_t n, double r, index_t steps) {
    iterate(conduct, a, b, rows, n, (int)(n * n), r, 2 * steps);
}

/* The local rows that are not on the boundary, and the neighbours. */
typedef struct { index_t first, last; int up, down; } block_t;

static block_t block_of(index_t rows) {
    int rank, size;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    return (block_t){rank > 0 ? 1 : 2, rank < size - 1 ? rows + 1 : rows, rank > 0 ? rank - 1 : MPI_PROC_NULL,
                     rank < size - 1 ? rank + 1 : MPI_PROC_NULL};
}

static void exchange(double *u, block_t block, index_t rows, int n) {
    MPI_Request requests[4];
    MPI_Status statuses[4];
    MPI_Irecv(u, n, MPI_DOUBLE, block.up, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Irecv(u + (rows + 1) * n, n, MPI_DOUBLE, block.down, 0, MPI_COMM_WORLD, &requests[1]);
    MPI_Isend(u + n, n, MPI_DOUBLE, block.up, 0, MPI_COMM_WORLD, &requests[2]);
    MPI_Isend(u + rows * n, n, MPI_DOUBLE, block.down, 0, MPI_COMM_WORLD, &requests[3]);
    MPI_Waitall(4, requests, statuses);
}

static double over_all(double value, MPI_Op op) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, op, MPI_COMM_WORLD);
    return value;
}

/* A loop over the interior, in vector lanes that reduce into a variable. */
#define PRAGMA(text) _Pragma(#text)
#define INTERIOR(how) \
    for (index_t i = block.first; i < block.last; ++i) \
        PRAGMA(omp simd how) for (index_t k = i * n + 1; k < (i + 1) * n - 1; ++k)

double jacobi_converging(double *u, double *new, index_t rows, index_t n, double tolerance, index_t most) {
    const block_t block = block_of(rows);
    double change = INFINITY;
    for (index_t step = 0; change > tolerance && step < most; ++step) {
        exchange(u, block, rows, (int)n);
        double largest = 0;
        INTERIOR(reduction(max : largest)) {
            new[k] = 0.25 * (u[k - n] + u[k + n] + u[k - 1] + u[k + 1]);
            const double difference = fabs(new[k] - u[k]);
            largest = difference > largest ? difference : largest;
        }
        change = over_all(largest, MPI_MAX);
        double *swap = u;
        u = new;
        new = swap;
    }
    return change;
}

/* Three passes a step, with each sum in the pass that makes its terms. */
void cg_stencil(double *b, double *x, index_t rows, index_t n, double tolerance, index_t most) {
    const block_t block = block_of(rows);
    const index_t length = (rows + 2) * n;
    double *r = calloc(3 * length, sizeof *r), *p = r + length, *q = p + length, rho = 0;
    exchange(x, block, rows, (int)n);
    INTERIOR(reduction(+ : rho)) {
        p[k] = r[k] = b[k] - (4 * x[k] - x[k - n] - x[k + n] - x[k - 1] - x[k + 1]);
        rho += r[k] * r[k];
    }
    rho = over_all(rho, MPI_SUM);
    for (index_t step = 0; step < most; ++step) {
        double curvature = 0, next = 0;
        exchange(p, block, rows, (int)n);
        INTERIOR(reduction(+ : curvature)) {
            q[k] = 4 * p[k] - p[k - n] - p[k + n] - p[k - 1] - p[k + 1];
            curvature += p[k] * q[k];
        }
        const double alpha = rho / over_all(curvature, MPI_SUM);
        INTERIOR(reduction(+ : next)) {
            x[k] += alpha * p[k];
            r[k] -= alpha * q[k];
            next += r[k] * r[k];
        }
        next = over_all(next, MPI_SUM);
        if (sqrt(next) < tolerance) break;
        const double beta = next / rho;
        INTERIOR() p[k] = r[k] + beta * p[k];
        rho = next;
    }
    free(r);
}

enum { STRIP = 32 };

/* to[j][i] = from[i][j] for i, j < 4. */
static inline void flip_tile(const double *from, index_t from_stride, double *to, index_t to_stride) {
#ifdef __AVX__
    const __m256d a = _mm256_loadu_pd(from), b = _mm256_loadu_pd(from + from_stride);
    const __m256d c = _mm256_loadu_pd(from + 2 * from_stride), d = _mm256_loadu_pd(from + 3 * from_stride);
    const __m256d even = _mm256_unpacklo_pd(a, b), odd = _mm256_unpackhi_pd(a, b);
    const __m256d next_even = _mm256_unpacklo_pd(c, d), next_odd = _mm256_unpackhi_pd(c, d);
    _mm256_storeu_pd(to, _mm256_permute2f128_pd(even, next_even, 0x20));
    _mm256_storeu_pd(to + to_stride, _mm256_permute2f128_pd(odd, next_odd, 0x20));
    _mm256_storeu_pd(to + 2 * to_stride, _mm256_permute2f128_pd(even, next_even, 0x31));
    _mm256_storeu_pd(to + 3 * to_stride, _mm256_permute2f128_pd(odd, next_odd, 0x31));
#else
    for (int i = 0; i < 4; ++i)
        for (int j = 0; j < 4; ++j) to[j * to_stride + i] = from[i * from_stride + j];
#endif
}

/* The same for i < rows and j < columns, of which there are at most STRIP. */
static void flip(const double *restrict from, index_t from_stride, double *restrict to, index_t to_stride,
                 index_t rows, index_t columns) {
    const index_t tall = rows / 4 * 4, wide = columns / 4 * 4;
    for (index_t i = 0; i < tall; i += 4) {
        /* Rows this far apart are beyond the hardware's prefetcher. */
        for (index_t ahead = i + 16; ahead < least(i + 20, rows); ++ahead)
            for (index_t j = 0; j < columns; j += 8) __builtin_prefetch(from + ahead * from_stride + j);
        for (index_t j = 0; j < wide; j += 4)
            flip_tile(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride);
    }
    for (index_t i = wide < columns ? 0 : tall; i < rows; ++i)
        for (index_t j = i < tall ? wide : 0; j < columns; ++j) to[j * to_stride + i] = from[i * from_stride + j];
}

static index_t strip_width(index_t left) { return left < 0 ? 0 : least(left, STRIP); }

/* Blocks travel in strips, transposed as they are packed, so that the two buffers stay in the cache. */
void transpose(const double *a, double *out, double *outgoing, double *incoming, index_t n) {
    int rank, size;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    const index_t mine = rank * n / size, rows = (rank + 1) * n / size - mine;

    for (index_t j = 0; j < rows; j += STRIP)
        flip(a + mine + j, n, out + j * n + mine, n, rows, strip_width(rows - j));
    for (int step = 1; step < size; ++step) {
        const int to = (rank + step) % size, from = (rank - step + size) % size;
        const index_t sent = to * n / size, width = (to + 1) * n / size - sent;
        const index_t received = from * n / size, height = (from + 1) * n / size - received;
        for (index_t j = 0; j <= n / size; j += STRIP) {
            const index_t giving = strip_width(width - j), taking = strip_width(rows - j);
            flip(a + sent + j, n, outgoing, rows, rows, giving);
            MPI_Sendrecv(outgoing, (int)(giving * rows), MPI_DOUBLE, to, 0, incoming, (int)(taking * height),
                         MPI_DOUBLE, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            for (index_t k = 0; k < taking; ++k)
                memcpy(out + (j + k) * n + received, incoming + k * height, height * sizeof *out);
        }
    }
}
