#include "exact.h"

#include <string.h>

/* Each term is at most 2^51 steps of a grid, so this many fit an int64. */
enum { BLOCK = 2048 };
/* A round takes the 103 bits below a block's largest term. What then remains goes in term by term. */
enum { ROUNDS = 2, GRID_BITS = 52, LEAST_TO_SPLIT = 16 };
enum { FRACTION_BITS = 52, NOT_FINITE = 2047, LARGEST_TO_SPLIT = NOT_FINITE - 4 };

typedef struct {
    int64_t *words;
    ptrdiff_t stride;
    int low, high, sign;
} Column;

static inline void use_rows(Column *sum, int low, int high) {
    if (low < sum->low) sum->low = low;
    if (high > sum->high) sum->high = high;
}

/* Adds value * 2^(place - 1074). */
static inline void deposit(Column *sum, int64_t value, int place) {
    if (!value) return;
    int row = place / LIMB_BITS, shift = place % LIMB_BITS;
    int64_t *words = sum->words + row * sum->stride;
    uint64_t shifted = (uint64_t)(value *= sum->sign) << shift;
    words[0] += (uint32_t)shifted;
    words[sum->stride] += shifted >> LIMB_BITS;
    words[2 * sum->stride] += value >> LIMB_BITS >> (LIMB_BITS - shift);
    use_rows(sum, row, row + 3);
}

static inline void add_each(Column *column, const double *terms, size_t n) {
    Column copy = *column, *sum = &copy; /* which can stay in registers while the words are written */
    for (size_t i = 0; i < n; i++) {
        int64_t bits;
        memcpy(&bits, terms + i, sizeof bits);
        int64_t sign = bits >> 63 | 1, fraction = bits & ((1LL << FRACTION_BITS) - 1);
        int exponent = bits >> FRACTION_BITS & NOT_FINITE;
        if (exponent < NOT_FINITE) {
            deposit(sum, sign * (fraction | (int64_t)(exponent > 0) << FRACTION_BITS), exponent - (exponent > 0));
            continue;
        }
        sum->words[PLUS_INFINITY * sum->stride] |= fraction || sign == sum->sign;
        sum->words[MINUS_INFINITY * sum->stride] |= fraction || sign != sum->sign;
        use_rows(sum, PLUS_INFINITY, ACCUMULATOR_ROWS);
    }
    *column = copy;
}

