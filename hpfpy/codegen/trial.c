/* A kernel in the manner of generated ones, to try a C compiler with. It follows the support code.
   Its operands come from memory, so that it is the compiled loops that compute, not the optimizer. */
int64_t hp_trial(HP_PARAMETERS)
{
    const double *restrict x = args[0].p, *restrict y = args[1].p;
    double *restrict out = args[2].p;
    const int64_t n = box[1];
    hp_local local = {0};
    double *restrict sums = hp_reserve(&local, n, sizeof(double));
#pragma omp simd
    for (int64_t i = 0; i < n; ++i) {
        sums[i] = x[i] + y[i];
        out[0 * n + i] = x[i] * x[i] + y[i];
        out[1 * n + i] = x[i] + y[i] - x[i];
        out[2 * n + i] = x[i] / 3;
        out[3 * n + i] = hp_maximum_float64(x[i], y[i]);
        out[4 * n + i] = hp_exp_float64(x[i]);
        out[5 * n + i] = hp_log_float64(x[i]);
    }
    for (int64_t i = 0; i < n; ++i) {
        out[6 * n + i] = __builtin_sin(y[i]);
        out[7 * n + i] = sums[i] * 0 + 0;
        out[8 * n + i] = args[3].i + (i & 1) > args[3].i;
    }
    __builtin_free(local.start);
    return 0;
}
