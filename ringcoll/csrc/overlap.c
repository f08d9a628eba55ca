#include "overlap.h"

#include <stdlib.h>
#include <string.h>

bool span_of_strided(Span *span, const char *data, int ndim, const intptr_t *shape, const intptr_t *strides,
                     int64_t itemsize) {
    bool distinct = true;
    *span = (Span){(uintptr_t)data, (uintptr_t)data + itemsize};
    for (int axis = 0; axis < ndim; axis++) {
        if (shape[axis] == 1) continue;
        int64_t stride = labs(strides[axis]), within = itemsize;
        for (int other = 0; other < ndim; other++)
            if (other != axis && labs(strides[other]) <= stride) within += labs(strides[other]) * (shape[other] - 1);
        distinct &= within <= stride;
        if (stride > span->period) span->period = stride, span->width = within;
        *(strides[axis] < 0 ? &span->start : &span->end) += strides[axis] * (shape[axis] - 1);
    }
    return distinct;
}

/* A merge sort. qsort's calls would take longer than reducing small tensors. */
static void merge_sort(Key *keys, int64_t count, Key *spare) {
    int64_t half = count / 2, sorted = 1;
    while (sorted < count && keys[sorted - 1].value <= keys[sorted].value) sorted++;
    if (sorted >= count) return;
    if (sorted < half) merge_sort(keys, half, spare);
    merge_sort(keys + half, count - half, spare);
    memcpy(spare, keys, half * sizeof(Key));
    for (Key *left = spare, *right = keys + half, *to = keys; left < spare + half;)
        *to++ = right < keys + count && right->value < left->value ? *right++ : *left++;
}

void sort_keys(Key *keys, int64_t count) { merge_sort(keys, count, keys + count); }

/* Spans whose ranges overlap form a cluster. Views of one matrix, such as its columns, do so, and
 * are then set apart by their addresses modulo the stride that they share. */
static bool sweep(Span *spans, Key *keys, int64_t count, Key *spare) {
    for (int64_t i = 0; i < count; i++) keys[i].value = spans[keys[i].index].start;
    merge_sort(keys, count, spare);
    for (int64_t first = 0, next; first < count; first = next) {
        Span cluster = spans[keys[first].index];
        for (next = first + 1; next < count && spans[keys[next].index].start < cluster.end; next++) {
            const Span *span = spans + keys[next].index;
            if (span->end > cluster.end) cluster.end = span->end;
            cluster.written |= span->written;
        }
        if (next - first == 1 || !cluster.written) continue;
        for (int64_t i = first; i < next; i++) {
            Span *span = spans + keys[i].index;
            if (!span->period || span->period != cluster.period) return false;
            uintptr_t start = (span->start - cluster.start) % span->period;
            if (start + span->width > (uintptr_t)span->period) return false;
            *span = (Span){start, start + span->width, .written = span->written};
        }
        if (!sweep(spans, keys + first, next - first, spare)) return false;
    }
    return true;
}

bool are_separate(Span *spans, Key *keys, int64_t count) { return sweep(spans, keys, count, keys + count); }
