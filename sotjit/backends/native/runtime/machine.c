/* The register machine: a launch that runs a loop whose sizes are known only as it runs.

   `codegen/machine.py` writes its instructions. One that does not apply to the values in its
   registers changes nothing, and the next one runs. One that applies goes to its `next`. */

#include "registers.h"

enum {
    EXIT, JUMP, BRANCH, MOVE, APPLY, ARRAY_LENGTH, ARRAY_READ, ARRAY_WRITE, FIRST_ROWS,
    ARRAY_NEW, ARRAY_SLICE, ARRAY_WITHOUT, ARRAY_JOIN, ARRAY_SIZES
};

static const int64_t SYMBOL = INT64_MIN;

typedef struct {
    int64_t operation, next;
    int64_t words[];
} Instruction;

/* What a register must hold. Each SYMBOL stands for any size from 1 on, or element from 0 on. */
typedef struct {
    int64_t source, type;
    const Numbers *shape, *elements;
} Pattern;

/* How a callee wants a register to be laid out. */
typedef struct {
    int64_t source, axis, is_written;
} Layout;

typedef struct {
    int64_t target, type, itemsize;
} Result;

/* A register that gets the memory of another, as the callee has left it. */
typedef struct {
    int64_t target, source;
} Alias;

typedef struct {
    int64_t callee;
    const Numbers *symbols; /* Which of them are its sizes. */
} Callee;

/* The symbols are those of the patterns, and then the capacity of each layout. */
typedef struct {
    int64_t symbol_count;
    const List *patterns, *layouts, *results, *aliases;
    Callee guard; /* It has no launch, and only the shapes below. */
    Callee body;
    const Numbers *inputs; /* A register, or `~k` for the launch's operand `k`. */
    const Numbers *released;
} Apply;

enum { CONDITIONS, LAYOUT_LENGTHS, ALIAS_LENGTHS };

typedef struct {
    const Program *program;
    char *const *operands;
    RegisterFile *file;
    Register *registers;
    double *seconds, *copy_seconds;
    Run *run;
    Status status;
} Machine;

static int64_t element(const Register *value, int64_t k)
{
    return value->type == INT64 ? ((int64_t *)value->data)[k] : ((int32_t *)value->data)[k];
}

static int has_one_element(const Register *value)
{
    for (int64_t axis = 0; axis < value->rank; axis++)
        if (value->shape[axis] != 1)
            return 0;
    return 1;
}

static int fits(int64_t number, int64_t wanted, int64_t least, int64_t **symbols)
{
    return wanted == SYMBOL ? (*(*symbols)++ = number) >= least : number == wanted;
}

static int matches(const Pattern *pattern, const Register *value, int64_t **symbols)
{
    int is_match = value->type == pattern->type && value->rank == pattern->shape->count;
    for (int64_t k = 0; is_match && k < value->rank; k++)
        is_match = fits(value->shape[k], pattern->shape->items[k], 1, symbols);
    for (int64_t k = 0; is_match && k < pattern->elements->count; k++)
        is_match = value->axis == DENSE &&
                   fits(element(value, k), pattern->elements->items[k], 0, symbols);
    return is_match;
}

static Status bind_to(Machine *self, Callee callee, const int64_t *symbols, Frame *frame)
{
    int64_t sizes[callee.symbols->count + 1];
    for (int64_t k = 0; k < callee.symbols->count; k++)
        sizes[k] = symbols[callee.symbols->items[k]];
    *frame = (Frame){.mark = self->run->stack.used};
    return bind_frame(self->program->callees[callee.callee], sizes, self->run, frame);
}

static const Numbers *shape_in(const Frame *frame, int64_t k)
{
    return ((const Header *)frame->words)->shapes->items[k];
}

static Status prepare(Machine *self, Register *value, int64_t axis, int64_t length, int is_written)
{
    if (is_ready(value, axis, length, is_written))
        return DONE;
    double start = self->seconds ? now() : 0;
    Status status = make_ready(self->file, value, axis, length);
    if (self->seconds)
        *self->copy_seconds += now() - start;
    return status;
}

/* Runs the body, and leaves its outputs in `results`, even if it fails. */
static Status run_body(Machine *self, const Apply *apply, const int64_t *symbols, Register *results)
{
    Frame frame;
    Status status = bind_to(self, apply->body, symbols, &frame);
    const Program *body = self->program->callees[apply->body.callee];
    char *bases[FIRST_INPUT + apply->inputs->count + apply->results->count];
    bases[ABSOLUTE] = NULL, bases[ARENA] = frame.arena, bases[CONSTANTS] = body->constants;
    char **next = bases + FIRST_INPUT;
    for (int64_t k = 0; k < apply->inputs->count; k++) {
        int64_t input = apply->inputs->items[k];
        *next++ = input < 0 ? self->operands[~input] : self->registers[input].data;
    }
    for (int64_t k = 0; k < apply->results->count && status == DONE; k++) {
        const Result *result = apply->results->items[k];
        const Numbers *shape = shape_in(&frame, k);
        results[k] = (Register){.type = result->type, .itemsize = result->itemsize,
                                .rank = shape->count, .axis = DENSE};
        for (int64_t axis = 0; axis < shape->count; axis++)
            results[k].shape[axis] = shape->items[axis];
        status = allocate(self->file, &results[k]);
        *next++ = results[k].data;
    }
    double *seconds = seconds_of(self->program, apply->body.callee, self->seconds);
    if (status == DONE)
        status = run_launches(body, (const Header *)frame.words, bases, seconds, self->run);
    pop_frame(&self->run->stack, &frame);
    return status;
}

