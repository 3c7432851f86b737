/* Moving and combining array elements: packing, unpacking, private copies and scalar results. */
#include <string.h>

#include "executor.h"

#define EACH(T, value) \
    for (int64_t k = 0; k < count; ++k) { \
        const T a = ((T *)to)[k], b = ((const T *)from)[k]; \
        ((T *)to)[k] = value; \
    } \
    return

#define INTEGERS(bits) \
    case bits / 8: \
        switch (how->op) { \
        case HP_SUM: EACH(uint##bits##_t, a + b); \
        case HP_PRODUCT: EACH(uint##bits##_t, (uint64_t)a * b); \
        case HP_AND: EACH(uint##bits##_t, a & b); \
        case HP_OR: EACH(uint##bits##_t, a | b); \
        case HP_XOR: EACH(uint##bits##_t, a ^ b); \
        } \
        if (how->kind == HP_SIGNED) { EACH(int##bits##_t, (a < b) == least ? a : b); } \
        EACH(uint##bits##_t, (a < b) == least ? a : b)

#define REALS(T) \
    if (how->op == HP_SUM) { \
        count *= how->kind == HP_COMPLEX ? 2 : 1; \
        EACH(T, a + b); \
    } \
    if (how->kind == HP_COMPLEX) { \
        for (int64_t k = 0; k < count; ++k) { \
            T *a = (T *)to + 2 * k, x = a[0], y = a[1], u = ((const T *)from)[2 * k], v = ((const T *)from)[2 * k + 1]; \
            a[0] = x * u - y * v, a[1] = x * v + y * u; \
        } \
        return; \
    } \
    if (how->op == HP_PRODUCT) { EACH(T, a * b); } \
    EACH(T, a != a || (least ? a < b : a > b) ? a : b)

/* to[k] = op(to[k], from[k]), as NumPy's ufuncs do it. */
static void combine(const hp_combiner *how, char *restrict to, const char *restrict from, int64_t count)
{
    const int least = how->op == HP_MIN;
    if (how->op == HP_STORE) {
        memcpy(to, from, count * how->bytes);
        return;
    }
    if (how->kind == HP_SIGNED || how->kind == HP_UNSIGNED)
        switch (how->bytes) { INTEGERS(8); INTEGERS(16); INTEGERS(32); INTEGERS(64); }
    if (how->bytes == (how->kind == HP_COMPLEX ? 8 : 4)) { REALS(float); }
    REALS(double);
}

void hp_fold_results(const hp_reduction *reduction, hp_result *total, const hp_result *part)
{
    for (int64_t k = 0; k < reduction->count; ++k)
        if (reduction->combiners[k].op != HP_LAST)
            combine(&reduction->combiners[k], total[k].value, part[k].value, 1);
        else if (part[k].stamp >= total[k].stamp)
            total[k] = part[k];
}

static inline void copy_element(char *to, const char *from, int64_t bytes)
{
    if (bytes == 8)
        memcpy(to, from, 8);
    else if (bytes == 4)
        memcpy(to, from, 4);
    else
        memcpy(to, from, bytes);
}

static void repeat_element(char *to, const char *value, int64_t bytes, int64_t count)
{
    copy_element(to, value, bytes);
    for (int64_t done = 1; done < count; done *= 2)
        memcpy(to + done * bytes, to, (done < count - done ? done : count - done) * bytes);
}

/* How far coordinate `at` of an axis lies into the array that `words` describe (see driver.h). */
static inline int64_t distance(const hp_slot *words, int64_t ndim, int64_t axis, int64_t at)
{
    return axis == ndim - 1 ? at : (axis ? at : at & words[1].i) * words[2 + axis].i;
}

static inline char *element(const hp_slot *words, int64_t offset, int64_t bytes)
{
    return (char *)(uintptr_t)(words[0].u + (uint64_t)(offset * bytes));
}

static char *move_row(const hp_combiner *how, char *row, char *packed, int64_t count, int direction)
{
    if (direction == HP_RESET) {
        repeat_element(row, packed, how->bytes, count);
        return packed;
    }
    if (count == 1 && how->op == HP_STORE)
        copy_element(direction == HP_PACK ? packed : row, direction == HP_PACK ? row : packed, how->bytes);
    else if (direction == HP_PACK)
        memcpy(packed, row, count * how->bytes);
    else
        combine(how, row, packed, count);
    return packed + count * how->bytes;
}

static char *move_axis(const hp_piece *piece, const hp_slot *words, int64_t axis, int64_t offset, char *packed,
                       int direction)
{
    const hp_combiner *how = &piece->combiner;
    const hp_axis along = piece->axes[axis];
    const int last = axis == piece->ndim - 1;
    if (last && !along.list)
        return move_row(how, element(words, offset + along.start, how->bytes), packed, along.count, direction);
    for (int64_t k = 0; k < along.count; ++k) {
        int64_t at = offset + distance(words, piece->ndim, axis, along.list ? along.list[k] : along.start + k);
        packed = last ? move_row(how, element(words, at, how->bytes), packed, 1, direction)
                      : move_axis(piece, words, axis + 1, at, packed, direction);
    }
    return packed;
}

/* For HP_RESET, `packed` is the one value that all the elements get. */
void hp_move_piece(const hp_piece *piece, const hp_slot *frames, char *packed, int direction)
{
    if (piece->ndim)
        move_axis(piece, frames + piece->frame, 0, 0, packed, direction);
    else
        move_row(&piece->combiner, frames[piece->frame].p, packed, 1, direction);
}

/* Where the piece starts, if it is one stretch of memory. */
char *hp_contiguous(const hp_piece *piece, const hp_slot *frames)
{
    const hp_slot *words = frames + piece->frame;
    int64_t offset = 0, inner = 1;
    for (int64_t axis = piece->ndim - 1; axis >= 0; --axis) {
        const hp_axis along = piece->axes[axis];
        if (along.list || (along.count > 1 && distance(words, piece->ndim, axis, 1) != inner))
            return 0;
        offset += distance(words, piece->ndim, axis, along.start);
        inner *= along.count;
    }
    return element(words, offset, piece->combiner.bytes);
}

/* The arguments of the executor's own kernels. After them come the words of the target, then those of the
   source, or the value to fill with. */
typedef struct { hp_combiner combiner; int64_t ndim; hp_slot target[]; } hp_operands;

static void sweep(const hp_operands *given, const int64_t *box, int64_t axis, int64_t to, int64_t from, int fills)
{
    const int64_t ndim = given->ndim, bytes = given->combiner.bytes;
    const hp_slot *target = given->target, *source = target + (ndim < 2 ? 1 : ndim + 1);
    const int64_t low = ndim ? box[2 * axis] : 0, high = ndim ? box[2 * axis + 1] : 1;
    if (axis < ndim - 1)
        for (int64_t at = low; at < high; ++at)
            sweep(given, box, axis + 1, to + distance(target, ndim, axis, at),
                  fills ? 0 : from + distance(source, ndim, axis, at), fills);
    else if (fills)
        repeat_element(element(target, to + low, bytes), (const char *)source, bytes, high - low);
    else
        combine(&given->combiner, element(target, to + low, bytes), element(source, from + low, bytes), high - low);
}

int64_t hp_fill(HP_PARAMETERS)
{
    (void)results;
    sweep((const hp_operands *)args, box, 0, 0, 0, 1);
    return 0;
}

int64_t hp_fold(HP_PARAMETERS)
{
    (void)results;
    sweep((const hp_operands *)args, box, 0, 0, 0, 0);
    return 0;
}
