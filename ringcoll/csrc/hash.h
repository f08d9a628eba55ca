/* The hash of digests, names and keys. _extension.py has the twin. */
#pragma once

#include <stdint.h>
#include <string.h>

#define HASH_START 0xCBF29CE484222325u

static inline uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15u;
    return hash ^ hash >> 32;
}

static inline uint64_t mix_words(uint64_t hash, const int64_t *words, int64_t count) {
    while (count--) hash = mix(hash, *words++);
    return hash;
}

/* Zeros fill the last word. */
static inline uint64_t mix_bytes(uint64_t hash, const void *bytes, int64_t size) {
    for (int64_t at = 0; at < size; at += 8) {
        uint64_t word = 0;
        if (size - at >= 8) memcpy(&word, (const char *)bytes + at, 8);
        else memcpy(&word, (const char *)bytes + at, size - at);
        hash = mix(hash, word);
    }
    return hash;
}
