/* What an exported library needs of Linux: files, the number of cores, and a lock. */

#define _GNU_SOURCE
#include "model.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

const char *open_file(const char *path, File *file)
{
    struct stat facts;
    if ((file->handle = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) < 0) /* A pipe would wait. */
        return strerror(errno);
    if (fstat(file->handle, &facts) != 0 || !S_ISREG(facts.st_mode)) {
        close_file(file);
        return "it is not a regular file";
    }
    file->bytes = facts.st_size;
    return NULL;
}

const char *read_file(const File *file, void *buffer, int64_t bytes, int64_t offset)
{
    for (int64_t done = 0; done < bytes;) {
        ssize_t count = pread(file->handle, (char *)buffer + done, bytes - done, offset + done);
        if (count == 0 || (count < 0 && errno != EINTR))
            return count ? strerror(errno) : "it has become shorter";
        done += MAX(count, 0);
    }
    return NULL;
}

void close_file(File *file)
{
    close(file->handle);
}

char *map_file(const File *file)
{
    char *start = mmap(NULL, file->bytes, PROT_READ, MAP_SHARED, file->handle, 0);
    return start == MAP_FAILED ? NULL : start;
}

void unmap_file(char *start, int64_t bytes)
{
    munmap(start, bytes);
}

/* The first and the second number of a file, where it has those. The rest stay as they are. */
static void read_numbers(const char *path, long *first, long *second)
{
    FILE *file = fopen(path, "re");
    if (file == NULL)
        return;
    if (fscanf(file, "%ld", first) == 1 && second != NULL && fscanf(file, "%ld", second) != 1)
        *second = 0;
    fclose(file);
}

static int physical_cores(void)
{
    cpu_set_t cpus, cores;
    if (sched_getaffinity(getpid(), sizeof cpus, &cpus) != 0)
        return 1;
    CPU_ZERO(&cores);
    for (long cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &cpus))
            continue;
        char path[96];
        long first = cpu;
        snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%ld/topology/thread_siblings_list",
                 cpu);
        read_numbers(path, &first, NULL);
        CPU_SET(first, &cores);
    }
    return CPU_COUNT(&cores);
}

/* The quota is that of a container, under either version of control groups. */
int usable_cores(void)
{
    long cores = physical_cores(), quota = 0, period = 0;
    read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", &quota, NULL);
    read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_period_us", &period, NULL);
    read_numbers("/sys/fs/cgroup/cpu.max", &quota, &period);
    return MAX(quota > 0 && period > 0 ? MIN(cores, quota / period) : cores, 1);
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void lock_library(void)
{
    pthread_mutex_lock(&lock);
}

void unlock_library(void)
{
    pthread_mutex_unlock(&lock);
}

static void after_fork(void)
{
    forget_threads();
    unlock_library();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(lock_library, unlock_library, after_fork);
}
