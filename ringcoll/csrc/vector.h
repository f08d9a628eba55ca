/* Arrays that grow. Null and false come with a MemoryError. */
#pragma once

#include "native.h"
#include "overlap.h"

typedef struct {
    void *items;
    Py_ssize_t count, room;
} Vector;

/* Adds `count` items, and points to the first of them. */
#define EXTEND(vector, count, type) ((type *)extend(vector, count, sizeof(type)))

static inline void *extend(Vector *self, Py_ssize_t count, size_t size) {
    Py_ssize_t needed = self->count + count;
    if (needed >= self->room) {
        void *grown = PyMem_Realloc(self->items, (needed + needed / 8 + 8) * size);
        if (!grown) return PyErr_NoMemory();
        self->items = grown, self->room = needed + needed / 8 + 8;
    }
    self->count = needed;
    return (char *)self->items + (needed - count) * size;
}

/* There are seldom more than a few, and a call of memcpy would take longer. */
static inline void copy_words(void *to, const void *from, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        memcpy((char *)to + 8 * i, (const char *)from + 8 * i, 8);
        __asm__("" ::: "memory");
    }
}

static inline bool append_words(Vector *self, const void *words, Py_ssize_t count) {
    int64_t *added = EXTEND(self, count, int64_t);
    if (added) copy_words(added, words, count);
    return added;
}

/* Keys for `sort_keys`, with each index once. Those of an earlier sort may `stay`, if there were as many. */
static inline Key *keys_for(Vector *self, Py_ssize_t count, bool stay) {
    if (stay && count && self->count == 2 * count) return self->items;
    self->count = 0;
    Key *keys = EXTEND(self, 2 * count, Key);
    for (Py_ssize_t i = 0; keys && i < count; i++) keys[i].index = i;
    return keys;
}

static inline void free_vector(Vector *self) {
    PyMem_Free(self->items);
    *self = (Vector){0};
}
