/* A parallel loop on OpenMP's pool. */

#include "program.h"

#include <stdatomic.h>

typedef void (*Pool)(void (*worker)(void *), void *job, unsigned team, unsigned flags);

static Pool pool;
/* libgomp ends the threads that a team leaves out, so every team is as large as the largest yet. */
static _Atomic int64_t team = 1;

typedef struct {
    Task body;
    void *context;
    int64_t tasks, threads;
    _Alignas(64) _Atomic int64_t next_task, next_thread;
} Job;

static void work(void *argument)
{
    Job *job = argument;
    int64_t task, thread = atomic_fetch_add_explicit(&job->next_thread, 1, memory_order_relaxed);
    while (thread < job->threads &&
           (task = atomic_fetch_add_explicit(&job->next_task, 1, memory_order_relaxed)) < job->tasks)
        job->body(job->context, task, thread);
}

void parallel_for(Task body, void *context, int64_t tasks, int64_t threads)
{
    if (pool == NULL || MIN(tasks, threads) < 2) {
        for (int64_t task = 0; task < tasks; task++)
            body(context, task, 0);
        return;
    }
    int64_t largest = team;
    while (largest < threads && !atomic_compare_exchange_weak(&team, &largest, threads))
        continue;
    Job job = {body, context, tasks, threads, 0, 0};
    pool(work, &job, (unsigned)MAX(largest, threads), 0);
}

void use_pool(void *function)
{
    pool = (Pool)function;
}
