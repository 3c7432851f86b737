/* Fourier transforms along one axis of an array, which the runtime's fourier.c makes. */
enum { HP_TO_COMPLEX, HP_TO_HALF, HP_TO_REAL };
enum { HP_ALONG = -1, HP_MAX_AXES = 32 };

/* Each element of an array is `parts` numbers of `bytes`. Each axis follows a dim of the box, or is HP_ALONG. */
typedef struct { int parts, bytes, dims[HP_MAX_AXES]; } hp_side;

/* The transform has `sign` in its exponent, and is divided by this `power` of its length. */
typedef struct { int ndim, kind, sign; double power; hp_side to, from; } hp_fourier;

/* `args` starts with the result and the operand. `sizes` has the extents of the dims, and then the operand's
   length and the transform's. */
__attribute__((visibility("hidden"))) int64_t hp_transform(const hp_fourier *form, const int64_t *box,
                                                           const hp_slot *args, const int64_t *sizes);
