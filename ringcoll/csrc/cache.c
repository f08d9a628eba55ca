#include "cache.h"

/* When it is full it starts again: a program's steady calls are back within one step. The newest
 * entry always stays, so a huge group is no slower for each tensor than a small one. */
enum { MOST_BYTES = 32 << 20, MOST_ENTRIES = BUCKETS, MOST_ADDED_IN_VAIN = 64 };

/* The Python objects of a recipe, measured roughly with tracemalloc. */
enum { RECIPE_BYTES = 768, BYTES_PER_NEW_OUTPUT = 128 };

static uint64_t hash_of(const Fingerprint *print) {
    uint64_t hash = 0;
    for (Py_ssize_t i = 0; i < print->word_count; i++) hash = (hash << 23 | hash >> 41) * 5 + print->words[i];
    return hash * 0x9E3779B97F4A7C15u;
}

static Entry **link_to(Cache *cache, const Fingerprint *print, uint64_t hash) {
    Entry **link = cache->buckets + (hash >> 40) % BUCKETS;
    while (*link && !((*link)->hash == hash && (*link)->word_count == print->word_count &&
                      !memcmp((*link)->words, print->words, print->word_count * sizeof(int64_t))))
        link = &(*link)->next;
    return link;
}

Entry *find_entry(Cache *cache, const Fingerprint *print) { return *link_to(cache, print, hash_of(print)); }

bool is_worth_keeping(Cache *cache, const Fingerprint *print) {
    if (cache->added_in_vain++ < MOST_ADDED_IN_VAIN) return true;
    uint64_t hash = hash_of(print), *seen = cache->seen + (hash >> 40) % BUCKETS, before = *seen;
    *seen = hash;
    return before == hash;
}

static void remove_entry(Cache *cache, Entry **link) {
    Entry *entry = *link;
    *link = entry->next;
    cache->bytes -= entry->bytes, cache->entries--;
    Py_DECREF(entry->recipe);
    Py_DECREF(entry->held);
    PyMem_Free(entry);
}

void clear_cache(Cache *cache) {
    for (Entry **link = cache->buckets; cache->entries && link < cache->buckets + BUCKETS; link++)
        while (*link) remove_entry(cache, link);
}

/* It does not, if another thread changed the arguments between C's reading them and Python's. */
static bool describes(const Entry *entry, const Fingerprint *print) {
    const Layout *layout = entry->plan.layout;
    Side sides = entry->new_outputs == Py_None ? SIDES : OUTPUT;
    if (print->input_count != layout->count || print->leaf_count < sides * layout->count) return false;
    for (Side side = INPUT; side < sides; side++)
        for (Py_ssize_t i = 0; i < layout->count; i++) {
            const Leaf *leaf = print->leaves + side * layout->count + leaf_index(entry, i);
            if (leaf->object != Py_None && leaf->bytes != array_bytes(layout, i, side)) return false;
        }
    return true;
}

bool add_entry_for(Cache *cache, Fingerprint *print, PyObject *recipe, PyObject *held) {
    enum { PLAN, ORDER, NEW_OUTPUTS, DELIVER, MOST_INTEGER, INTEGER_DTYPE };
    Entry read = {.hash = hash_of(print), .word_count = print->word_count};
    if (!(read.deliver = PyTuple_GetItem(recipe, DELIVER)) || !read_plan(PyTuple_GetItem(recipe, PLAN), &read.plan))
        return false;
    read.order = PyTuple_GetItem(recipe, ORDER), read.new_outputs = PyTuple_GetItem(recipe, NEW_OUTPUTS);
    read.most_integer = integer_at(recipe, MOST_INTEGER), read.integer_dtype = PyTuple_GetItem(recipe, INTEGER_DTYPE);
    if (!cast_integers(print, read.integer_dtype)) return false;
    if (!describes(&read, print)) return true;

    const Layout *layout = read.plan.layout;
    size_t words = print->word_count * sizeof(int64_t), size = sizeof(Entry) + words + print->leaf_count * sizeof(char *);
    size_t per_tensor = sizeof(Tensor) + 16 * (layout->sides[INPUT].chunks + layout->sides[OUTPUT].chunks + 1);
    if (read.new_outputs != Py_None) per_tensor += BYTES_PER_NEW_OUTPUT;
    read.bytes = size + RECIPE_BYTES + layout->count * per_tensor;
    Entry **link = link_to(cache, print, read.hash);
    if (*link) remove_entry(cache, link);
    if (cache->bytes + read.bytes > MOST_BYTES || cache->entries == MOST_ENTRIES) clear_cache(cache);

    Entry *entry = PyMem_Calloc(1, size);
    if (!entry) return PyErr_NoMemory();
    *entry = read;
    entry->recipe = Py_NewRef(recipe), entry->held = Py_NewRef(held);
    entry->separate = (char **)(entry->words + print->word_count);
    memcpy(entry->words, print->words, words);
    *link_to(cache, print, read.hash) = entry;
    cache->bytes += read.bytes, cache->entries++;
    return true;
}
