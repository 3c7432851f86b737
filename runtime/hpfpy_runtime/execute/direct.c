/* What direct code calls (see direct.py): arrays that count their holders, and launches that need no plan. */
#include <stdlib.h>
#include <string.h>

#include "executor.h"

enum { LINE = 64, PAGE = 4096, MAX_SPARE = 32, MAX_KEY = 24, ROUNDS_PER_LOOK = 8, MAX_NOTES = 4096, NOTE_WORDS = 16 };
/* An array of this size that may outlive the run gets Python's memory, which spares a copy; but only so many. */
enum { WORTH_ASKING = 64 << 10, MAX_ASKED = 16 };
enum { FOLDING_WORK = 4 }; /* The operations that clear a word of a thread's copy, and add it in. */
static const double TURN_SECONDS = 0.05; /* Then Python gets a turn, in which it handles signals. */

typedef struct hp_block { struct hp_block *next; int64_t holders, room, is_pythons; char *data; } hp_block;

/* `count` of the `words` describe it to kernels. It is Python's array number `given`, or lies in `block`. */
typedef struct {
    hp_slot words[1 + HP_DIRECT_AXES];
    int64_t count, given;
    hp_block *block;
    int64_t shape[HP_DIRECT_AXES];
} hp_array;
_Static_assert(sizeof(hp_array) == HP_ARRAY_WORDS * sizeof(hp_slot), "direct code subscripts the arrays itself");

/* Threads may split the `cuts` dims that `cut` lists. The kernel takes its `request` first, if it has one:
   that begins with a pointer to the shape of its array. Python has found it `ready` to run for the values in `key`. */
typedef struct {
    hp_kernel kernel;
    hp_reduction reduction;
    int64_t dims, cuts, cut[HP_DIRECT_AXES], ready, request;
    hp_slot key[MAX_KEY];
} hp_site;

struct hp_direct {
    hp_job *job;
    hp_array *arrays;
    hp_site *sites;
    char *workspace;
    hp_result *results;
    hp_slot (*notes)[NOTE_WORDS];
    int64_t noted, arrays_count, threads, least, each, grain, site, place, served, rounds, spares, made, asked;
    char *offered;
    hp_block *spare;
    double since;
};

static void let_go(hp_direct *run, hp_block *block)
{
    if (!block || --block->holders)
        return;
    block->next = run->spare, run->spare = block;
    if (++run->spares <= MAX_SPARE)
        return;
    while (block->next->next)
        block = block->next;
    free(block->next), block->next = 0, --run->spares;
}

/* The latest to be let go is the likeliest to be in cache. */
static hp_block *reuse(hp_direct *run, int64_t bytes, int is_pythons)
{
    for (hp_block **link = &run->spare, *block; (block = *link); link = &block->next)
        if (block->is_pythons == is_pythons && bytes <= block->room
            && block->room <= (is_pythons ? bytes : 2 * bytes + PAGE)) {
            *link = block->next, --run->spares;
            return block;
        }
    return 0;
}

/* Sizes that creep upwards find room. Large arrays start at different offsets into a page, and so fall in
   different cache sets. */
static hp_block *make(hp_direct *run, int64_t bytes)
{
    const int64_t room = bytes + bytes / 8, offset = bytes < 4 * PAGE ? 0 : 17 * run->made++ % 64 * LINE;
    hp_block *block = malloc(sizeof *block + (run->offered ? 0 : LINE + offset + room));
    if (block && run->offered)
        *block = (hp_block){.room = bytes, .is_pythons = 1, .data = run->offered};
    else if (block)
        *block = (hp_block){.room = room, .data = (char *)((uintptr_t)(block + 1) / LINE * LINE + LINE + offset)};
    run->offered = 0;
    return block;
}

void hp_drop(hp_direct *run, int64_t variable)
{
    hp_array *array = run->arrays + variable;
    let_go(run, array->block);
    array->block = 0, array->given = -1;
}

int64_t hp_new(hp_direct *run, int64_t variable, int64_t itemsize, int flags, int64_t ndim, const int64_t *shape)
{
    hp_array *array = run->arrays + variable;
    int64_t count = 1, bytes, overflows = 0;
    hp_drop(run, variable);
    array->words[1].i = -1;
    for (int64_t axis = ndim - 1; axis >= 0; --axis) {
        if (axis < ndim - 1)
            array->words[2 + axis].i = count;
        overflows |= __builtin_mul_overflow(count, array->shape[axis] = shape[axis], &count);
    }
    if (overflows || __builtin_mul_overflow(count, itemsize, &bytes) || bytes > INT64_MAX / 4)
        return HP_NO_MEMORY;
    if (flags & HP_LASTING && bytes >= WORTH_ASKING && !run->offered && !(array->block = reuse(run, bytes, 1))
        && run->asked++ < MAX_ASKED)
        return HP_ASKS;
    if (!array->block && (run->offered || !(array->block = reuse(run, bytes, 0))) && !(array->block = make(run, bytes)))
        return HP_NO_MEMORY;
    array->block->holders = 1, array->words[0].p = array->block->data;
    if (flags & HP_ZEROED)
        memset(array->block->data, 0, bytes);
    return 0;
}

