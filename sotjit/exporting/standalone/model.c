/* Opens and closes a model. */

#include "model.h"

#include <stdlib.h>

static int64_t open_models;

sotjit_status open_model(const char *weights, int threads, Model **model, sotjit_error *error)
{
    if (weights == NULL)
        return fail(error, SOTJIT_BAD_ARGUMENT, "the path of the weights is NULL");
    if (threads < 0)
        return fail(error, SOTJIT_BAD_ARGUMENT, "the number of threads cannot be %d", threads);
    const Build *build;
    char *start;
    sotjit_status status = choose_build(&build, error);
    if (status != SOTJIT_OK || (status = map_weights(weights, build, &start, error)) != SOTJIT_OK)
        return status;
    if ((*model = malloc(sizeof(Model))) == NULL) {
        unmap_weights(start);
        return fail(error, SOTJIT_NO_MEMORY, "there is no memory for the model");
    }
    int cores = usable_cores();
    **model = (Model){build, start, MIN(threads ? threads : cores, MOST_THREADS), 0, 0};
    lock_library();
    if (open_models++ == 0)
        share_cores(cores, NULL, 0);
    unlock_library();
    return fail(error, SOTJIT_OK, "%s", "");
}

void close_model(Model *model)
{
    if (model == NULL)
        return;
    unmap_weights(model->weights);
    free(model);
    lock_library();
    if (--open_models == 0)
        free_arenas();
    unlock_library();
}
