/* The loops, compiled once for each instruction set. _kernels/arithmetic.py is their twin.
 *
 * The including file defines TARGET (function attributes), LOOPS (the table's name), LOOPS_NAME,
 * the two copies, and HALF_PREFIX, which may handle a leading part of a half-precision loop.
 */
#include "halves.h"
#include "loops.h"

#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define EACH(statement) INDEPENDENT for (size_t i = 0; i < n; i++) statement

#define DO_SUM(a, b) ((a) + (b))
#define DO_AVERAGE(a, b) (((a) + (b)) / count)
#define DO_PRODUCT(a, b) ((a) * (b))
#define DO_MINIMUM(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))
#define DO_MAXIMUM(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
/* 1u keeps small integers from being promoted to int, whose overflow is undefined. */
#define DO_WRAPPED_PRODUCT(a, b) (1u * (a) * (b))
#define DO_BIT_AND(a, b) ((a) & (b))
#define DO_BIT_OR(a, b) ((a) | (b))
#define DO_BIT_XOR(a, b) ((a) ^ (b))
#define DO_UNEQUAL(a, b) (((a) != 0) != ((b) != 0))
#define DO_ANY(a, b) (((a) | (b)) != 0)
#define DO_ALL(a, b) (((a) != 0) & ((b) != 0))

