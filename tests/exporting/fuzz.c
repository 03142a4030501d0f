/* Calls the export `net` from eight threads, on drawn inputs and files that are mostly bad.

   usage: fuzz WEIGHTS FOLDER DRAWS. The model takes an image and a count of turns. It prints how
   often it met each status, and aborts on a wrong one. */

#include "net.h"

#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { THREADS = 8, OUTPUTS = 2, STATUSES = SOTJIT_NO_MEMORY + 1 };

static net_model *shared;
static const char *folder;
static unsigned char *weights;
static long weight_bytes, draws;
static atomic_long seen[STATUSES];

static long below(unsigned *seed, long limit)
{
    return rand_r(seed) % limit;
}

static int64_t odd_number(unsigned *seed)
{
    static const int64_t EDGES[] = {0, -1, -2, 10, 13, 1L << 31, 1L << 32, 1L << 62, INT64_MAX, INT64_MIN};
    return below(seed, 2) ? EDGES[below(seed, sizeof EDGES / sizeof *EDGES)] : below(seed, 12);
}

static void note(sotjit_status status, const sotjit_error *error)
{
    assert(status < STATUSES && (status == SOTJIT_OK) == (strlen(error->message) == 0));
    seen[status]++;
}

/* Damages one field. A tensor never claims more bytes than it has. */
static void damage(sotjit_tensor *tensor, unsigned *seed)
{
    switch (below(seed, 6)) {
    case 0: tensor->dtype = odd_number(seed); break;
    case 1: tensor->rank = odd_number(seed); break;
    case 2: tensor->bytes = below(seed, tensor->bytes); break;
    case 3: tensor->data = below(seed, 2) ? NULL : (char *)tensor->data + 1, tensor->bytes--; break;
    default: tensor->shape[below(seed, 4)] = odd_number(seed);
    }
}

static void call(net_model *model, unsigned *seed)
{
    int64_t batch = 1 + below(seed, 3), height = 1 + below(seed, 40), width = 2 + 2 * below(seed, 20);
    size_t count = batch * 3 * height * width;
    float *image = malloc(count * sizeof(float));
    int64_t *turns = malloc(sizeof *turns);
    for (size_t k = 0; k < count; k++)
        image[k] = k % 7 - 3.0f;
    if (below(seed, 4) == 0) /* It may be a NaN, or huge. */
        for (size_t k = 0; k < sizeof(float); k++)
            ((unsigned char *)image)[k] = below(seed, 2) ? 255 : below(seed, 256);
    *turns = odd_number(seed);
    sotjit_tensor outputs[OUTPUTS], inputs[] = {
        {SOTJIT_FLOAT32, 4, {batch, 3, height, width}, image, count * sizeof(float)},
        {SOTJIT_INT64, 0, {0}, turns, sizeof *turns},
    };
    if (below(seed, 3))
        damage(&inputs[below(seed, 2)], seed);
    sotjit_error error;
    int fault = below(seed, 50);
    sotjit_status status = net_model_run(fault == 0 ? NULL : model, fault == 1 ? NULL : inputs,
                                         fault == 2 ? 3 : 2, outputs, OUTPUTS, &error);
    note(status, &error);
    for (int k = 0; k < OUTPUTS; k++) {
        assert((status == SOTJIT_OK) == (outputs[k].data != NULL));
        if (status == SOTJIT_OK)
            memset(outputs[k].data, 0, outputs[k].bytes);
        net_model_release(&outputs[k]);
        net_model_release(&outputs[k]);
    }
    free(image), free(turns);
}

static void open_damaged(const char *path, unsigned *seed)
{
    long at = below(seed, below(seed, 2) ? 56 : weight_bytes), kind = below(seed, 4);
    FILE *file = fopen(path, "wb");
    fwrite(weights, 1, kind == 0 ? at : weight_bytes, file);
    if (kind == 1)
        fputc(0, file);
    if (kind > 1 && fseek(file, at, SEEK_SET) == 0)
        fputc(weights[at] ^ (1 + below(seed, 255)), file);
    fclose(file);
    net_model *model;
    sotjit_error error;
    sotjit_status status = net_model_open(below(seed, 50) ? path : folder, 2, &model, &error);
    note(status, &error);
    assert(status == SOTJIT_BAD_WEIGHTS ? model == NULL : kind > 1 && at >= 56 && at < 64);
    net_model_close(model);
    remove(path);
}

static void *work(void *number)
{
    unsigned seed = (uintptr_t)number;
    char path[4096];
    snprintf(path, sizeof path, "%s/%u.bin", folder, seed);
    for (long k = 0; k < draws / THREADS; k++) {
        call(shared, &seed);
        open_damaged(path, &seed);
    }
    return NULL;
}

int main(int count, char **arguments)
{
    FILE *file = fopen(arguments[1], "rb");
    weights = malloc(1 << 20);
    weight_bytes = fread(weights, 1, 1 << 20, file);
    fclose(file);
    folder = arguments[2], draws = atol(arguments[3]);
    assert(net_model_open(NULL, 1, &shared, NULL) == SOTJIT_BAD_ARGUMENT);
    assert(net_model_open(arguments[1], -1, &shared, NULL) == SOTJIT_BAD_ARGUMENT);
    assert(net_model_open(arguments[1], 1, NULL, NULL) == SOTJIT_BAD_ARGUMENT);
    assert(net_model_open(arguments[1], 8, &shared, NULL) == SOTJIT_OK);
    pthread_t threads[THREADS];
    for (uintptr_t k = 0; k < THREADS; k++)
        pthread_create(&threads[k], NULL, work, (void *)k);
    for (int k = 0; k < THREADS; k++)
        pthread_join(threads[k], NULL);
    net_model_close(shared);
    free(weights);
    for (int k = 0; k < STATUSES; k++)
        printf("%ld ", seen[k]);
    return 0;
}
