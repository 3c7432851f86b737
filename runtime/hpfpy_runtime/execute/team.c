/* Running tasks on a team of threads. Each prefers its own, whose data are in its cache, and takes those of
   others when it has none ready. Who runs a task never changes a result: each has results of its own. */
#include <stdatomic.h>
#include <string.h>

#include "executor.h"

enum { WAITING, CLAIMED, DONE };
enum { LOOK_AHEAD = 64 };

/* In the workspace, each task has one of these, on a cache line of its own, and later its results. */
typedef struct { _Alignas(64) atomic_int state; int64_t status; } hp_progress;

typedef struct {
    const hp_run *run;
    const hp_slot *frames;
    const hp_reduction *reduction;
    hp_progress *progress;
    hp_result *results;
    _Alignas(64) atomic_llong first_failed;
} hp_team;

static int64_t make_calls(const hp_run *run, int64_t task, const hp_slot *frames, const hp_reduction *reduction,
                          hp_result *results)
{
    hp_result discarded[reduction->count + 1];
    memcpy(discarded, reduction->initial, reduction->count * sizeof *discarded);
    for (int64_t number = run->starts[task]; number < run->starts[task + 1]; ++number) {
        const int64_t *call = run->calls + number * run->width;
        /* No code lies at the addresses 0 and 1, so these stand for the executor's own kernels. */
        hp_kernel kernel = call[0] == 0 ? hp_fill : call[0] == 1 ? hp_fold : (hp_kernel)(intptr_t)call[0];
        int64_t status = kernel(call + 3, frames + call[1], call[2] ? discarded : results);
        if (status)
            return status;
    }
    return 0;
}

static void perform(hp_team *team, int64_t task)
{
    const int64_t count = team->reduction->count;
    hp_result results[count + 1];
    memcpy(results, team->reduction->initial, count * sizeof *results);
    /* Earlier tasks go on after a failure, so that the error that is raised does not depend on timing. */
    long long failed = atomic_load(&team->first_failed);
    int64_t status = task < failed ? make_calls(team->run, task, team->frames, team->reduction, results) : 0;
    while (status && task < failed && !atomic_compare_exchange_weak(&team->first_failed, &failed, task))
        continue;
    memcpy(team->results + task * count, results, count * sizeof *results);
    team->progress[task].status = status;
    atomic_store_explicit(&team->progress[task].state, DONE, memory_order_release);
}

static int claim(hp_team *team, int64_t task)
{
    const hp_run *run = team->run;
    int expected = WAITING;
    if (atomic_load_explicit(&team->progress[task].state, memory_order_relaxed) != WAITING)
        return 0;
    for (int64_t k = run->after ? run->after_starts[task] : 0; run->after && k < run->after_starts[task + 1]; ++k)
        if (atomic_load_explicit(&team->progress[run->after[k]].state, memory_order_acquire) != DONE)
            return 0;
    return atomic_compare_exchange_strong(&team->progress[task].state, &expected, CLAIMED);
}

/* Lists are in an order that respects the dependences, so the earliest task that is left heads one. */
static void work(void *subject, int thread)
{
    hp_team *team = subject;
    const hp_run *run = team->run;
    int64_t next[run->threads];
    memcpy(next, run->order_starts, sizeof next);
    for (int any_left = 1, spins = 0; any_left;) {
        int64_t task = -1;
        any_left = 0;
        for (int64_t turn = 0; turn < run->threads && task < 0; ++turn) {
            const int64_t list = (thread + turn) % run->threads, end = run->order_starts[list + 1];
            while (next[list] < end
                   && atomic_load_explicit(&team->progress[run->order[next[list]]].state, memory_order_relaxed))
                ++next[list];
            any_left |= next[list] < end;
            for (int64_t k = next[list]; k < end && k < next[list] + LOOK_AHEAD && task < 0; ++k)
                if (claim(team, run->order[k]))
                    task = run->order[k];
        }
        if (task >= 0)
            perform(team, task), spins = 0;
        else if (any_left)
            hp_relax(++spins);
    }
}

static int64_t clamp(double value, int64_t most) { return value >= most ? most : value > 1 ? value : 1; }

int64_t hp_run_spread(const hp_spread *spread, const int64_t *box, double work, const hp_job *job,
                      const hp_slot *frames, const hp_reduction *reduction, hp_result *results, char *workspace)
{
    const int64_t dim = spread->dim, width = 3 + 2 * spread->dims;
    int64_t call[width];
    call[0] = (intptr_t)spread->kernel, call[1] = spread->frame, call[2] = 0;
    memcpy(call + 3, box, 2 * spread->dims * sizeof *box);
    double operations = work;
    for (int64_t d = 0; d < spread->dims; ++d)
        operations *= box[2 * d + 1] - box[2 * d];
    const int64_t extent = dim < 0 ? 1 : box[2 * dim + 1] - box[2 * dim];
    const int64_t threads = clamp(clamp(operations / spread->least, spread->threads), extent);
    if (threads == 1)
        return spread->kernel(box, frames + spread->frame, results);
    const int64_t each = clamp(clamp(operations / threads / spread->grain, spread->each), extent / threads);
    const int64_t tasks = threads * each;
    int64_t calls[tasks][width], numbers[tasks + 1], lists[threads + 1];
    for (int64_t task = 0; task < tasks; ++task) {
        memcpy(calls[task], call, sizeof calls[task]);
        calls[task][3 + 2 * dim] = box[2 * dim] + extent * task / tasks;
        calls[task][4 + 2 * dim] = box[2 * dim] + extent * (task + 1) / tasks;
    }
    for (int64_t task = 0; task <= tasks; ++task)
        numbers[task] = task;
    for (int64_t thread = 0; thread <= threads; ++thread)
        lists[thread] = thread * each;
    const hp_run run = {width, tasks, threads, calls[0], numbers, 0, 0, numbers, lists};
    return hp_run_tasks(&run, job, frames, reduction, results, workspace);
}

int64_t hp_run_tasks(const hp_run *run, const hp_job *job, const hp_slot *frames,
                     const hp_reduction *reduction, hp_result *results, char *workspace)
{
    if (run->tasks == 1)
        return make_calls(run, 0, frames, reduction, results);
    hp_progress *progress = (hp_progress *)workspace;
    hp_team team = {run, frames, reduction, progress, (hp_result *)(progress + run->tasks), run->tasks};
    for (int64_t task = 0; task < run->tasks; ++task)
        atomic_init(&progress[task].state, WAITING);
    hp_share(job->pool, &(hp_offer){work, &team, run->threads});
    const int64_t failed = atomic_load(&team.first_failed);
    if (failed < run->tasks)
        return progress[failed].status;
    for (int64_t task = 0; task < run->tasks; ++task)
        hp_fold_results(reduction, results, team.results + task * reduction->count);
    return 0;
}
