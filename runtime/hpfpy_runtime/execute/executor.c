/* The loop over a rank program's operations, and its messages. */
#include <string.h>
#include <time.h>

#include "executor.h"

enum { END, RUN, SPREAD, PACK, UNPACK, RESET, RECEIVE, SEND, WAIT, PROGRESS, BROADCAST, GATHER, REDUCE, YIELD };
enum { FROM_OPERANDS, FROM_VALUES, FROM_ARENA, CONSTANT };
enum { REDUCTION_TAG = 8, UNUSED_TAG = 9 };

/* The arena starts with the frames, which are the arguments of all kernels, each word made as its `source`
   says. `places`, `requests` and `workspace` are offsets into it. Those in operations count from `base`. */
typedef struct {
    hp_reduction reduction;
    hp_result *results;
    int64_t places, requests, workspace, base, words;
    struct { int64_t source, value; } frames[];
} hp_header;

/* An operation takes `words` in all. Those that move a message name its place in memory. */
typedef struct { int64_t code, words, place, fields[]; } hp_operation;

typedef struct { _Alignas(16) char opaque[64]; } mpi_status;

/* Handles are ints in MPICH and pointers in Open MPI. */
#define CALL_MPI(function, parameters, ...) \
    do { \
        int error; \
        if (job->handle_bytes == sizeof(int)) { \
            typedef int handle; \
            error = ((int (*) parameters)job->function)(__VA_ARGS__); \
        } else { \
            typedef void *handle; \
            error = ((int (*) parameters)job->function)(__VA_ARGS__); \
        } \
        job->mpi_error = error ? error : job->mpi_error; \
    } while (0)
#define COMM (handle)(intptr_t)job->comm
#define BYTE (handle)(intptr_t)job->byte

void hp_start_sending(hp_job *job, void *data, int bytes, int peer, int tag, int64_t *request)
{
    CALL_MPI(isend, (void *, int, handle, int, int, handle, void *), data, bytes, BYTE, peer, tag, COMM, request);
}

void hp_start_receiving(hp_job *job, void *data, int bytes, int peer, int tag, int64_t *request)
{
    CALL_MPI(irecv, (void *, int, handle, int, int, handle, void *), data, bytes, BYTE, peer, tag, COMM, request);
}

void hp_finish(hp_job *job, int64_t *request)
{
    mpi_status status;
    int error = ((int (*)(void *, void *))job->wait)(request, &status);
    job->mpi_error = error ? error : job->mpi_error;
}

void hp_broadcast(hp_job *job, void *data, int bytes, int root)
{
    CALL_MPI(bcast, (void *, int, handle, int, handle), data, bytes, BYTE, root, COMM);
}

/* Send `outgoing` and receive `incoming`, either of which may be null. */
static void swap(hp_job *job, void *outgoing, void *incoming, int bytes, int peer)
{
    int64_t requests[2];
    if (incoming)
        hp_start_receiving(job, incoming, bytes, peer, REDUCTION_TAG, requests);
    if (outgoing) {
        hp_start_sending(job, outgoing, bytes, peer, REDUCTION_TAG, requests + 1);
        hp_finish(job, requests + 1);
    }
    if (incoming)
        hp_finish(job, requests);
}

/* The stamp after the last result is a status, of which the first that is not 0 counts. */
static void fold(const hp_reduction *reduction, hp_result *lower, const hp_result *higher)
{
    hp_fold_results(reduction, lower, higher);
    if (!lower[reduction->count].stamp)
        lower[reduction->count].stamp = higher[reduction->count].stamp;
}

/* Recursive doubling. The lower ranks' part is always the left operand, so all get the same bits. The first
   ranks pair up beforehand, until a power of two is left. */
static void reduce(hp_job *job, const hp_reduction *reduction, hp_result *own)
{
    hp_result theirs[reduction->count + 1];
    const int rank = job->rank, bytes = sizeof theirs;
    int players = 1;
    while (2 * players <= job->size)
        players *= 2;
    const int pairs = job->size - players, paired = rank < 2 * pairs, seat = paired ? rank / 2 : rank - pairs;
    own[reduction->count].stamp = job->status;
    if (paired && rank % 2) {
        swap(job, own, 0, bytes, rank - 1);
        swap(job, 0, own, bytes, rank - 1);
    } else {
        if (paired) {
            swap(job, 0, theirs, bytes, rank + 1);
            fold(reduction, own, theirs);
        }
        for (int bit = 1; bit < players; bit *= 2) {
            const int other = seat ^ bit;
            swap(job, own, theirs, bytes, other < pairs ? 2 * other : other + pairs);
            if (other < seat) {
                fold(reduction, theirs, own);
                memcpy(own, theirs, bytes);
            } else
                fold(reduction, own, theirs);
        }
        if (paired)
            swap(job, own, 0, bytes, rank + 1);
    }
    job->status = own[reduction->count].stamp;
}

