/* A call's fingerprint: every fact about its arguments that Python's checks and planning look at,
 * apart from its name and its arrays' addresses. Calls with equal fingerprints need the same plan.
 *
 * Nothing here accepts or refuses a call. A value that is not known here just has no fingerprint.
 */
#pragma once

#include "native.h"

typedef struct {
    PyObject *object; /* a reference, so that the memory stays */
    char *start;
    int64_t bytes;
    bool is_tensor, is_integer; /* the second: made from a Python int or bool */
} Leaf;

typedef struct {
    int64_t *words;
    Leaf *leaves; /* those of x in the order found, and then those of out */
    Py_ssize_t word_count, word_room, leaf_count, leaf_room, input_count;
    uint64_t largest_integer; /* in magnitude. It is no part of the fingerprint. */
    bool has_tensors, has_integers, converts;
} Fingerprint;

/* False if there is none. An exception from Python code is left set. `options` are compared by value
 * if they are integers, strings or sequences of those, and else by identity. */
bool take_fingerprint(Fingerprint *self, PyObject *x, PyObject *out, PyObject *const *options, Py_ssize_t count);
/* A list of what must stay alive for as long as the fingerprint is kept. */
PyObject *known_by_identity(const Fingerprint *self, PyObject *const *options, Py_ssize_t count);
/* Adds a leaf for a new output, and takes over the reference. False, with or without an exception, if
 * it is no plain array or tensor. */
bool add_output(Fingerprint *self, PyObject *output);
/* Converts the leaves that are Python's integers to `dtype`: int64, float64, or None to leave them.
 * False comes with an exception. */
bool cast_integers(Fingerprint *self, PyObject *dtype);
void release_leaves(Fingerprint *self);
/* Tells autograd that these tensors have been written. */
bool mark_written(const Leaf *leaves, Py_ssize_t count);

static inline bool overlap(const Leaf *a, const Leaf *b) {
    return a->bytes && b->bytes && (uintptr_t)a->start < (uintptr_t)b->start + b->bytes &&
           (uintptr_t)b->start < (uintptr_t)a->start + a->bytes;
}

/* Whether an output shares memory with any array but the input in the same place in the group. */
bool members_overlap(const Leaf *inputs, const Leaf *outputs, Py_ssize_t count);