/* 1.5 times a power of two. A term up to a third of it stays within that power when added to it. */
static double constant(int exponent) {
    uint64_t bits = (2 * (uint64_t)exponent + 1) << (FRACTION_BITS - 1);
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* `exponent` is the largest term's, or -1 if it is not known. `rests` may be `terms`. */
static inline void add_block(Column *sum, const double *terms, size_t n, int exponent, double *rests, const uintptr_t next[2]) {
    if (n >= LEAST_TO_SPLIT) {
        add_each(sum, terms + n / SPLIT_LANES * SPLIT_LANES, n % SPLIT_LANES);
        n -= n % SPLIT_LANES;
    }
    for (int round = 0; n >= LEAST_TO_SPLIT && round < ROUNDS; round++, terms = rests, exponent = -1) {
        if (exponent < 0) exponent = loops->largest_exponent(terms, n);
        if (exponent > LARGEST_TO_SPLIT) break;
        int coarse = exponent + 2 > GRID_BITS ? exponent + 2 : GRID_BITS + 1, fine = coarse - GRID_BITS;
        int64_t steps[2];
        bool has_rests = loops->split(steps, rests, terms, n, (double[]){constant(coarse), constant(fine)}, next);
        deposit(sum, steps[0], coarse - 1);
        deposit(sum, steps[1], fine - 1);
        if (!has_rests) return;
    }
    add_each(sum, terms, n);
}

#define GATHER(T) \
    for (size_t i = 0; i < n; i++) ((T *)to)[i] = *(const T *)(data + (ptrdiff_t)i * stride)

static inline const double *as_doubles(double *buffer, const char *data, ptrdiff_t stride, size_t n, int type) {
    _Alignas(64) char narrow[BLOCK * sizeof(float)];
    if (stride != scalar_bytes[type]) {
        void *to = type == F64 ? (void *)buffer : narrow;
        if (type == F64) GATHER(double);
        else if (type == F32) GATHER(float);
        else GATHER(uint16_t);
        data = to;
    }
    if (type == F64) return (const double *)data;
    loops->to_doubles(buffer, data, n, type);
    return buffer;
}

/* Leaves each limb within 32 bits, so that any number of ranks can add theirs. */
static void carry(Accumulators *sums) {
    if (sums->low < sums->high && sums->high < LIMBS) sums->high++;
    for (int row = sums->low; row + 1 < sums->high && row + 1 < LIMBS; row++)
        for (int64_t *word = sums->words + row * sums->stride, *end = word + sums->columns; word < end; word++) {
            word[sums->stride] += (*word - (int32_t)*word) >> LIMB_BITS;
            *word = (int32_t)*word;
        }
}

void accumulate(Accumulators *sums, Table x, Table y, ptrdiff_t rows, int type, int sign) {
    _Alignas(64) double first[BLOCK], second[BLOCK];
    Column sum = {NULL, sums->stride, ACCUMULATOR_ROWS, 0, sign};
    for (ptrdiff_t row = 0; row < rows; row += BLOCK)
        for (ptrdiff_t column = 0; column < sums->columns; column++) {
            size_t n = rows - row < BLOCK ? rows - row : BLOCK;
            const char *a = x.data + row * x.row_stride + column * x.column_stride;
            const char *b = y.data ? y.data + row * y.row_stride + column * y.column_stride : a;
            const double *terms = as_doubles(first, a, x.row_stride, n, type);
            int exponent = -1;
            if (y.data) {
                exponent = loops->multiply(first, terms, as_doubles(second, b, y.row_stride, n, type), n);
                terms = first;
            }
            if (y.data && type != F64) { /* so far they are exact */
                loops->from_doubles(second, first, n, type);
                loops->to_doubles(first, second, n, type);
                exponent = -1;
            }
            size_t bytes = n * scalar_bytes[type];
            sum.words = sums->words + column;
            add_block(&sum, terms, n, exponent, first, (uintptr_t[]){(uintptr_t)a + bytes, (uintptr_t)b + bytes});
        }
    sums->low = sum.low, sums->high = sum.high;
    carry(sums);
}

/* Zero digits below a sum's, so that its quotient has bits enough; and room above for its carries. */
enum { BELOW = 4, ABOVE = 2 };

/* Returns whether the sum is negative. */
static bool magnitude(uint32_t *digits, int count, const Accumulators *sums, ptrdiff_t column) {
    int64_t carried = 0;
    for (int i = 0; i < count; i++) {
        if (i >= BELOW && i < count - ABOVE) carried += sums->words[(sums->low + i - BELOW) * sums->stride + column];
        digits[i] = carried;
        carried >>= LIMB_BITS;
    }
    for (int i = 0, adds = 1; carried && i < count; i++) digits[i] = ~digits[i] + adds, adds &= !digits[i];
    return carried;
}

uint64_t round_sum(const Accumulators *sums, ptrdiff_t column, int type, uint64_t divisor) {
    int fraction_bits = type == F64 ? 52 : type == F32 ? 23 : type == F16 ? 10 : 7;
    int exponent_bits = 8 * scalar_bytes[type] - 1 - fraction_bits;
    uint64_t infinity = ((1ULL << exponent_bits) - 1) << fraction_bits, minus = 1ULL << (exponent_bits + fraction_bits);
    bool plus_infinity = sums->high > LIMBS && sums->words[PLUS_INFINITY * sums->stride + column];
    bool minus_infinity = sums->high > LIMBS && sums->words[MINUS_INFINITY * sums->stride + column];
    if (!divisor || (plus_infinity && minus_infinity)) return infinity | 1ULL << (fraction_bits - 1);
    if (plus_infinity || minus_infinity) return infinity | minus * minus_infinity;

    uint32_t digits[BELOW + LIMBS + ABOVE];
    int limbs = (sums->high < LIMBS ? sums->high : LIMBS) - sums->low, count = BELOW + (limbs > 0 ? limbs : 0) + ABOVE;
    uint64_t sign = minus * magnitude(digits, count, sums, column), inexact = 0;
    while (count && !digits[count - 1]) count--;
    for (int i = count - 1; divisor > 1 && i >= 0; i--) {
        unsigned __int128 dividend = (unsigned __int128)inexact << LIMB_BITS | digits[i];
        digits[i] = dividend / divisor, inexact = dividend - (unsigned __int128)digits[i] * divisor;
    }
    while (count && !digits[count - 1]) count--;
    if (!count) return 0;

    /* The top three digits hold the bits that are kept, and the next. Places count from 2^-1074. */
    unsigned __int128 top = (unsigned __int128)digits[count - 1] << 64 | (uint64_t)digits[count - 2] << LIMB_BITS | digits[count - 3];
    for (int i = 0; i < count - 3; i++) inexact |= digits[i];
    int base = (sums->low - BELOW + count - 3) * LIMB_BITS, leading = base + 95 - __builtin_clz(digits[count - 1]);
    int least = 1074 + 2 - (1 << (exponent_bits - 1)) - fraction_bits; /* the smallest subnormal's */
    int last = leading - fraction_bits > least ? leading - fraction_bits : least;
    if (last - leading > 1) return sign;
    if (last - least >= 1 << exponent_bits) return sign | infinity;
    unsigned __int128 half = (unsigned __int128)1 << (last - base - 1);
    uint64_t bits = ((uint64_t)(last - least) << fraction_bits) + (uint64_t)(top >> (last - base));
    bits += (top & half) && (top & (half - 1) || inexact || bits & 1);
    return sign | (bits < infinity ? bits : infinity);
}
