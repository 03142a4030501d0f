/* Writes the message of a status. One that is too long is cut. */

#include "model.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

sotjit_status fail(sotjit_error *error, sotjit_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (error != NULL)
        vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return status;
}

void append(sotjit_error *error, const char *format, ...)
{
    if (error == NULL)
        return;
    size_t length = strlen(error->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message + length, sizeof error->message - length, format, arguments);
    va_end(arguments);
}
