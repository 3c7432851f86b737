/* The process's helper threads.

   Unlike a team of OpenMP's, they are invited and never waited for: a helper that the system has not got round
   to misses the work, which the others do. So cores that are shared with other programs cost little. */
#include "executor.h"

#ifdef HP_NO_THREADS
/* The caller does all the work, in the same tasks, and so with the same results. */
void hp_relax(int spins) {}
hp_pool *hp_new_pool(void) { return 0; }
void hp_share(hp_pool *pool, const hp_offer *offer) { offer->work(offer->subject, 0); }
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { MAX_HELPERS = 1023, STACK_BYTES = 8 << 20, PAUSES = 256 };
static const double ALERT_SECONDS = 1e-3; /* How long an idle helper stays awake. Waking takes some 50 us. */

typedef struct { hp_pool *pool; pthread_t thread; int number; } hp_helper;

/* One caller at a time, for whom it is `taken`, posts an `offer` and counts up `offers`. */
struct hp_pool {
    _Alignas(64) atomic_uint offers;
    _Atomic(const hp_offer *) offer;
    _Alignas(64) atomic_int inside;
    _Alignas(64) atomic_int taken, asleep, closing;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    int count;
    hp_helper helpers[MAX_HELPERS];
};

void hp_relax(int spins)
{
    if (spins > PAUSES)
        sched_yield();
#if defined __x86_64__
    else
        __builtin_ia32_pause();
#endif
}

static void await_offer(hp_pool *pool, unsigned seen)
{
    double since = 0;
    for (int spins = 0; atomic_load(&pool->offers) == seen; hp_relax(++spins)) {
        if (spins == PAUSES)
            since = hp_seconds();
        if (spins <= PAUSES || hp_seconds() - since < ALERT_SECONDS)
            continue;
        pthread_mutex_lock(&pool->mutex);
        atomic_fetch_add(&pool->asleep, 1);
        while (atomic_load(&pool->offers) == seen)
            pthread_cond_wait(&pool->wake, &pool->mutex);
        atomic_fetch_sub(&pool->asleep, 1);
        pthread_mutex_unlock(&pool->mutex);
    }
}

static void *help(void *argument)
{
    const hp_helper *self = argument;
    hp_pool *pool = self->pool;
    for (;;) {
        const unsigned seen = atomic_load(&pool->offers);
        if (atomic_load(&pool->closing))
            return 0;
        atomic_fetch_add(&pool->inside, 1);
        const hp_offer *offer = atomic_load(&pool->offer);
        if (offer && self->number < offer->threads)
            offer->work(offer->subject, self->number);
        atomic_fetch_sub(&pool->inside, 1);
        await_offer(pool, seen);
    }
}

static void announce(hp_pool *pool)
{
    atomic_fetch_add(&pool->offers, 1);
    if (atomic_load(&pool->asleep)) {
        pthread_mutex_lock(&pool->mutex);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->mutex);
    }
}

/* If the system refuses more threads, those that there are do the work. Signals are left to Python's threads. */
static void recruit(hp_pool *pool, int count)
{
    sigset_t all, before;
    pthread_attr_t attributes;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    for (; pool->count < count && pool->count < MAX_HELPERS; ++pool->count) {
        hp_helper *helper = pool->helpers + pool->count;
        helper->pool = pool, helper->number = pool->count + 1;
        if (pthread_create(&helper->thread, &attributes, help, helper))
            break;
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, 0);
}

static hp_pool *own_pool;

static void reset(void)
{
    hp_pool *pool = own_pool;
    pool->offer = 0, pool->inside = pool->taken = pool->asleep = pool->closing = pool->count = 0;
    pthread_mutex_init(&pool->mutex, 0);
    pthread_cond_init(&pool->wake, 0);
}

/* Idle helpers end before a fork, so that Python has no threads to warn of. Both processes recruit anew. */
static void dismiss(void)
{
    hp_pool *pool = own_pool;
    if (atomic_exchange(&pool->taken, 1))
        return;
    atomic_store(&pool->closing, 1);
    announce(pool);
    while (pool->count)
        pthread_join(pool->helpers[--pool->count].thread, 0);
    atomic_store(&pool->closing, 0);
    atomic_store(&pool->taken, 0);
}

/* Called once in a process, in any one of its libraries. Null if there is no memory. */
hp_pool *hp_new_pool(void)
{
    if (!(own_pool = aligned_alloc(64, sizeof *own_pool)))
        return 0;
    own_pool->offers = 0;
    reset();
    pthread_atfork(dismiss, 0, reset);
    return own_pool;
}

/* Returns when the caller has done its `work`, and so have the helpers that began to. */
void hp_share(hp_pool *pool, const hp_offer *offer)
{
    if (!pool || atomic_exchange(&pool->taken, 1)) {
        offer->work(offer->subject, 0);
        return;
    }
    atomic_store(&pool->offer, offer);
    announce(pool);
    if (pool->count < offer->threads - 1)
        recruit(pool, offer->threads - 1);
    offer->work(offer->subject, 0);
    atomic_store(&pool->offer, 0);
    for (int spins = 0; atomic_load(&pool->inside);)
        hp_relax(++spins);
    atomic_store(&pool->taken, 0);
}
#endif
