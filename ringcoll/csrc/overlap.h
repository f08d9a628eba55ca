/* Whether arrays share memory. It knows nothing of Python. It may take separate arrays for ones
 * that overlap, and _arrays/overlap.py then has the last word. */
#pragma once

#include "layout.h"

/* The addresses that an array reaches. A strided one uses `width` bytes of every `period`. */
typedef struct {
    uintptr_t start, end;
    int64_t period, width;
    bool written;
} Span;

typedef struct {
    int64_t value, index;
} Key;

/* False if it may overlap itself. */
bool span_of_strided(Span *span, const char *data, int ndim, const intptr_t *shape, const intptr_t *strides,
                     int64_t itemsize);

/* It takes one pass if they are in order. `keys` has room for twice `count`. */
void sort_keys(Key *keys, int64_t count);

/* Whether no written span shares memory with another. `keys` has each span's index, and room as
 * above. It changes the spans. */
bool are_separate(Span *spans, Key *keys, int64_t count);
