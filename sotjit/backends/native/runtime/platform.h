/* All that the runner asks of the operating system. */

#pragma once

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

double now(void); /* In seconds. */

/* Memory. Each allocator gives NULL if there is none. */

void *allocate_at_multiple(int64_t alignment, int64_t bytes);
void free_aligned(void *memory);
int64_t page_bytes(void);
char *map_pages(int64_t bytes);
/* The pages may be a part of one mapping, or span several that touch. */
void unmap_pages(char *start, int64_t bytes);
void prefer_huge_pages(void *start, int64_t bytes);

/* Workers, which are numbered from 1. */

enum { MOST_THREADS = 1024 };

void worker_main(int64_t thread); /* In threads.c. It never returns. */
/* Gives 0 if it has started a thread that runs `worker_main`. That thread takes no signals. */
int start_worker(int64_t thread);
/* Where later workers run. With no CPUs, they keep the affinity that they inherit. */
void set_worker_cpus(const int *cpus, size_t count);
/* Each worker has a semaphore. */
void wait_for_wakeup(int64_t thread);
void post_wakeup(int64_t thread);
void yield_core(void);
/* Gives 0 unless it fails. */
int call_in_forked_child(void (*function)(void));

#pragma GCC visibility pop
