/* Runs the launches of a bound program. */

#include "program.h"

#include <string.h>

enum { CHAIN, PLAN, CHECK, COPY, CALL, MACHINE }; /* The kinds of launch. */

/* Chains of loops. `codegen/loop_chains.py` writes these, each followed by its arrays. A launch is a
   list of chains, which take their operands one after another. */

typedef void (*Kernel)(char **operands, const int64_t *strides, int64_t rows, int64_t columns);

typedef struct {
    int64_t threads, rows, tile, loops, operands;
} LoopChain;

typedef struct {
    int64_t kernel, rank, operands, tiled_axis, unit, blocked, copies;
    int64_t staged_loads, staged_stores; /* A bit for each operand. */
    int64_t words[]; /* extents[rank], strides[rank][operands], is_local[operands] */
} Loop;

typedef struct {
    const LoopChain *chain;
    char **operands;
    int64_t tiles_per_task;
} ChainJob;

enum { BLOCK = 64 }; /* A multiple of every kernel's vector length. */

typedef uint32_t Quad __attribute__((vector_size(16)));

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Quad){__VA_ARGS__})
#endif

typedef Quad UnalignedQuad __attribute__((aligned(1), may_alias));
#define QUAD(start, row, pitch) (*(UnalignedQuad *)((start) + (row) * (pitch)))

/* Transposes a square with rows of 16 bytes, whose elements have `size` bytes: 4 or 8. */
static inline void transpose_square(char *to, int64_t to_pitch, const char *from, int64_t pitch,
                                    int64_t size)
{
    Quad a = QUAD(from, 0, pitch), b = QUAD(from, 1, pitch);
    if (size == 4) {
        Quad c = QUAD(from, 2, pitch), d = QUAD(from, 3, pitch);
        Quad ab = SHUFFLE(a, b, 2, 6, 3, 7), cd = SHUFFLE(c, d, 2, 6, 3, 7);
        QUAD(to, 2, to_pitch) = SHUFFLE(ab, cd, 0, 1, 4, 5);
        QUAD(to, 3, to_pitch) = SHUFFLE(ab, cd, 2, 3, 6, 7);
        a = SHUFFLE(a, b, 0, 4, 1, 5), b = SHUFFLE(c, d, 0, 4, 1, 5);
    }
    QUAD(to, 0, to_pitch) = SHUFFLE(a, b, 0, 1, 4, 5);
    QUAD(to, 1, to_pitch) = SHUFFLE(a, b, 2, 3, 6, 7);
}

/* Transposes a matrix whose rows are contiguous. The side whose rows lie far apart is finished a
   few rows at a time, as they may all share a cache set. The last squares overlap those before. */
static inline void transpose(char *to, int64_t to_pitch, const char *from, int64_t pitch,
                             int64_t rows, int64_t columns, int64_t size, int is_to_far)
{
    int64_t side = 16 / size, outer = is_to_far ? columns : rows, inner = is_to_far ? rows : columns;
    if (rows < side || columns < side) {
        for (int64_t i = 0; i < rows; i++)
            for (int64_t j = 0; j < columns; j++)
                memcpy(to + j * to_pitch + i * size, from + i * pitch + j * size, size);
        return;
    }
    for (int64_t m = 0; m < outer; m += side)
        for (int64_t n = 0; n < inner; n += side) {
            int64_t i = MIN(is_to_far ? n : m, rows - side);
            int64_t j = MIN(is_to_far ? m : n, columns - side);
            transpose_square(to + j * to_pitch + i * size, to_pitch, from + i * pitch + j * size,
                             pitch, size);
        }
}

/* The size is a constant in each call, so that the compiler specialises `transpose`. */
#define TRANSPOSE(size, is_to_far, ...) \
    ((size) == 4 ? transpose(__VA_ARGS__, 4, is_to_far) : transpose(__VA_ARGS__, 8, is_to_far))
#define EACH_BIT(k, bits) \
    for (uint64_t left = (bits), k; left && (k = __builtin_ctzll(left), 1); left &= left - 1)

/* Squares of a loop with transposed operands. The kernel reads and writes the staged ones as
   contiguous rows on the stack, which are transposed before and after it. A transposed operand's
   stride from row to row is the size of its elements. */