double hp_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* Move the pieces that make up the rest of an operation. */
static void move(const hp_operation *op, const int64_t *pieces, const hp_slot *frames, char *packed, int direction)
{
    while (pieces < (const int64_t *)op + op->words) {
        const hp_piece *piece = (const hp_piece *)pieces;
        hp_move_piece(piece, frames, packed + piece->offset, direction);
        pieces = (const int64_t *)(piece->axes + piece->ndim);
    }
}

/* Run a program from its start, or from where it yielded to Python. Returns 0 at the end, or else where to
   resume. After a kernel has failed no more are run, but messages still flow, so that no rank is left waiting. */
int64_t hp_execute(const int64_t *code, const hp_slot *operands, const hp_slot *values, char *arena, hp_job *job,
                   int64_t resume)
{
    const hp_header *header = (const hp_header *)code;
    const hp_reduction *reduction = &header->reduction;
    hp_slot *frames = (hp_slot *)arena;
    char **places = (char **)(arena + header->places);
    int64_t *requests = (int64_t *)(arena + header->requests);
    char *workspace = arena + header->workspace;
    arena += header->base;
    const int64_t *next = resume ? code + resume : (const int64_t *)(header->frames + header->words);
    if (!resume) {
        for (int64_t k = 0; k < header->words; ++k) {
            const int64_t source = header->frames[k].source, value = header->frames[k].value;
            frames[k].u = source == FROM_OPERANDS ? operands[value].u
                          : source == FROM_VALUES ? values[value].u
                                                  : value + (source == FROM_ARENA ? (uintptr_t)arena : 0);
        }
        memcpy(header->results, reduction->initial, reduction->count * sizeof(hp_result));
        job->status = 0;
    }
    while (!job->mpi_error) {
        const hp_operation *op = (const hp_operation *)next;
        const int64_t *field = op->fields;
        next += op->words;
        switch (op->code) {
        case END:
            return 0;
        case YIELD:
            return next - code;
        case RUN:
        case SPREAD: {
            const double started = job->timed ? hp_seconds() : 0;
            if (op->code == SPREAD)
                job->status = hp_run_moving((const hp_moving *)field, job, frames, reduction, header->results, workspace);
            else if (!job->status)
                job->status = hp_run_tasks((const hp_run *)field, job, frames, reduction, header->results, workspace);
            if (job->timed)
                job->computing += (job->computed_until = hp_seconds()) - started;
            break;
        }
        case PACK: /* offset into the arena, whether it may stay in the array, pieces */
            places[op->place] = field[1] ? hp_contiguous((const hp_piece *)(field + 2), frames) : 0;
            if (!places[op->place])
                move(op, field + 2, frames, places[op->place] = arena + field[0], HP_PACK);
            break;
        case UNPACK: /* offset into the arena, whether it may have arrived in the array, pieces */
            if (!field[1] || places[op->place] == arena + field[0])
                move(op, field + 2, frames, arena + field[0], HP_UNPACK);
            break;
        case RESET: /* a value of two words, pieces */
            move(op, field + 2, frames, (char *)field, HP_RESET);
            break;
        case RECEIVE: /* offset into the arena, whether it may arrive in the array, bytes, peer, tag, request, piece */
            places[op->place] = field[1] ? hp_contiguous((const hp_piece *)(field + 6), frames) : 0;
            if (!places[op->place])
                places[op->place] = arena + field[0];
            hp_start_receiving(job, places[op->place], field[2], field[3], field[4], requests + field[5]);
            break;
        case SEND: /* bytes, peer, tag, request */
            hp_start_sending(job, places[op->place], field[0], field[1], field[2], requests + field[3]);
            break;
        case WAIT: /* requests */
            for (; field < next; ++field)
                hp_finish(job, requests + *field);
            break;
        case PROGRESS: /* times. MPI moves data only while it is called. */
            for (int64_t k = 0; k < field[0]; ++k) {
                int found;
                mpi_status status;
                CALL_MPI(iprobe, (int, int, handle, int *, void *), job->rank, UNUSED_TAG, COMM, &found, &status);
            }
            break;
        case BROADCAST: /* offset into the arena, bytes, root */
            hp_broadcast(job, arena + field[0], field[1], field[2]);
            break;
        case GATHER: /* offsets of this rank's part and of all parts, bytes, and as ints each rank's bytes and start */
            CALL_MPI(allgatherv, (void *, int, handle, void *, void *, void *, handle, handle), arena + field[0],
                     field[2], BYTE, arena + field[1], (void *)(intptr_t)field[3], (void *)(intptr_t)field[4], BYTE, COMM);
            break;
        case REDUCE:
            reduce(job, reduction, header->results);
            break;
        }
    }
    return 0;
}
