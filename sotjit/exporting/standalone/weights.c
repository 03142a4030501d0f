/* Checks and maps the weights file, which `exporting/weights_file.py` writes.

   No offset or length comes from the file. The library has them all, and the file must match it. */

#include "model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { CHUNK_BYTES = 1 << 16 };

static const char *const CANNOT_READ = "cannot read the weights in %.600s: %s";

static sotjit_status check_header(const char *path, const File *file, sotjit_error *error)
{
    const FileHeader *wanted = description.header;
    FileHeader found = {0};
    const char *fault = read_file(file, &found, MIN(file->bytes, (int64_t)sizeof found), 0);
    if (fault != NULL)
        return fail(error, SOTJIT_BAD_WEIGHTS, CANNOT_READ, path, fault);
    if (file->bytes >= (int64_t)sizeof found) {
        fault = memcmp(found.magic, wanted->magic, sizeof found.magic) ? "is not a file of weights"
                : found.version != wanted->version    ? "is from another version of sotjit"
                : memcmp(&found, wanted, sizeof found) ? "has the weights of another export"
                                                       : NULL;
    }
    if (fault != NULL)
        return fail(error, SOTJIT_BAD_WEIGHTS, "%.600s %s", path, fault);
    if (file->bytes != wanted->file_bytes)
        return fail(error, SOTJIT_BAD_WEIGHTS, "%.600s %s: it has %" PRId64 " bytes, not %" PRId64,
                    path, file->bytes < wanted->file_bytes ? "is cut short" : "is too long",
                    file->bytes, wanted->file_bytes);
    return SOTJIT_OK;
}

/* It reads the file and not the mapping, so weights that no call needs never become resident. */
static sotjit_status check_section(const char *path, const File *file, const Section *section,
                                   uint64_t *chunk, sotjit_error *error)
{
    uint64_t sum = 0, factor = 1;
    for (int64_t done = 0; done < section->bytes; done += CHUNK_BYTES) {
        int64_t bytes = MIN(CHUNK_BYTES, section->bytes - done);
        const char *fault = read_file(file, chunk, bytes, section->offset + done);
        if (fault != NULL)
            return fail(error, SOTJIT_BAD_WEIGHTS, CANNOT_READ, path, fault);
        for (int64_t k = 0; k < bytes / 8; k++, factor += 2)
            sum += (chunk[k] ^ chunk[k] >> 32) * factor;
    }
    if (sum == section->checksum)
        return SOTJIT_OK;
    return fail(error, SOTJIT_BAD_WEIGHTS, "%.600s is damaged: a checksum does not match", path);
}

sotjit_status map_weights(const char *path, const Build *build, char **start, sotjit_error *error)
{
    File file;
    const char *fault = open_file(path, &file);
    if (fault != NULL)
        return fail(error, SOTJIT_BAD_WEIGHTS, CANNOT_READ, path, fault);
    uint64_t *chunk = malloc(CHUNK_BYTES);
    sotjit_status status = chunk ? check_header(path, &file, error) : SOTJIT_NO_MEMORY;
    for (int64_t k = 0; k < build->sections->count && status == SOTJIT_OK; k++)
        status = check_section(path, &file, build->sections->items[k], chunk, error);
    if (status == SOTJIT_NO_MEMORY || (status == SOTJIT_OK && (*start = map_file(&file)) == NULL))
        status = fail(error, SOTJIT_NO_MEMORY, "there is no memory to map %.600s", path);
    free(chunk);
    close_file(&file);
    return status;
}

void unmap_weights(char *start)
{
    unmap_file(start, description.header->file_bytes);
}
