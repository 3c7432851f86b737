/* Following a tape: what the runtime did in one period of a steady loop (see tape.py). */
#include <string.h>

#include "executor.h"

enum { ROUND, EVENT, STORE, EXECUTE, ANSWER };
static const double PAUSE_SECONDS = 0.05; /* Then Python gets a turn, in which it handles signals. */

/* An EVENT is followed by the steps that it sets off.

   EVENT    at the site `number`, whose first `bytes` of values must be those in `data`
   STORE    puts `bytes` of the event's values into the queue, at the offset `number`
   EXECUTE  runs the `code` on the words in `data`, and keeps a copy of its `bytes` of `results` in `kept`
   ANSWER   gives `results` that are known already */
typedef struct {
    int64_t kind, number, bytes;
    const void *data;
    const int64_t *code;
    char *arena;
    hp_result *results, *kept;
} hp_tape_step;

/* The tape ends with a ROUND, after which it starts again. `queue` holds the values of the launches that have
   not run, and `waiting` those at the start of the period, in which `executed` programs have run since. */
struct hp_tape {
    const hp_tape_step *first, *last, *next;
    hp_job *job;
    char *queue, *waiting;
    int64_t waiting_bytes, periods, executed, paused;
    double since;
};

int hp_round(hp_tape *tape)
{
    if (tape->next->kind != ROUND)
        return HP_DIVERGED;
    if (tape->next++ != tape->last)
        return HP_WITHIN_PERIOD;
    tape->next = tape->first, tape->executed = 0;
    memcpy(tape->waiting, tape->queue, tape->waiting_bytes);
    if (!tape->periods++)
        tape->since = hp_seconds();
    else if (hp_seconds() - tape->since > PAUSE_SECONDS)
        tape->paused = 1;
    return HP_NEW_PERIOD;
}

static int is_expected(const hp_tape_step *step, int64_t site, const hp_slot *values)
{
    if (step->kind != EVENT || step->number != (site == HP_ROOM ? HP_ALLOCATION : site))
        return 0;
    if (site != HP_ROOM)
        return !memcmp(step->data, values, step->bytes);
    for (int64_t k = 0; 8 * k < step->bytes; ++k) /* A smaller shape gets the same scratch. */
        if (values[k].i > ((const int64_t *)step->data)[k])
            return 0;
    return 1;
}

const hp_result *hp_event(hp_tape *tape, int64_t site, const hp_slot *values)
{
    static const hp_result nothing;
    const hp_tape_step *step = tape->next;
    const hp_result *results = &nothing;
    if (tape->paused || !is_expected(step, site, values))
        return 0;
    for (++step; step->kind > EVENT; ++step) {
        if (step->kind == STORE) {
            memcpy(tape->queue + step->number, values, step->bytes);
            continue;
        }
        results = step->results;
        if (step->kind == EXECUTE) {
            hp_execute(step->code, step->data, (const hp_slot *)tape->queue, step->arena, tape->job, 0);
            memcpy(step->kept, results, step->bytes);
            ++tape->executed;
            if (tape->job->status || tape->job->mpi_error)
                return 0;
        }
    }
    tape->next = step;
    return results;
}