static Status call(Machine *self, const Apply *apply, const Frame *guard, int64_t *symbols)
{
    Register *registers = self->registers;
    for (int64_t k = 0; k < apply->layouts->count; k++) {
        const Layout *layout = apply->layouts->items[k];
        Register *value = &registers[layout->source];
        int64_t length = layout->axis == DENSE ? 0 : shape_in(guard, LAYOUT_LENGTHS)->items[k];
        if (prepare(self, value, layout->axis, length, layout->is_written) != DONE)
            return NO_MEMORY;
        symbols[apply->symbol_count + k] = value->capacity;
    }
    int64_t made = apply->results->count, count = made + apply->aliases->count, targets[count + 1];
    Register results[count + 1];
    for (int64_t k = 0; k < made; k++)
        results[k].block = NULL, targets[k] = ((const Result *)apply->results->items[k])->target;
    Status status = run_body(self, apply, symbols, results);
    for (int64_t k = made; k < count; k++) {
        const Alias *alias = apply->aliases->items[k - made];
        results[k] = shared(&registers[alias->source]), targets[k] = alias->target;
        if (results[k].axis != DENSE)
            results[k].shape[results[k].axis] = shape_in(guard, ALIAS_LENGTHS)->items[k - made];
    }
    for (int64_t k = 0; k < apply->released->count; k++)
        release(self->file, &registers[apply->released->items[k]]);
    for (int64_t k = 0; k < count; k++)
        replace(self->file, &registers[targets[k]], results[k]);
    return status;
}

static int run_apply(Machine *self, const Apply *apply)
{
    int64_t symbols[apply->symbol_count + apply->layouts->count + 1], *next = symbols;
    for (int64_t k = 0; k < apply->patterns->count; k++) {
        const Pattern *pattern = apply->patterns->items[k];
        if (!matches(pattern, &self->registers[pattern->source], &next))
            return 0;
    }
    Frame guard;
    Status bound = bind_to(self, apply->guard, symbols, &guard);
    int holds = bound == DONE;
    for (int64_t k = 0; holds && k < shape_in(&guard, CONDITIONS)->count; k++)
        holds = shape_in(&guard, CONDITIONS)->items[k] != 0;
    if (holds)
        self->status = call(self, apply, &guard, symbols);
    if (bound == NO_MEMORY)
        self->status = bound;
    pop_frame(&self->run->stack, &guard);
    return holds || bound == NO_MEMORY;
}

/* All sources are read before any register is released or set. */
static void move(Machine *self, const Numbers *const *lists)
{
    const Numbers *targets = lists[0], *sources = lists[1], *released = lists[2];
    Register values[sources->count + 1];
    for (int64_t k = 0; k < sources->count; k++)
        values[k] = shared(&self->registers[sources->items[k]]);
    for (int64_t k = 0; k < released->count; k++)
        release(self->file, &self->registers[released->items[k]]);
    for (int64_t k = 0; k < targets->count; k++)
        replace(self->file, &self->registers[targets->items[k]], values[k]);
}

/* An integer, which is in the register `source` unless that is -1. */
typedef struct {
    int64_t source, number;
} Integer;

static int read_integer(const Machine *self, Integer integer, int64_t *number)
{
    if (integer.source < 0)
        return *number = integer.number, 1;
    const Register *value = &self->registers[integer.source];
    if ((value->type != INT32 && value->type != INT64) || !has_one_element(value))
        return 0;
    return *number = element(value, 0), 1;
}

/* `other` is the register that is set or stored. The integers are a position; the bounds of a
   slice; or an axis, and whether to stack along it. */
typedef struct {
    int64_t array, other;
    Integer first, second;
} ArrayAccess;

static void gather_array(Machine *self, int64_t target, const Numbers *sources)
{
    Register array;
    if ((self->status = new_array(self->file, sources->count, &array)) != DONE)
        return;
    for (int64_t k = 0; k < sources->count; k++)
        append_item(&array, &self->registers[sources->items[k]]);
    replace(self->file, &self->registers[target], array);
}

