/* A parallel loop that never waits for a helper to turn up.

   The caller works too, and takes over the tasks that nobody has begun. So a machine that is busy
   with other work costs little, where a barrier would wait for each helper's turn on a core. The
   helpers serve one caller at a time, and other callers work alone. */

#include "program.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

static const double PATIENCE = 3e-4; /* Seconds for which an idle helper stays awake. */

/* Each thread starts on its own share of the tasks, whose data its cache is likely to hold. */
typedef struct {
    _Alignas(64) _Atomic int64_t next;
    int64_t end;
} Share;

typedef struct {
    Task body;
    void *context;
    int64_t threads;
    Share *shares;
} Job;

static atomic_flag is_taken = ATOMIC_FLAG_INIT;
static int64_t helpers; /* Only the caller that has taken them adds any. */
static _Alignas(64) _Atomic int64_t jobs_begun;
static const Job *_Atomic current;
static _Alignas(64) _Atomic int64_t working; /* The helpers that may be reading `current`. */
static _Atomic int64_t sleeping;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t alarm_clock = PTHREAD_COND_INITIALIZER;

static void work(const Job *job, int64_t thread)
{
    for (int64_t k = 0; k < job->threads; k++) {
        Share *share = &job->shares[(thread + k) % job->threads];
        for (int64_t task; (task = share->next++) < share->end;)
            job->body(job->context, task, thread);
    }
}

/* One turn of a busy wait. Now and then it lets in a thread that waits for this core. */
static void relax(int64_t turn)
{
    if (turn % 64 == 63)
        sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

static void await_job(int64_t seen)
{
    double deadline = now() + PATIENCE;
    for (int64_t turn = 0; jobs_begun == seen && (turn % 64 || now() < deadline); turn++)
        relax(turn);
    if (jobs_begun != seen)
        return;
    pthread_mutex_lock(&mutex);
    for (sleeping++; jobs_begun == seen;)
        pthread_cond_wait(&alarm_clock, &mutex);
    sleeping--;
    pthread_mutex_unlock(&mutex);
}

static void *help(void *number)
{
    for (int64_t thread = (intptr_t)number;;) {
        int64_t seen = jobs_begun;
        working++;
        const Job *job = current;
        if (job != NULL && thread < job->threads)
            work(job, thread);
        working--;
        await_job(seen);
    }
    return NULL;
}

/* As many as the system grants. Signals stay with Python's threads. */
static void hire(int64_t wanted)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t helper;
    for (; helpers < wanted && !pthread_create(&helper, NULL, help, (void *)(helpers + 1)); helpers++)
        pthread_detach(helper);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void parallel_for(Task body, void *context, int64_t tasks, int64_t threads)
{
    threads = MIN(tasks, threads);
    if (threads < 2 || atomic_flag_test_and_set(&is_taken)) {
        for (int64_t task = 0; task < tasks; task++)
            body(context, task, 0);
        return;
    }
    if (helpers < threads - 1)
        hire(threads - 1);
    Share shares[threads];
    for (int64_t k = 0; k < threads; k++) {
        atomic_init(&shares[k].next, k * tasks / threads);
        shares[k].end = (k + 1) * tasks / threads;
    }
    Job job = {body, context, threads, shares};
    current = &job;
    jobs_begun++;
    if (sleeping) {
        pthread_mutex_lock(&mutex);
        pthread_cond_broadcast(&alarm_clock);
        pthread_mutex_unlock(&mutex);
    }
    work(&job, 0);
    current = NULL;
    for (int64_t turn = 0; working; turn++)
        relax(turn);
    atomic_flag_clear(&is_taken);
}

void work_alone(void)
{
    atomic_flag_test_and_set(&is_taken);
}
