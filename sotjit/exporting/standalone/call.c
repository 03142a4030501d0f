/* One call of a model: fills the registers, runs the machine, and hands its results over. */

#include "model.h"

#include <stdlib.h>
#include <string.h>

static int never(Run *run)
{
    return 0;
}

static void fill_registers(const Model *model, const sotjit_tensor *inputs, Register *registers)
{
    const Build *build = model->build;
    for (int64_t k = 0; k < build->preloads->count; k++) {
        const Preload *weight = build->preloads->items[k];
        char *data = model->weights + weight->section->offset;
        registers[weight->target] = borrowed(data, weight->dtype, weight->rank, weight->shape);
    }
    for (int64_t k = 0; k < build->inputs->count; k++)
        if (description.signature.inputs[k].is_used)
            registers[build->inputs->items[k]] =
                borrowed(inputs[k].data, inputs[k].dtype, inputs[k].rank, inputs[k].shape);
}

static Status run_program(const Model *model, RegisterFile *file, Run *run)
{
    const Program *program = model->build->program;
    const List *operands = model->build->operands;
    const int64_t no_sizes[1] = {0};
    Frame frame = {0};
    Status status = bind_frame(program, no_sizes, run, &frame);
    char *bases[FIRST_INPUT + 1 + operands->count];
    bases[ABSOLUTE] = NULL, bases[ARENA] = frame.arena, bases[CONSTANTS] = program->constants;
    bases[FIRST_INPUT] = (char *)file;
    for (int64_t k = 0; k < operands->count; k++)
        bases[FIRST_INPUT + 1 + k] = model->weights + ((const Section *)operands->items[k])->offset;
    if (status == DONE)
        status = run_launches(program, (const Header *)frame.words, bases, NULL, run);
    pop_frame(&run->stack, &frame);
    return status;
}

static Status run_in_arena(Model *model, RegisterFile *file)
{
    lock_library();
    char *arena = take_arena(model->stack_bytes);
    unlock_library();
    if (arena == NULL)
        return model->stack_bytes = 0, NO_MEMORY;
    Run run = {{arena, arena_size(arena)}, never, model->threads};
    begin_call(model->is_brief);
    Status status = run_program(model, file, &run);
    model->is_brief = end_call();
    model->stack_bytes = status == DONE ? run.stack.peak : 0;
    lock_library();
    return_arena(arena);
    unlock_library();
    return status;
}

/* A result is copied only if it is not dense, or its memory is not its own. */
static Status take_outputs(const Build *build, RegisterFile *file, sotjit_tensor *outputs)
{
    for (int64_t k = 0; k < build->outputs->count; k++) {
        Register *value = &file->registers[build->outputs->items[k]];
        if (!is_ready(value, DENSE, 0, 1) && make_ready(file, value, DENSE, 0) != DONE) {
            while (k > 0)
                release_output(&outputs[--k]);
            return NO_MEMORY;
        }
        outputs[k] = as_output(value);
        value->block = NULL; /* It now borrows the data, in case it is another output too. */
    }
    return DONE;
}

static sotjit_status refuse(Exit exit, const sotjit_tensor *inputs, sotjit_error *error)
{
    const char *before = " on ";
    fail(error, exit.status, "the model cannot run");
    for (size_t k = 0; k < description.signature.input_count; k++) {
        const sotjit_spec *spec = &description.signature.inputs[k];
        if (!spec->is_used)
            continue;
        append(error, "%s%.60s = ", before, spec->name), before = ", ";
        append_type(error, inputs[k].dtype, inputs[k].rank, inputs[k].shape);
    }
    append(error, ": %s", exit.reason);
    return exit.status;
}

static Exit exit_for(Status status)
{
    switch (status) {
    case BAD_DATA:
        return (Exit){SOTJIT_BAD_DATA, BAD_DATA_MESSAGE};
    case NOT_FINITE:
        return (Exit){SOTJIT_BAD_DATA, "an infinity or a NaN has reached a merged convolution"};
    case TOO_LARGE:
        return (Exit){SOTJIT_BAD_SHAPE, "a size does not fit in 64 bits"};
    default:
        return (Exit){SOTJIT_NO_MEMORY, "there is not enough memory"};
    }
}

static Exit exit_taken(const Build *build, const RegisterFile *file)
{
    Exit exit = *(const Exit *)build->exits->items[file->exit];
    for (int64_t k = 0; k < build->outputs->count && exit.status == SOTJIT_OK; k++)
        if (file->registers[build->outputs->items[k]].type < BOOL)
            exit = (Exit){SOTJIT_BAD_DATA, "the branches that it takes leave an output unset"};
    return exit;
}

static sotjit_status run_checked(Model *model, const sotjit_tensor *inputs, sotjit_tensor *outputs,
                                 sotjit_error *error)
{
    const Build *build = model->build;
    RegisterFile *file = calloc(1, sizeof(RegisterFile) + build->register_count * sizeof(Register));
    if (file == NULL)
        return refuse(exit_for(NO_MEMORY), inputs, error);
    fill_registers(model, inputs, file->registers);
    Status status = run_in_arena(model, file);
    Exit exit = status == DONE ? exit_taken(build, file) : exit_for(status);
    if (exit.status == SOTJIT_OK && (status = take_outputs(build, file, outputs)) != DONE)
        exit = exit_for(status);
    clear_registers(file, 0, build->register_count);
    free(file);
    return exit.status == SOTJIT_OK ? fail(error, SOTJIT_OK, "%s", "") : refuse(exit, inputs, error);
}

sotjit_status run_model(Model *model, const sotjit_tensor *inputs, size_t input_count,
                        sotjit_tensor *outputs, size_t output_count, sotjit_error *error)
{
    const sotjit_signature *signature = &description.signature;
    if (outputs != NULL)
        memset(outputs, 0, MIN(output_count, signature->output_count) * sizeof *outputs);
    if (input_count != signature->input_count || output_count != signature->output_count)
        return fail(error, SOTJIT_BAD_ARGUMENT,
                    "the model has %zu inputs and %zu outputs, not %zu and %zu",
                    signature->input_count, signature->output_count, input_count, output_count);
    if (model == NULL || outputs == NULL || (inputs == NULL && input_count > 0))
        return fail(error, SOTJIT_BAD_ARGUMENT, "the model, its inputs or its outputs are NULL");
    for (size_t k = 0; k < input_count; k++) {
        sotjit_status status = check_input(&signature->inputs[k], &inputs[k], error);
        if (status != SOTJIT_OK)
            return status;
    }
    return run_checked(model, inputs, outputs, error);
}

void release_output(sotjit_tensor *output)
{
    if (output == NULL)
        return;
    free_aligned(output->owner);
    memset(output, 0, sizeof *output);
}
