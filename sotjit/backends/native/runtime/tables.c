/* Works out the tables of offsets through which kernels walk their operands. */

#include "program.h"

enum { GRID, WINDOWS };

/* Index i adds `stride * i` to an offset, except that the indices from `flat_start` up to
   `flat_stop` count as one. Without such a stretch, both are `size`. */
typedef struct {
    int64_t size, stride, flat_start, flat_stop;
} Axis;

/* The offset of every element, the last axis running fastest. */
typedef struct {
    int64_t start, rank;
    Axis axes[];
} Grid;

static int64_t *fill_grid(int64_t *table, int64_t start, const Axis *axes, int64_t rank)
{
    const Axis axis = *axes;
    if (rank == 1 && axis.flat_start >= axis.size) {
        for (int64_t i = 0; i < axis.size; i++, start += axis.stride)
            table[i] = start;
        return table + axis.size;
    }
    for (int64_t i = 0; i < axis.size; i++) {
        if (rank == 1)
            *table++ = start;
        else
            table = fill_grid(table, start, axes + 1, rank - 1);
        start += i < axis.flat_start || i + 1 >= axis.flat_stop ? axis.stride : 0;
    }
    return table;
}

/* A window's way along one axis of an image whose pixels lie `spacing` apart. The first `head`
   positions may start outside the image, and those from `tail` on end outside it. Each of them is
   a kind of its own, and one more kind stands for those between, of which there is at least one. */
typedef struct {
    int64_t kinds, head, tail, taps, stride, before, dilation, extent, spacing;
} Slide;

/* A record for each combination of kinds. It counts the taps inside the image. Each tap's offsets
   in the image and in the weights follow, for those inside first. */
typedef struct {
    int64_t weight_stride, rank;
    Slide axes[];
} Windows;

static void fill_record(int64_t *record, const Windows *windows, const int64_t *kind, int64_t taps)
{
    int64_t rank = windows->rank, corner[rank + 1], tap[rank + 1], inside = 0, outside = taps;
    for (int64_t k = 0; k < rank; k++) {
        const Slide *axis = &windows->axes[k];
        int64_t position = kind[k] <= axis->head ? kind[k] : axis->tail + kind[k] - axis->head - 1;
        corner[k] = position * axis->stride - axis->before;
        tap[k] = 0;
    }
    for (int64_t number = 0; number < taps; number++) {
        int64_t offset = 0, is_inside = 1;
        for (int64_t k = 0; k < rank; k++) {
            const Slide *axis = &windows->axes[k];
            int64_t pixel = corner[k] + tap[k] * axis->dilation;
            is_inside &= pixel >= 0 && pixel < axis->extent;
            offset += tap[k] * axis->dilation * axis->spacing;
        }
        int64_t slot = is_inside ? inside++ : --outside;
        record[2 * slot + 1] = offset;
        record[2 * slot + 2] = number * windows->weight_stride;
        for (int64_t k = rank - 1; k >= 0 && ++tap[k] == windows->axes[k].taps; k--)
            tap[k] = 0;
    }
    record[0] = inside;
}

static void fill_windows(int64_t *table, const Windows *windows)
{
    int64_t rank = windows->rank, kind[rank + 1], records = 1, taps = 1;
    for (int64_t k = 0; k < rank; k++) {
        records *= windows->axes[k].kinds;
        taps *= windows->axes[k].taps;
        kind[k] = 0;
    }
    for (; records > 0; records--, table += 1 + 2 * taps) {
        fill_record(table, windows, kind, taps);
        for (int64_t k = rank - 1; k >= 0 && ++kind[k] == windows->axes[k].kinds; k--)
            kind[k] = 0;
    }
}

void fill_table(const Fill *fill)
{
    if (fill->generator == GRID) {
        const Grid *grid = (const Grid *)fill->parameters;
        fill_grid(fill->table, grid->start, grid->axes, grid->rank);
    } else {
        fill_windows(fill->table, (const Windows *)fill->parameters);
    }
}