/* A bound of a slice, as Python reads it. */
static int64_t clamped(int64_t bound, int64_t length)
{
    return bound < 0 ? MAX(bound + length, 0) : MIN(bound, length);
}

/* Makes another array or a tensor of an array's items. */
static int derive_from_array(Machine *self, int64_t operation, const ArrayAccess *access)
{
    const Register *array = &self->registers[access->array];
    int64_t length = array->shape[0], a, b;
    if (array->type != ARRAY || !read_integer(self, access->first, &a) ||
        !read_integer(self, access->second, &b))
        return 0;
    Register result;
    if (operation == ARRAY_SLICE) {
        a = clamped(a, length), b = clamped(b, length);
        self->status = select_items(self->file, array, a, b, -1, &result);
    } else if (operation == ARRAY_WITHOUT) {
        if (a < -length || a >= length)
            return 0;
        self->status = select_items(self->file, array, 0, length, clamped(a, length), &result);
    } else {
        if (!can_join(array, &a, b))
            return 0;
        self->status =
            (operation == ARRAY_JOIN ? join_items : measure_items)(self->file, array, a, b, &result);
    }
    if (self->status == DONE)
        replace(self->file, &self->registers[access->other], result);
    return 1;
}

static int access_array(Machine *self, int64_t operation, const ArrayAccess *access)
{
    Register *array = &self->registers[access->array], *other = &self->registers[access->other];
    int64_t length = array->shape[0], at;
    if (array->type != ARRAY || !read_integer(self, access->first, &at))
        return 0;
    if (operation == ARRAY_LENGTH) {
        Register count = {.type = INT64, .itemsize = 8, .rank = 1, .axis = DENSE, .shape = {1}};
        if ((self->status = allocate(self->file, &count)) == DONE) {
            *(int64_t *)count.data = length;
            replace(self->file, other, count);
        }
    } else if (operation == ARRAY_READ) {
        at += at < 0 ? length : 0;
        if (at < 0 || at >= length)
            return 0;
        replace(self->file, other, shared((Register *)array->data + at));
    } else {
        if (at < 0 || at > length || other->type == ARRAY)
            return 0;
        if ((self->status = prepare(self, array, 0, MAX(length, at + 1), 1)) == DONE) {
            if (at == length)
                ((Register *)array->data)[array->shape[0]++].block = NULL;
            replace(self->file, (Register *)array->data + at, shared(other));
        }
    }
    return 1;
}

static int run_on_array(Machine *self, int64_t operation, const int64_t *words)
{
    if (operation == ARRAY_NEW)
        return gather_array(self, words[0], (const Numbers *)words[1]), 1;
    const ArrayAccess *access = (const ArrayAccess *)words;
    return (operation < ARRAY_NEW ? access_array : derive_from_array)(self, operation, access);
}

/* The target shares the first rows of the source. The register `count` says how many. */
typedef struct {
    int64_t target, source, count;
} Cut;

static int take_first_rows(Machine *self, const Cut *cut)
{
    const Register *source = &self->registers[cut->source], *count = &self->registers[cut->count];
    if (source->type < BOOL || source->rank == 0 || source->axis != DENSE || source->origin >= 0 ||
        count->type != INT64 || !has_one_element(count) ||
        (uint64_t)element(count, 0) > (uint64_t)source->shape[0])
        return 0;
    Register rows = shared(source);
    rows.shape[0] = element(count, 0), rows.origin = -1;
    replace(self->file, &self->registers[cut->target], rows);
    return 1;
}

/* The launch's first operand is the register file. Its own time is that of the copies. */
Status run_machine(const Program *program, const List *code, char *const *operands, double *seconds,
                   double *own_seconds, Run *run)
{
    RegisterFile *file = (RegisterFile *)operands[0];
    Machine self = {program, operands, file, file->registers, seconds, own_seconds, run, DONE};
    for (int64_t at = 0; self.status == DONE;) {
        const Instruction *instruction = code->items[at];
        const int64_t *words = instruction->words;
        int64_t next = instruction->next;
        switch (instruction->operation) {
        case EXIT:
            file->exit = words[0];
            return DONE;
        case JUMP:
            if (next < at && (file->turns++, run->is_interrupted(run)))
                return INTERRUPTED;
            break;
        case BRANCH: {
            const Register *flag = &self.registers[words[0]];
            next = flag->type != BOOL || !has_one_element(flag) ? at + 1
                   : *flag->data                                ? next
                                                                : words[1];
            break;
        }
        case MOVE:
            move(&self, (const Numbers *const *)words);
            break;
        case APPLY:
            next = run_apply(&self, (const Apply *)words) ? next : at + 1;
            break;
        case FIRST_ROWS:
            next = take_first_rows(&self, (const Cut *)words) ? next : at + 1;
            break;
        default:
            if (!run_on_array(&self, instruction->operation, words))
                next = at + 1;
        }
        at = next;
    }
    return self.status;
}
