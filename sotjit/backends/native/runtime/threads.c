/* A parallel loop that never waits for a worker to start.

   The caller works too, and takes over the tasks that nobody has begun. So a machine that is busy
   with other work costs little, where a barrier would wait for each worker to get a core. The
   workers serve one caller at a time. Other callers work alone, and workers leave them their cores. */

#include "program.h"

#include <stdatomic.h>

static const double SPIN_SECONDS = 3e-4; /* How long an idle worker stays awake. */
static const double BRIEF_SECONDS = 1e-4; /* Less work ends before a sleeper can help. */

/* Each thread starts on its own share of the tasks, whose data its cache is likely to hold. */
typedef struct {
    _Alignas(64) _Atomic int64_t next;
    int64_t end;
} TaskRange;

typedef struct {
    Task body;
    void *context;
    int64_t threads;
    TaskRange *ranges;
    uint64_t float_mode; /* The caller's, so that no result depends on who takes a task. */
} Job;

/* Each sleeps on its own, so that a small job wakes only those that it has work for. */
typedef struct {
    _Alignas(64) _Atomic int is_asleep;
} Worker;

/* One thread's calls. Their times count from their first parallel loop. */
static _Thread_local struct {
    int is_brief, may_wake;
    double began, ended;
    double busy_since; /* Its last pause that was long enough for workers to fall asleep. */
} call;

static _Atomic int64_t cores = MOST_THREADS; /* With none, each caller works alone. */
static _Atomic int64_t callers;
static atomic_flag is_taken = ATOMIC_FLAG_INIT;
static int64_t spawned; /* Only the caller that has taken the workers adds any. */
static Worker workers[MOST_THREADS]; /* By thread. The first is the caller's, and is not used. */
/* The number of jobs begun * MOST_THREADS + the number of workers that the latest one wants. */
static _Alignas(64) _Atomic int64_t announcement;
static const Job *_Atomic current;
static _Alignas(64) _Atomic int64_t working; /* The workers that may be reading `current`. */

#if defined(__x86_64__)
#define get_float_mode __builtin_ia32_stmxcsr
#define set_float_mode __builtin_ia32_ldmxcsr
#elif defined(__aarch64__)
static uint64_t get_float_mode(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void set_float_mode(uint64_t mode)
{
    if (mode != get_float_mode()) /* Writing it stalls the pipeline. */
        __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}
#else
#define get_float_mode() 0
#define set_float_mode(mode) (void)(mode)
#endif

static void work(const Job *job, int64_t thread)
{
    for (int64_t k = 0; k < job->threads; k++) {
        TaskRange *range = &job->ranges[(thread + k) % job->threads];
        for (int64_t task; (task = range->next++) < range->end;)
            job->body(job->context, task, thread);
    }
}

/* One iteration of a busy wait. Now and then it lets in a thread that waits for this core. */
static void relax(int64_t spin)
{
    if (spin % 64 == 63)
        yield_core();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

static int is_wanted(int64_t thread, int64_t seen)
{
    int64_t latest = announcement;
    return latest != seen && thread <= latest % MOST_THREADS;
}

static void await_job(int64_t thread, int64_t seen)
{
    double deadline = now() + SPIN_SECONDS;
    for (int64_t spin = 0; spin % 64 || now() < deadline; spin++) {
        if (is_wanted(thread, seen))
            return;
        relax(spin);
    }
    Worker *self = &workers[thread];
    self->is_asleep = 1;
    if (!is_wanted(thread, seen) || !atomic_exchange(&self->is_asleep, 0))
        wait_for_wakeup(thread);
}

static void wake(int64_t thread)
{
    Worker *worker = &workers[thread];
    if (worker->is_asleep && atomic_exchange(&worker->is_asleep, 0))
        post_wakeup(thread);
}

void worker_main(int64_t thread)
{
    for (;;) {
        int64_t seen = announcement;
        working++;
        const Job *job = current;
        if (job != NULL && thread < job->threads) {
            set_float_mode(job->float_mode);
            work(job, thread);
        }
        working--;
        await_job(thread, seen);
    }
}

/* Starts workers until there are `wanted`, or the system refuses. */
static void spawn_workers(int64_t wanted)
{
    for (; spawned < wanted; spawned++) {
        workers[spawned + 1].is_asleep = 0;
        if (start_worker(spawned + 1) != 0)
            break;
    }
}

/* How many of `threads` this caller may use. Each other caller takes one core from it. A lone
   caller gets them all, even if the user chose more threads than there are cores. */
static int64_t granted(int64_t threads)
{
    int64_t shared = cores, spare = MAX(threads, shared) - (callers - 1);
    return shared ? MIN(MIN(threads, spare), MOST_THREADS) : 1;
}

/* A brief call would only lose by waking workers, unless many follow each other. */
static int may_wake(void)
{
    if (!call.began) {
        call.began = now();
        if (call.began - call.ended > SPIN_SECONDS)
            call.busy_since = call.began;
        call.may_wake = !call.is_brief || call.began - call.busy_since > BRIEF_SECONDS;
    }
    return call.may_wake;
}

void parallel_for(Task body, void *context, int64_t tasks, int64_t threads)
{
    threads = MIN(tasks, threads);
    if (threads < 2 || (threads = granted(threads)) < 2 || atomic_flag_test_and_set(&is_taken)) {
        for (int64_t task = 0; task < tasks; task++)
            body(context, task, 0);
        return;
    }
    if (spawned < threads - 1)
        spawn_workers(threads - 1);
    TaskRange ranges[threads];
    for (int64_t k = 0; k < threads; k++) {
        atomic_init(&ranges[k].next, k * tasks / threads);
        ranges[k].end = (k + 1) * tasks / threads;
    }
    Job job = {body, context, threads, ranges, get_float_mode()};
    current = &job;
    announcement = (announcement / MOST_THREADS + 1) * MOST_THREADS + threads - 1;
    for (int64_t thread = may_wake() ? MIN(threads - 1, spawned) : 0; thread > 0; thread--)
        wake(thread);
    work(&job, 0);
    current = NULL;
    for (int64_t spin = 0; working; spin++)
        relax(spin);
    atomic_flag_clear(&is_taken);
}

void begin_call(int is_brief)
{
    callers++;
    call.is_brief = is_brief;
    call.began = 0;
}

int end_call(void)
{
    callers--;
    return call.began && (call.ended = now()) - call.began < BRIEF_SECONDS;
}

void share_cores(int64_t count, const int *cpus, size_t cpu_count)
{
    set_worker_cpus(cpus, cpu_count);
    cores = count;
}

void work_alone(void)
{
    cores = 0;
}

void forget_threads(void)
{
    callers = spawned = working = 0;
    current = NULL;
    atomic_flag_clear(&is_taken);
}
