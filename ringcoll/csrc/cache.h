/* A ring's bounded cache, from fingerprints to the recipes that Python has made for them. */
#pragma once

#include "fingerprint.h"

/* A Recipe of _calls/buffers.py. The pointers are borrowed from `recipe`. */
typedef struct Entry {
    struct Entry *next;
    uint64_t hash;
    PyObject *recipe, *held;
    Plan plan;
    PyObject *order, *new_outputs, *deliver;
    size_t bytes;
    Py_ssize_t word_count;
    char **separate; /* the leaves' addresses when they were last found not to overlap */
    int64_t words[];
} Entry;

enum { BUCKETS = 4096 };

typedef struct {
    Entry *buckets[BUCKETS];
    size_t bytes, entries;
} Cache;

Entry *find_entry(Cache *cache, const Fingerprint *print);
/* False comes with an exception. */
bool add_entry_for(Cache *cache, const Fingerprint *print, PyObject *recipe, PyObject *held);
void clear_cache(Cache *cache);

/* Where the leaf with this index in the plan's order is, among those of x or of out. */
static inline Py_ssize_t leaf_index(const Entry *entry, Py_ssize_t index) {
    return entry->order == Py_None ? index : PyLong_AsSsize_t(PyList_GetItem(entry->order, index));
}