void hp_bind(hp_direct *run, int64_t count, const int64_t *targets, const int64_t *sources)
{
    hp_array moved[count];
    for (int64_t k = 0; k < count; ++k)
        if (sources[k] >= 0 && (moved[k] = run->arrays[sources[k]]).block)
            ++moved[k].block->holders;
    for (int64_t k = 0; k < count; ++k) {
        hp_drop(run, targets[k]);
        if (sources[k] >= 0)
            run->arrays[targets[k]] = moved[k];
    }
}

/* The first dim that gives every thread several positions, or else the longest. */
static int64_t dim_to_cut(const hp_site *site, const int64_t *box, int64_t threads)
{
    int64_t best = -1, longest = 0;
    for (int64_t k = 0; k < site->cuts && longest < 4 * threads; ++k) {
        const int64_t dim = site->cut[k], extent = box[2 * dim + 1] - box[2 * dim];
        if (extent > longest)
            best = dim, longest = extent;
    }
    return best;
}

/* A launch in which every thread but the first adds to its own copies of some arrays. */
typedef struct {
    const hp_site *site;
    const int64_t *box, *variables;
    const char *sums;
    const hp_slot *frame;
    int64_t operands, frame_length;
} hp_summing;

static int64_t words_of(const hp_array *array, int sum)
{
    const int64_t row = array->count > 1 ? array->words[2].i : 1;
    return sum == HP_NO_SUM ? 0 : array->shape[0] * row * (sum == HP_COMPLEX_SUM ? 2 : 1);
}

static int64_t in_whole_lines(int64_t words) { return words ? (words / 8 + 2) * 8 : 0; }

/* Those of one thread's copies. None if an array is Python's, whose shape is not known here. */
static int64_t words_summed(const hp_direct *run, const hp_summing *launch)
{
    int64_t total = 0;
    for (int64_t k = 0; k < launch->operands; ++k) {
        const hp_array *array = run->arrays + launch->variables[k];
        if (launch->sums[k] && !array->block)
            return 0;
        total += in_whole_lines(words_of(array, launch->sums[k]));
    }
    return total;
}

static int64_t threads_to_sum(const hp_direct *run, const int64_t *box, double operations, int64_t words)
{
    int64_t threads = words ? run->threads : 1;
    while (threads > 1 && (threads > box[1] - box[0] || threads * (run->least + FOLDING_WORK * words * threads) > operations))
        --threads;
    return threads;
}

static int64_t sum_apart(hp_direct *run, const hp_summing *launch, int64_t threads, hp_slot *copies)
{
    const int64_t *box = launch->box, width = 3 + 2 * launch->site->dims, length = launch->frame_length;
    int64_t calls[threads][width], numbers[threads + 1];
    hp_slot frames[threads][length], *copy = copies;
    for (int64_t task = 0; task < threads; ++task) {
        int64_t *call = calls[task];
        memcpy(call + 3, box, (width - 3) * sizeof *box), memcpy(frames[task], launch->frame, sizeof frames[task]);
        call[0] = (intptr_t)launch->site->kernel, call[1] = task * length, call[2] = 0, numbers[task] = task;
        call[3] = box[0] + (box[1] - box[0]) * task / threads, call[4] = box[0] + (box[1] - box[0]) * (task + 1) / threads;
        for (int64_t k = 0, slot = 0; task && k < launch->operands; slot += run->arrays[launch->variables[k++]].count)
            if (launch->sums[k])
                frames[task][slot].p = copy, copy += in_whole_lines(words_of(run->arrays + launch->variables[k], launch->sums[k]));
    }
    numbers[threads] = threads;
    const hp_run tasks = {width, threads, threads, calls[0], numbers, 0, 0, numbers, numbers};
    const int64_t status = hp_run_tasks(&tasks, run->job, frames[0], &launch->site->reduction, run->results, run->workspace);
    copy = copies;
    for (int64_t turn = 0; turn < (threads - 1) * launch->operands; ++turn) {
        const int64_t k = turn % launch->operands;
        const hp_array *array = run->arrays + launch->variables[k];
        const int64_t words = words_of(array, launch->sums[k]);
        if (launch->sums[k] == HP_INTEGER_SUM)
            for (int64_t n = 0; n < words; ++n)
                ((int64_t *)array->words[0].p)[n] += copy[n].i;
        else
            for (int64_t n = 0; n < words; ++n)
                ((double *)array->words[0].p)[n] += copy[n].d;
        copy += in_whole_lines(words);
    }
    free(copies);
    return status;
}

