/* Inner loops over contiguous elements. They know nothing of Python. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* _kernels/kernel.py lists these in the same order. */
enum { BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64, TYPE_COUNT };
enum { COPY = -1, SUM, AVERAGE, MINIMUM, MAXIMUM, PRODUCT, BIT_AND, BIT_OR, BIT_XOR, OP_COUNT };

/* Which side of a half-precision loop is float32. */
enum { PARTIAL_IS_WIDE = 1, RESULT_IS_WIDE = 2, FORM_COUNT = 4 };

enum { DOT_LANES = 16, SPLIT_LANES = 8 };

/* result = op(partial, own). `result` may be either operand, but overlaps neither in part. */
typedef void (*Combine)(void *result, const void *partial, const void *own, size_t n, int divisor);

typedef void Blend(void *result, const void *a, const void *b, size_t n, const double weights[2]);
typedef void Dots(double sums[3][DOT_LANES], const void *a, const void *b, size_t n);

typedef struct {
    const char *name;
    Combine combine[TYPE_COUNT][OP_COUNT][FORM_COUNT];
    void (*narrow)(void *result, const float *values, size_t n, int type);
    void (*to_doubles)(double *result, const void *values, size_t n, int type);
    void (*from_doubles)(void *result, const double *values, size_t n, int type);
    Blend *blend_doubles, *blend_floats, *blend_floats_to_floats;
    /* n is a multiple of DOT_LANES. */
    Dots *dots_of_doubles, *dots_of_floats;
    /* Both give the largest biased exponent. `products` may be `a`. */
    int (*largest_exponent)(const double *terms, size_t n);
    int (*multiply)(double *products, const double *a, const double *b, size_t n);
    /* Takes from each term its nearest multiple of one grid's step, and then of another's. It adds up
     * the steps, and says whether any rest is left. n is a multiple of SPLIT_LANES. It prefetches `next`. */
    bool (*split)(int64_t steps[2], double *rests, const double *terms, size_t n, const double constants[2],
                  const uintptr_t next[2]);
    /* A copy that bypasses the cache where the processor can. Follow with finish_streaming. */
    void (*stream)(char *to, const char *from, size_t bytes);
    /* An ordinary copy that starts at the end. */
    void (*copy_backwards)(char *to, const char *from, size_t bytes);
} Loops;

extern const Loops *loops;
extern const uint8_t scalar_bytes[TYPE_COUNT];

/* Null asks for the best. False if the processor lacks that instruction set. */
bool choose_loops(const char *name);
void copy_bytes(char *to, const char *from, int64_t bytes, bool streaming);
/* Other cores can read streamed bytes only after this. */
void finish_streaming(void);

/* memcpy and the kernel use `rep movsb`, which some processors run several times slower when the
 * target is just ahead of the source within a page. NumPy's arrays often lie so. */
static inline bool copies_slowly(const char *to, uintptr_t from) {
    return ((uintptr_t)to - from - 1) % 4096 < 63;
}