static void run_blocks(const Loop *loop, const int64_t *extents, const int64_t *strides,
                       char **operands)
{
    int64_t count = loop->operands, inner[2 * count], bytes = 64;
    uint64_t staged = loop->staged_loads | loop->staged_stores;
    memcpy(inner, strides, sizeof inner);
    EACH_BIT(k, staged) {
        inner[k] = BLOCK * strides[k] + 64, inner[count + k] = strides[k];
        bytes += BLOCK * inner[k];
    }
    char *starts[count], *places[count], room[bytes], *square = room + -(uintptr_t)room % 64;
    EACH_BIT(k, staged)
        starts[k] = square, square += BLOCK * inner[k];
    const int64_t *across = strides + count;
    for (int64_t i = 0; i < extents[0]; i += BLOCK)
        for (int64_t j = 0; j < extents[1]; j += BLOCK) {
            int64_t rows = MIN(BLOCK, extents[0] - i), columns = MIN(BLOCK, extents[1] - j);
            for (int64_t k = 0; k < count; k++) {
                places[k] = operands[k] + i * strides[k] + j * across[k];
                if (k >= 64 || !(staged >> k & 1))
                    starts[k] = places[k];
            }
            EACH_BIT(k, loop->staged_loads)
                TRANSPOSE(strides[k], 0, starts[k], inner[k], places[k], across[k], columns, rows);
            ((Kernel)loop->kernel)(starts, inner, rows, columns);
            EACH_BIT(k, loop->staged_stores)
                TRANSPOSE(strides[k], 1, places[k], across[k], starts[k], inner[k], rows, columns);
        }
}

enum { STREAMS = 4, STRIP = 4 * BLOCK, LONG_ROW = 1 << 14 };

/* A long copy. One core moves several streams faster than one, so a row's parts take turns. */
static void run_streams(const Loop *loop, const int64_t *extents, const int64_t *strides,
                        char **operands)
{
    int64_t count = loop->operands, inner_strides[2 * count];
    int64_t part = extents[1] / (STREAMS * STRIP) * STRIP, rest = extents[1] - STREAMS * part;
    char *starts[count];
    for (int64_t k = 0; k < count; k++) {
        inner_strides[count + k] = strides[count + k];
        inner_strides[k] = part * strides[count + k];
    }
    for (int64_t i = 0; i < extents[0]; i++)
        for (int64_t j = 0; j < part + (rest > 0); j += STRIP) {
            int64_t first = j < part ? j : STREAMS * part;
            for (int64_t k = 0; k < count; k++)
                starts[k] = operands[k] + i * strides[k] + first * strides[count + k];
            ((Kernel)loop->kernel)(starts, inner_strides, j < part ? STREAMS : 1, j < part ? STRIP : rest);
        }
}

static void run_nest(const Loop *loop, int64_t rank, const int64_t *extents, const int64_t *strides,
                     char **operands)
{
    int64_t count = loop->operands;
    char *inner[count];
    if (rank > 2) {
        for (int64_t i = 0; i < extents[0]; i++) {
            for (int64_t k = 0; k < count; k++)
                inner[k] = operands[k] + i * strides[k];
            run_nest(loop, rank - 1, extents + 1, strides + count, inner);
        }
    } else if (loop->blocked) {
        run_blocks(loop, extents, strides, operands);
    } else if (loop->copies && extents[1] >= LONG_ROW) {
        run_streams(loop, extents, strides, operands);
    } else {
        ((Kernel)loop->kernel)(operands, strides, extents[0], extents[1]);
    }
}

static void run_tile(const LoopChain *chain, char **operands, int64_t first, int64_t thread)
{
    int64_t rows = MIN(chain->tile, chain->rows - first);
    const Loop *loop = (const Loop *)(chain + 1);
    for (int64_t n = 0; n < chain->loops; n++) {
        int64_t count = loop->operands, extents[loop->rank];
        const int64_t *strides = loop->words + loop->rank;
        const int64_t *is_local = strides + loop->rank * count;
        char *starts[count];
        for (int64_t axis = 0; axis < loop->rank; axis++)
            extents[axis] = axis == loop->tiled_axis ? rows * loop->unit : loop->words[axis];
        for (int64_t k = 0; k < count; k++) {
            int64_t row = is_local[k] ? thread * chain->tile : first;
            starts[k] = operands[k] + row * loop->unit * strides[loop->tiled_axis * count + k];
        }
        run_nest(loop, loop->rank, extents, strides, starts);
        operands += count;
        loop = (const Loop *)(is_local + count);
    }
}

static void run_tiles(void *context, int64_t task, int64_t thread)
{
    const ChainJob *job = context;
    int64_t span = job->tiles_per_task * job->chain->tile;
    int64_t end = MIN((task + 1) * span, job->chain->rows);
    for (int64_t first = task * span; first < end; first += job->chain->tile)
        run_tile(job->chain, job->operands, first, thread);
}

static void run_chain(const LoopChain *chain, char **operands)
{
    if (chain->threads == 1 || chain->rows <= chain->tile) {
        for (int64_t first = 0; first < chain->rows; first += chain->tile)
            run_tile(chain, operands, first, 0);
        return;
    }
    int64_t tiles = (chain->rows + chain->tile - 1) / chain->tile;
    int64_t tasks = MIN(tiles, 4 * chain->threads);
    ChainJob job = {chain, operands, (tiles + tasks - 1) / tasks};
    parallel_for(run_tiles, &job, tasks, chain->threads);
}

