/* Sums without rounding. It knows nothing of Python. exact/_accumulators.py has the format, and is the twin. */
#pragma once

#include "loops.h"

enum { LIMB_BITS = 32, LIMBS = 68, PLUS_INFINITY = LIMBS, MINUS_INFINITY, ACCUMULATOR_ROWS };

/* Column c's row r is words[r * stride + c]. Only the rows from `low` to before `high` are in use. */
typedef struct {
    int64_t *words;
    ptrdiff_t stride, columns;
    int low, high;
} Accumulators;

/* A table with a column for each accumulator. Strides are in bytes. */
typedef struct {
    const char *data;
    ptrdiff_t row_stride, column_stride;
} Table;

/* Adds `sign` times x, or times the products of x and y if y has data. At most 2^30 rows at once. */
void accumulate(Accumulators *sums, Table x, Table y, ptrdiff_t rows, int type, int sign);

/* The bits of the value of this type that is nearest to a column's sum over the divisor. */
uint64_t round_sum(const Accumulators *sums, ptrdiff_t column, int type, uint64_t divisor);
