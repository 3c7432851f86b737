/* Launches whose boxes are measured as they run (see plan/moving.py). Every rank works out from the same
   measure and the same tables what it sends and receives, and in the same order. */
#include <stdlib.h>
#include <string.h>

#include "executor.h"

enum { MOVING_TAG = 10, MAX_AXES = 64 };

/* A message under way, and the piece that it fills if it is `incoming`. Its bytes follow the piece's axes. */
typedef struct hp_parcel {
    struct hp_parcel *next;
    int64_t request, incoming, bytes;
    char *packed;
    hp_piece *piece;
} hp_parcel;

static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/* A part is its rank, then a start and a stop for each axis. */
static const int64_t *part_of(const hp_touch *touch, int64_t k) { return touch->parts + k * (1 + 2 * touch->ndim); }

/* The positions of `box` at which a write falls in a part. Returns whether there are any. */
static int share_of(const hp_touch *write, const hp_subscript *reach, const int64_t *part, int64_t dims,
                    const int64_t *box, int64_t *share)
{
    memcpy(share, box, 2 * dims * sizeof *box);
    for (int64_t axis = 0; axis < write->ndim; ++axis) {
        const hp_subscript s = reach[write->first + axis];
        const int64_t start = part[1 + 2 * axis], stop = part[2 + 2 * axis];
        if (s.dim >= 0) {
            int64_t *along = share + 2 * s.dim;
            along[0] = larger(along[0], start - s.first), along[1] = smaller(along[1], stop - s.first);
            if (along[0] >= along[1])
                return 0;
        } else if (s.first == s.last && (s.first < start || s.first >= stop))
            return 0;
    }
    return 1;
}

/* Room for what the positions of `share` read of a part, or null if that is nothing. */
static hp_parcel *parcel_for(const hp_touch *read, const hp_subscript *reach, const int64_t *part,
                             const int64_t *share)
{
    hp_axis axes[MAX_AXES];
    int64_t bytes = read->itemsize;
    for (int64_t axis = 0; axis < read->ndim; ++axis) {
        const hp_subscript s = reach[read->first + axis];
        const int64_t start = larger(part[1 + 2 * axis], s.first + (s.dim < 0 ? 0 : share[2 * s.dim]));
        const int64_t stop = smaller(part[2 + 2 * axis], s.last + (s.dim < 0 ? 1 : share[2 * s.dim + 1]));
        if (start >= stop)
            return 0;
        axes[axis] = (hp_axis){stop - start, start, 0};
        bytes *= stop - start;
    }
    const size_t described = sizeof(hp_piece) + read->ndim * sizeof *axes;
    hp_parcel *parcel = malloc(sizeof *parcel + described + bytes);
    if (!parcel)
        abort();
    *parcel = (hp_parcel){.bytes = bytes, .packed = (char *)(parcel + 1) + described, .piece = (void *)(parcel + 1)};
    *parcel->piece = (hp_piece){read->frame, 0, read->ndim, {HP_STORE, HP_UNSIGNED, read->itemsize}};
    memcpy(parcel->piece->axes, axes, read->ndim * sizeof *axes);
    return parcel;
}

static void broadcast_parts(hp_job *job, const hp_touch *read, const hp_subscript *reach, const int64_t *box,
                            const hp_slot *frames)
{
    for (int64_t k = 0; k < read->count; ++k) {
        const int64_t *part = part_of(read, k), root = part[0];
        hp_parcel *parcel = parcel_for(read, reach, part, box);
        if (!parcel)
            continue;
        if (root == job->rank) {
            hp_move_piece(parcel->piece, frames, parcel->packed, HP_PACK);
            job->moved_messages += job->size - 1, job->moved_bytes += (job->size - 1) * parcel->bytes;
        }
        hp_broadcast(job, parcel->packed, parcel->bytes, root);
        if (root != job->rank)
            hp_move_piece(parcel->piece, frames, parcel->packed, HP_UNPACK);
        free(parcel);
    }
}

/* Start the messages between this rank and others that the rank `reader` needs for its `share`. */
static hp_parcel *start_parcels(hp_job *job, const hp_touch *read, const hp_subscript *reach, int64_t reader,
                                const int64_t *share, const hp_slot *frames, hp_parcel *started)
{
    const int incoming = reader == job->rank;
    for (int64_t k = incoming ? 0 : read->own_start; k < (incoming ? read->count : read->own_stop); ++k) {
        const int64_t *part = part_of(read, k);
        hp_parcel *parcel = part[0] == reader ? 0 : parcel_for(read, reach, part, share);
        if (!parcel)
            continue;
        parcel->next = started, parcel->incoming = incoming, started = parcel;
        if (incoming) {
            hp_start_receiving(job, parcel->packed, parcel->bytes, part[0], MOVING_TAG, &parcel->request);
            continue;
        }
        hp_move_piece(parcel->piece, frames, parcel->packed, HP_PACK);
        hp_start_sending(job, parcel->packed, parcel->bytes, reader, MOVING_TAG, &parcel->request);
        ++job->moved_messages, job->moved_bytes += parcel->bytes;
    }
    return started;
}

static void fetch(const hp_moving *launch, hp_job *job, const hp_subscript *reach, const int64_t *box,
                  const hp_slot *frames)
{
    const hp_touch *anchor = launch->anchor;
    int64_t share[2 * launch->spread.dims + 1];
    hp_parcel *started = 0;
    for (const hp_touch *read = launch->reads; read < launch->reads + launch->read_count; ++read) {
        if (read->is_uniform)
            broadcast_parts(job, read, reach, box, frames);
        else
            for (int64_t k = 0; k < anchor->count; ++k)
                if (share_of(anchor, reach, part_of(anchor, k), launch->spread.dims, box, share))
                    started = start_parcels(job, read, reach, part_of(anchor, k)[0], share, frames, started);
    }
    for (hp_parcel *parcel = started; parcel; parcel = started) {
        hp_finish(job, &parcel->request);
        if (parcel->incoming)
            hp_move_piece(parcel->piece, frames, parcel->packed, HP_UNPACK);
        started = parcel->next;
        free(parcel);
    }
}

int64_t hp_run_moving(const hp_moving *launch, hp_job *job, const hp_slot *frames, const hp_reduction *reduction,
                      hp_result *results, char *workspace)
{
    const hp_touch *anchor = launch->anchor;
    int64_t box[2 * launch->spread.dims + 1], share[2 * launch->spread.dims + 1], status = 0;
    hp_subscript reach[launch->subscripts + 1];
    const int64_t work = launch->measure(box, frames + launch->sizes, launch->subscripts ? reach : 0);
    for (int64_t d = 0; d < launch->spread.dims; ++d)
        if (box[2 * d] >= box[2 * d + 1])
            return 0;
    fetch(launch, job, reach, box, frames);
    if (!anchor)
        return hp_run_spread(&launch->spread, box, work, job, frames, reduction, results, workspace);
    for (int64_t k = anchor->own_start; k < anchor->own_stop && !status; ++k)
        if (share_of(anchor, reach, part_of(anchor, k), launch->spread.dims, box, share))
            status = hp_run_spread(&launch->spread, share, work, job, frames, reduction, results, workspace);
    return status;
}