int64_t hp_launch(hp_direct *run, int64_t number, const int64_t *box, int64_t work, int64_t operands,
                  const int64_t *variables, int64_t count, const hp_slot *values, const char *sums)
{
    const hp_site *site = run->sites + number;
    hp_slot frame[1 + operands * (1 + HP_DIRECT_AXES) + count], *next = frame;
    double operations = work;
    for (int64_t k = 0; k < site->reduction.count; ++k)
        run->results[k] = site->reduction.initial[k];
    for (int64_t d = 0; d < site->dims; ++d) {
        if (box[2 * d] >= box[2 * d + 1])
            return 0;
        operations *= box[2 * d + 1] - box[2 * d];
    }
    if (site->request)
        next++->i = site->request, *(const int64_t **)site->request = run->arrays[*variables].shape;
    for (int64_t k = 0; k < operands; ++k) { /* A copy of fixed length takes a few instructions. */
        const hp_array *array = run->arrays + variables[k];
        memcpy(next, array->words, sizeof array->words), next += array->count;
    }
    for (int64_t k = 0; k < count; ++k)
        next[k] = values[k];
    if (operations < 2 * run->least)
        return site->kernel(box, frame, run->results);
    if (sums) {
        const hp_summing launch = {site, box, variables, sums, frame, operands, next + count - frame};
        const int64_t words = words_summed(run, &launch), threads = threads_to_sum(run, box, operations, words);
        hp_slot *copies = threads > 1 ? calloc((threads - 1) * words, sizeof *copies) : 0;
        if (copies)
            return sum_apart(run, &launch, threads, copies);
    }
    const hp_spread spread = {
        site->kernel, 0, site->dims, dim_to_cut(site, box, run->threads), run->threads, run->least, run->each, run->grain};
    return hp_run_spread(&spread, box, work, run->job, frame, &site->reduction, run->results, run->workspace);
}

const hp_result *hp_results(const hp_direct *run) { return run->results; }

int hp_is_new(hp_direct *run, int64_t number, int64_t count, const hp_slot *values)
{
    hp_site *site = run->sites + number;
    run->served = 0;
    if (count > MAX_KEY)
        return 1;
    if (site->ready && !memcmp(site->key, values, count * sizeof *values))
        return 0;
    memcpy(site->key, values, count * sizeof *values);
    return 1;
}

int hp_is_served(const hp_direct *run) { return run->served; }

int hp_note(hp_direct *run, int64_t site, int64_t count, const hp_slot *values)
{
    hp_slot *note = run->notes[run->noted++];
    note->i = site;
    memcpy(note + 1, values, count * sizeof *values);
    return run->noted == MAX_NOTES;
}

int hp_is_due(hp_direct *run)
{
    if (++run->rounds % ROUNDS_PER_LOOK)
        return 0;
    const double now = hp_seconds();
    if (run->rounds == ROUNDS_PER_LOOK)
        run->since = now;
    return now - run->since > TURN_SECONDS && (run->since = now, 1);
}

int64_t hp_leave(hp_direct *run, int64_t site, int64_t place, int64_t status)
{
    run->site = site, run->place = place;
    return status;
}

/* A call of direct code on so many of NumPy's arrays. By NumPy's ABI, an `hp_ndarray` follows their `header`. */
typedef struct { hp_kernel code; const hp_slot *args; int64_t header, count; const char *objects[]; } hp_whole;
typedef struct { char *data; int ndim; const int64_t *shape; } hp_ndarray;

int64_t hp_begin_whole(const hp_whole *call)
{
    hp_direct *run = call->args[0].p;
    for (int64_t k = 0; k < run->arrays_count; ++k)
        hp_drop(run, k);
    for (int64_t k = 0; k < call->count; ++k) {
        const hp_ndarray *given = (const hp_ndarray *)(call->objects[k] + call->header);
        hp_array *array = run->arrays + k;
        array->words[0].p = given->data, array->words[1].i = -1, array->given = k;
        for (int64_t axis = given->ndim - 1, count = 1; axis > 0; --axis)
            array->words[1 + axis].i = count *= given->shape[axis];
    }
    run->rounds = run->place = 0;
    return call->code(&run->place, call->args, 0);
}

void hp_end_direct(hp_direct *run)
{
    for (int64_t k = 0; k < run->arrays_count; ++k)
        hp_drop(run, k);
    for (hp_block *block; (block = run->spare); free(block))
        run->spare = block->next;
    run->spares = run->rounds = run->place = run->asked = 0, run->offered = 0;
}
