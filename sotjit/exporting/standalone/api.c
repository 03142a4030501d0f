/* The library's public functions. `exporting/linking.py` replaces NAME here and in the header, so
   that one program can link several models. */

#include "model.h"

#define PUBLIC __attribute__((visibility("default")))

typedef struct NAME_model NAME_model;

PUBLIC const sotjit_signature *NAME_model_signature(void)
{
    return &description.signature;
}

PUBLIC sotjit_status NAME_model_open(const char *weights, int threads, NAME_model **model,
                                     sotjit_error *error)
{
    Model *opened = NULL;
    if (model == NULL)
        return fail(error, SOTJIT_BAD_ARGUMENT, "the place for the model is NULL");
    sotjit_status status = open_model(weights, threads, &opened, error);
    *model = (NAME_model *)opened;
    return status;
}

PUBLIC const char *NAME_model_target(const NAME_model *model)
{
    return model ? ((const Model *)model)->build->target : "";
}

PUBLIC int NAME_model_threads(const NAME_model *model)
{
    return model ? ((const Model *)model)->threads : 0;
}

PUBLIC sotjit_status NAME_model_run(NAME_model *model, const sotjit_tensor *inputs,
                                    size_t input_count, sotjit_tensor *outputs, size_t output_count,
                                    sotjit_error *error)
{
    return run_model((Model *)model, inputs, input_count, outputs, output_count, error);
}

PUBLIC void NAME_model_release(sotjit_tensor *output)
{
    release_output(output);
}

PUBLIC void NAME_model_close(NAME_model *model)
{
    close_model((Model *)model);
}