static void run_chains(const List *chains, char **operands)
{
    for (int64_t n = 0; n < chains->count; n++) {
        const LoopChain *chain = chains->items[n];
        run_chain(chain, operands);
        operands += chain->operands;
    }
}

/* Plans, which `kernels/plan.py` writes. A stage is a parallel loop over the tasks of one closure.
   Scratch holds a flag that asks for the fallback, the temporaries, and then each thread's own. */

typedef struct Closure {
    void (*run)(const struct Closure *self, char **operands, char *scratch, int64_t task);
} Closure;

typedef struct {
    int64_t base;            /* One of the launch's operands, or -1 for the scratch. */
    int64_t offset, advance; /* Its bytes from there, and how many more with each iteration. */
} Array;

typedef struct {
    const Closure *body;
    int64_t rounds, tasks; /* Each round has so many tasks, and waits for the round before. */
    int64_t threads, scratch_bytes, count;
    Array operands[];
} Stage;

typedef struct {
    int64_t iterations;
    const List *stages;
} StageLoop;

typedef struct Plan {
    const struct Plan *fallback;
    int64_t shared_bytes;
    const List *loops; /* Of StageLoop. */
} Plan;

typedef struct {
    const Stage *stage;
    char **operands, *scratch;
    int64_t first_task;
} StageJob;

static void run_stage_task(void *context, int64_t task, int64_t thread)
{
    const StageJob *job = context;
    const Closure *body = job->stage->body;
    char *scratch = job->scratch + thread * job->stage->scratch_bytes;
    body->run(body, job->operands, scratch, job->first_task + task);
}

static void run_stage(const Stage *stage, int64_t iteration, char **operands, char *shared, char *own)
{
    char *chosen[stage->count];
    for (int64_t k = 0; k < stage->count; k++) {
        Array array = stage->operands[k];
        char *base = array.base < 0 ? shared : operands[array.base];
        chosen[k] = base + array.offset + iteration * array.advance;
    }
    StageJob job = {stage, chosen, own, 0};
    for (int64_t round = 0; round < stage->rounds; round++, job.first_task += stage->tasks)
        parallel_for(run_stage_task, &job, stage->tasks, stage->threads);
}

static void run_plan(const Plan *plan, char **operands, char *scratch)
{
    int64_t *failed = (int64_t *)scratch;
    *failed = 0;
    for (int64_t n = 0; n < plan->loops->count; n++) {
        const StageLoop *loop = plan->loops->items[n];
        for (int64_t iteration = 0; iteration < loop->iterations; iteration++)
            for (int64_t k = 0; k < loop->stages->count && !*failed; k++)
                run_stage(loop->stages->items[k], iteration, operands, scratch,
                          scratch + plan->shared_bytes);
    }
    if (*failed)
        run_plan(plan->fallback, operands, scratch);
}

/* The operands are the target and the source. With no source, it writes zeros. */
static void run_copy(const int64_t *bytes, int64_t count, char **operands)
{
    if (count == 2)
        memcpy(operands[0], operands[1], *bytes);
    else
        memset(operands[0], 0, *bytes);
}

Status run_launches(const Program *program, const Header *header, char *const *bases,
                    double *seconds, Run *run)
{
    Frame callee = {.mark = run->stack.used};
    Status status = DONE;
    for (int64_t n = 0; n < header->launches->count && status == DONE; n++) {
        double start = seconds ? now() : 0;
        const Launch *launch = header->launches->items[n];
        char *operands[launch->count];
        for (int64_t k = 0; k < launch->count; k++) {
            Place place = launch->operands[k];
            operands[k] = (char *)((uintptr_t)bases[place.base] + (uintptr_t)place.offset);
        }
        if (launch->kind == CALL)
            status = run_call(program, launch, operands, seconds, run, &callee);
        else if (launch->kind == MACHINE)
            status = run_machine(program, launch->descriptor, operands, seconds,
                                 seconds ? seconds + n : NULL, run);
        else if (launch->kind == CHAIN)
            run_chains(launch->descriptor, operands);
        else if (launch->kind == PLAN)
            run_plan(launch->descriptor, operands, bases[ARENA]);
        else if (launch->kind == COPY)
            run_copy(launch->descriptor, launch->count, operands);
        else if (*operands[0]) /* A check, whose descriptor may name another status. */
            status = launch->descriptor ? *(const int64_t *)launch->descriptor : BAD_DATA;
        if (seconds && launch->kind < CALL) /* A call's time is that of the callee's launches. */
            seconds[n] += now() - start;
    }
    if (callee.program != NULL)
        pop_frame(&run->stack, &callee);
    return status;
}
