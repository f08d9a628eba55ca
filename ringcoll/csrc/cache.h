/* A ring's bounded cache, from fingerprints to the recipes that Python has made for them. */
#pragma once

#include "fingerprint.h"

/* A Recipe of _calls/buffers.py. The pointers are borrowed from `recipe`. */
typedef struct Entry {
    struct Entry *next;
    uint64_t hash;
    PyObject *recipe, *held;
    Plan plan;
    PyObject *order, *new_outputs, *deliver, *integer_dtype;
    uint64_t most_integer;
    size_t bytes;
    bool has_served;
    Py_ssize_t word_count;
    char **separate; /* the leaves' addresses when they were last found not to overlap */
    int64_t words[];
} Entry;

enum { BUCKETS = 4096 };

typedef struct {
    Entry *buckets[BUCKETS];
    size_t bytes, entries;
    size_t added_in_vain; /* since an entry last served for the first time */
    uint64_t seen[BUCKETS];
} Cache;

Entry *find_entry(Cache *cache, const Fingerprint *print);
/* Keeping a recipe is a quarter of a miss. So once many in a row have been kept in vain, a
 * fingerprint must come twice. */
bool is_worth_keeping(Cache *cache, const Fingerprint *print);
/* False comes with an exception. */
bool add_entry_for(Cache *cache, Fingerprint *print, PyObject *recipe, PyObject *held);
void clear_cache(Cache *cache);

static inline void note_service(Cache *cache, Entry *entry) {
    if (!entry->has_served) entry->has_served = true, cache->added_in_vain = 0;
}

/* Where the leaf with this index in the plan's order is, among those of x or of out. */
static inline Py_ssize_t leaf_index(const Entry *entry, Py_ssize_t index) {
    return entry->order == Py_None ? index : PyLong_AsSsize_t(PyList_GetItem(entry->order, index));
}
