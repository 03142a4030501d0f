/* A launch that calls another program for some turns: a plain call, or a counted loop.

   `codegen/calls.py` writes it. */

#include "program.h"

#include <string.h>

/* The operands are the callee's sizes, its inputs and its outputs. An operand with no base is a
   number, and the callee gets the address of that number. */
typedef struct {
    int64_t callee, turns;
    int64_t pairs, phase; /* When `turn + phase` is odd, so many inputs trade places with the next. */
    int64_t strides[];    /* How many bytes each operand moves with each turn. */
} Call;

static void *push(Stack *stack, int64_t bytes)
{
    if (bytes > INT64_MAX / 2 - stack->used)
        return NULL;
    int64_t start = stack->used, rounded = (bytes / 64 + 1) * 64;
    stack->used += rounded;
    stack->peak = MAX(stack->peak, stack->used);
    return stack->used <= stack->size ? stack->start + start : allocate_aligned(rounded);
}

void pop_frame(Stack *stack, Frame *frame)
{
    void *parts[] = {frame->sizes, frame->values, frame->words, frame->arena};
    for (size_t k = 0; k < sizeof parts / sizeof *parts; k++)
        if ((uintptr_t)parts[k] - (uintptr_t)stack->start >= (uintptr_t)stack->size)
            free_aligned(parts[k]);
    *frame = (Frame){.mark = stack->used = frame->mark};
}

Status bind_frame(const Program *callee, const int64_t *sizes, Run *run, Frame *frame)
{
    Stack *stack = &run->stack;
    frame->program = callee;
    if ((frame->sizes = push(stack, callee->sizes * sizeof(int64_t))) == NULL)
        return NO_MEMORY;
    memcpy(frame->sizes, sizes, callee->sizes * sizeof(int64_t));
    if ((frame->values = push(stack, callee->formula_count * sizeof(int64_t))) == NULL)
        return NO_MEMORY;
    if (evaluate(callee, sizes, run->threads, frame->values) < 0)
        return TOO_LARGE;
    int64_t bytes = bound_bytes(callee, frame->values);
    if (bytes < 0 || (frame->words = push(stack, bytes)) == NULL)
        return NO_MEMORY;
    relocate(callee, frame->values, frame->words);
    const Header *header = (const Header *)frame->words;
    frame->arena = push(stack, header->arena_bytes);
    return frame->arena ? DONE : NO_MEMORY;
}

double *seconds_of(const Program *caller, int64_t callee, double *seconds)
{
    if (seconds == NULL)
        return NULL;
    seconds += caller->label_count;
    for (int64_t k = callee; k < caller->callee_count; k++)
        seconds -= caller->callees[k]->label_count;
    return seconds;
}

static void swap(char **inputs, int64_t pairs)
{
    for (int64_t k = 0; k < pairs; k++) {
        char *first = inputs[k];
        inputs[k] = inputs[pairs + k], inputs[pairs + k] = first;
    }
}

Status run_call(const Program *caller, const Launch *launch, char *const *starts, double *seconds,
                Run *run, Frame *frame)
{
    const Call *call = launch->descriptor;
    const Program *callee = caller->callees[call->callee];
    int64_t count = launch->count, size_count = callee->sizes;
    int64_t numbers[count + 1], sizes[size_count + 1];
    char *bases[FIRST_INPUT + count];
    bases[ABSOLUTE] = NULL, bases[CONSTANTS] = callee->constants;
    seconds = seconds_of(caller, call->callee, seconds);
    Status status = DONE;
    for (int64_t turn = 0; turn < call->turns && status == DONE; turn++) {
        for (int64_t k = 0; k < count; k++) {
            numbers[k] = (uintptr_t)starts[k] + (uint64_t)turn * call->strides[k];
            int is_number = launch->operands[k].base == ABSOLUTE;
            char *place = is_number ? (char *)&numbers[k] : (char *)numbers[k];
            if (k >= size_count)
                bases[FIRST_INPUT + k - size_count] = place;
            else
                sizes[k] = *(int64_t *)place;
        }
        if ((turn + call->phase) % 2)
            swap(bases + FIRST_INPUT, call->pairs);
        if (frame->program != callee || memcmp(frame->sizes, sizes, size_count * sizeof *sizes)) {
            pop_frame(&run->stack, frame);
            status = bind_frame(callee, sizes, run, frame);
        }
        bases[ARENA] = frame->arena;
        if (status == DONE)
            status = run_launches(callee, (const Header *)frame->words, bases, seconds, run);
        if (status == DONE && run->is_interrupted(run))
            status = INTERRUPTED;
    }
    return status;
}
