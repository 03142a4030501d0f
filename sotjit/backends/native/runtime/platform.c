/* `platform.h` for Windows and for Linux. */

#define _GNU_SOURCE
#include "platform.h"

#include <stdlib.h>

#ifdef _WIN32

#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

enum { STACK_BYTES = 8 << 20 }; /* As on Linux. Only the pages that are touched take memory. */

double now(void)
{
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    return (double)ticks.QuadPart / frequency.QuadPart;
}

void *allocate_at_multiple(int64_t alignment, int64_t bytes)
{
    return _aligned_malloc(bytes, alignment);
}

void free_aligned(void *memory)
{
    _aligned_free(memory);
}

int64_t page_bytes(void)
{
    return 4096;
}

char *map_pages(int64_t bytes)
{
    return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

static int is_decommitted(char *mapping)
{
    MEMORY_BASIC_INFORMATION first, next;
    return VirtualQuery(mapping, &first, sizeof first) && first.State == MEM_RESERVE &&
           VirtualQuery(mapping + first.RegionSize, &next, sizeof next) &&
           (next.State == MEM_FREE || next.AllocationBase != mapping);
}

/* Windows releases only whole mappings. So pages are decommitted, and the last takes its mapping. */
void unmap_pages(char *start, int64_t bytes)
{
    MEMORY_BASIC_INFORMATION region;
    while (bytes > 0 && VirtualQuery(start, &region, sizeof region)) {
        int64_t part = min(bytes, (int64_t)region.RegionSize);
        VirtualFree(start, part, MEM_DECOMMIT);
        if (is_decommitted(region.AllocationBase))
            VirtualFree(region.AllocationBase, 0, MEM_RELEASE);
        start += part, bytes -= part;
    }
}

void prefer_huge_pages(void *start, int64_t bytes) {} /* They take a privilege that few have. */

static HANDLE wakeups[MOST_THREADS];

static DWORD WINAPI enter_worker(void *thread)
{
    worker_main((intptr_t)thread);
    return 0;
}

int start_worker(int64_t thread)
{
    if (!wakeups[thread] && !(wakeups[thread] = CreateSemaphoreW(NULL, 0, MAXLONG, NULL)))
        return -1;
    HANDLE handle = CreateThread(NULL, STACK_BYTES, enter_worker, (void *)thread,
                                 STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return handle && CloseHandle(handle) ? 0 : -1;
}

void set_worker_cpus(const int *cpus, size_t count) {} /* New threads get the process's CPUs. */

void wait_for_wakeup(int64_t thread)
{
    WaitForSingleObject(wakeups[thread], INFINITE);
}

void post_wakeup(int64_t thread)
{
    ReleaseSemaphore(wakeups[thread], 1, NULL);
}

void yield_core(void)
{
    SwitchToThread();
}

int call_in_forked_child(void (*function)(void))
{
    return 0;
}

#else

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

void *allocate_at_multiple(int64_t alignment, int64_t bytes)
{
    void *memory;
    return posix_memalign(&memory, alignment, bytes) == 0 ? memory : NULL;
}

void free_aligned(void *memory)
{
    free(memory);
}

int64_t page_bytes(void)
{
    return getpagesize();
}

char *map_pages(int64_t bytes)
{
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

void unmap_pages(char *start, int64_t bytes)
{
    munmap(start, bytes);
}

void prefer_huge_pages(void *start, int64_t bytes)
{
#ifdef MADV_HUGEPAGE
    madvise(start, bytes, MADV_HUGEPAGE);
#endif
}

static struct {
    _Alignas(64) sem_t semaphore;
} wakeups[MOST_THREADS];
static cpu_set_t worker_cpus;

static void *enter_worker(void *thread)
{
    worker_main((intptr_t)thread);
    return NULL;
}

int start_worker(int64_t thread)
{
    if (sem_init(&wakeups[thread].semaphore, 0, 0) != 0)
        return -1;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t handle;
    int error = pthread_create(&handle, NULL, enter_worker, (void *)thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return -1;
    if (CPU_COUNT(&worker_cpus))
        pthread_setaffinity_np(handle, sizeof worker_cpus, &worker_cpus);
    pthread_detach(handle);
    return 0;
}

void set_worker_cpus(const int *cpus, size_t count)
{
    cpu_set_t chosen;
    CPU_ZERO(&chosen);
    for (size_t k = 0; k < count; k++)
        CPU_SET(cpus[k], &chosen);
    worker_cpus = chosen;
}

void wait_for_wakeup(int64_t thread)
{
    while (sem_wait(&wakeups[thread].semaphore) != 0)
        continue;
}

void post_wakeup(int64_t thread)
{
    sem_post(&wakeups[thread].semaphore);
}

void yield_core(void)
{
    sched_yield();
}

int call_in_forked_child(void (*function)(void))
{
    return pthread_atfork(NULL, NULL, function);
}

#endif