#define LOOP(name, Partial, Own, Result, Working, load_partial, load_own, store, op, prefix)     \
    TARGET static void name(void *to, const void *left, const void *right, size_t n, int by) {   \
        Result *result = to;                                                                     \
        const Partial *partial = left;                                                           \
        const Own *own = right;                                                                  \
        const Working count = (Working)by;                                                       \
        size_t done = prefix;                                                                    \
        (void)count;                                                                             \
        INDEPENDENT for (size_t i = done; i < n; i++) {                                          \
            Working a = load_partial(partial[i]), b = load_own(own[i]);                          \
            result[i] = store(DO_##op(a, b));                                                    \
        }                                                                                        \
    }

#define PLAIN(type, T, op) LOOP(type##_##op, T, T, T, T, , , , op, 0)
#define ORDERED(type, T) PLAIN(type, T, MINIMUM) PLAIN(type, T, MAXIMUM)
#define INTEGERS(bits)                                                                           \
    ORDERED(I##bits, int##bits##_t)                                                              \
    ORDERED(U##bits, uint##bits##_t)                                                             \
    PLAIN(U##bits, uint##bits##_t, SUM)                                                          \
    PLAIN(U##bits, uint##bits##_t, BIT_AND)                                                      \
    PLAIN(U##bits, uint##bits##_t, BIT_OR)                                                       \
    PLAIN(U##bits, uint##bits##_t, BIT_XOR)                                                      \
    PLAIN(U##bits, uint##bits##_t, WRAPPED_PRODUCT)
#define EVERY_OP(make, ...)                                                                      \
    make(__VA_ARGS__, SUM) make(__VA_ARGS__, AVERAGE) make(__VA_ARGS__, MINIMUM)                 \
        make(__VA_ARGS__, MAXIMUM) make(__VA_ARGS__, PRODUCT)

#define HALF_FORM(type, form, Partial, Result, load_partial, widen, store, op)                   \
    LOOP(type##_##op##_##form, Partial, uint16_t, Result, float, load_partial, widen, store, op, \
         HALF_PREFIX(to, left, right, n, by, type, op, form))
#define HALF(type, widen, narrow, op)                                                            \
    HALF_FORM(type, 0, uint16_t, uint16_t, widen, widen, narrow, op)                             \
    HALF_FORM(type, 1, float, uint16_t, , widen, narrow, op)                                     \
    HALF_FORM(type, 2, uint16_t, float, widen, widen, , op)                                      \
    HALF_FORM(type, 3, float, float, , widen, , op)

PLAIN(BOOL, uint8_t, ANY)
PLAIN(BOOL, uint8_t, ALL)
PLAIN(BOOL, uint8_t, UNEQUAL)
INTEGERS(8)
INTEGERS(16)
INTEGERS(32)
INTEGERS(64)
EVERY_OP(HALF, F16, widen_f16, narrow_f16)
EVERY_OP(HALF, BF16, widen_bf16, narrow_bf16)
EVERY_OP(PLAIN, F32, float)
EVERY_OP(PLAIN, F64, double)

TARGET static void narrow(void *result, const float *values, size_t n, int type) {
    if (type == F16) {
        EACH(((uint16_t *)result)[i] = narrow_f16(values[i]));
    } else {
        EACH(((uint16_t *)result)[i] = narrow_bf16(values[i]));
    }
}

TARGET static void to_doubles(double *result, const void *values, size_t n, int type) {
    switch (type) {
    case F16: EACH(result[i] = widen_f16(((const uint16_t *)values)[i])); break;
    case BF16: EACH(result[i] = widen_bf16(((const uint16_t *)values)[i])); break;
    case F32: EACH(result[i] = ((const float *)values)[i]); break;
    default: memcpy(result, values, n * sizeof(double));
    }
}

TARGET static void from_doubles(void *result, const double *values, size_t n, int type) {
    switch (type) {
    case F16: EACH(((uint16_t *)result)[i] = narrow_f16((float)values[i])); break;
    case BF16: EACH(((uint16_t *)result)[i] = narrow_bf16((float)values[i])); break;
    case F32: EACH(((float *)result)[i] = (float)values[i]); break;
    default: memcpy(result, values, n * sizeof(double));
    }
}

#define BLEND(name, In, Out)                                                                     \
    TARGET static void name(void *result, const void *a, const void *b, size_t n,                \
                            const double weights[2]) {                                           \
        const double left = weights[0], right = weights[1];                                      \
        EACH(((Out *)result)[i] = (Out)(left * ((const In *)a)[i] + right * ((const In *)b)[i])); \
    }
BLEND(blend_doubles, double, double)
BLEND(blend_floats, float, double)
BLEND(blend_floats_to_floats, float, float)

typedef double Four __attribute__((vector_size(32)));
#define FOUR_AT(values, at) ((Four){values[at], values[at + 1], values[at + 2], values[at + 3]})

#define DOTS(name, T)                                                                            \
    TARGET static void name(double sums[3][DOT_LANES], const void *left, const void *right,      \
                            size_t n) {                                                          \
        const T *a = left, *b = right;                                                           \
        Four lanes[3][DOT_LANES / 4];                                                            \
        memcpy(lanes, sums, sizeof lanes);                                                       \
        for (size_t i = 0; i < n; i += DOT_LANES)                                                \
            for (int j = 0; j < DOT_LANES / 4; j++) {                                            \
                Four x = FOUR_AT(a, i + 4 * j), y = FOUR_AT(b, i + 4 * j);                       \
                lanes[0][j] += x * y;                                                            \
                lanes[1][j] += x * x;                                                            \
                lanes[2][j] += y * y;                                                            \
            }                                                                                    \
        memcpy(sums, lanes, sizeof lanes);                                                       \
    }
DOTS(dots_of_doubles, double)
DOTS(dots_of_floats, float)

#define INTEGER_ROW(sign, bits)                                                                  \
    [sign##bits] = {[SUM] = {U##bits##_SUM},                                                     \
                    [PRODUCT] = {U##bits##_WRAPPED_PRODUCT},                                     \
                    [BIT_AND] = {U##bits##_BIT_AND},                                             \
                    [BIT_OR] = {U##bits##_BIT_OR},                                               \
                    [BIT_XOR] = {U##bits##_BIT_XOR},                                             \
                    [MINIMUM] = {sign##bits##_MINIMUM},                                          \
                    [MAXIMUM] = {sign##bits##_MAXIMUM}}
#define PLAIN_CELL(type, op) [op] = {type##_##op},
#define HALF_CELL(type, op)                                                                      \
    [op] = {type##_##op##_0, type##_##op##_1, type##_##op##_2, type##_##op##_3},

#include "loops_exact.h"

const Loops LOOPS = {
    .name = LOOPS_NAME,
    .combine = {
        [BOOL] = {[SUM] = {BOOL_ANY}, [MAXIMUM] = {BOOL_ANY}, [BIT_OR] = {BOOL_ANY},
                  [PRODUCT] = {BOOL_ALL}, [MINIMUM] = {BOOL_ALL}, [BIT_AND] = {BOOL_ALL},
                  [BIT_XOR] = {BOOL_UNEQUAL}},
        INTEGER_ROW(I, 8), INTEGER_ROW(I, 16), INTEGER_ROW(I, 32), INTEGER_ROW(I, 64),
        INTEGER_ROW(U, 8), INTEGER_ROW(U, 16), INTEGER_ROW(U, 32), INTEGER_ROW(U, 64),
        [F16] = {EVERY_OP(HALF_CELL, F16)},
        [BF16] = {EVERY_OP(HALF_CELL, BF16)},
        [F32] = {EVERY_OP(PLAIN_CELL, F32)},
        [F64] = {EVERY_OP(PLAIN_CELL, F64)},
    },
    .narrow = narrow,
    .to_doubles = to_doubles,
    .from_doubles = from_doubles,
    .blend_doubles = blend_doubles,
    .blend_floats = blend_floats,
    .blend_floats_to_floats = blend_floats_to_floats,
    .dots_of_doubles = dots_of_doubles,
    .dots_of_floats = dots_of_floats,
    .largest_exponent = largest_exponent,
    .multiply = multiply,
    .split = split,
    .stream = stream,
    .copy_backwards = copy_backwards_in_vectors,
};
