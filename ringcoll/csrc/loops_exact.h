/* The inner loops of exact sums, for loops_body.h. exact.c says what they are for. */
#include <string.h>

typedef double Doubles __attribute__((vector_size(32)));
typedef uint64_t Words __attribute__((vector_size(32)));

/* In 32 bits, because few processors have a maximum of 64-bit integers. */
static inline int32_t high_word(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits >> 32 & 0x7FFFFFFF;
}

TARGET static int largest_exponent(const double *terms, size_t n) {
    int32_t largest = 0;
    for (size_t i = 0; i < n; i++) largest = high_word(terms[i]) > largest ? high_word(terms[i]) : largest;
    return largest >> 20;
}

TARGET static int multiply(double *products, const double *a, const double *b, size_t n) {
    int32_t largest = 0;
    EACH({
        products[i] = a[i] * b[i];
        largest = high_word(products[i]) > largest ? high_word(products[i]) : largest;
    })
    return largest >> 20;
}

/* Adding a large constant rounds a term to that constant's grid, and leaves the number of steps in
 * the sum's low bits. */
TARGET static bool split(int64_t steps[2], double *rests, const double *terms, size_t n, const double constants[2],
                         const uintptr_t next[2]) {
    double coarse = constants[0], fine = constants[1];
    uintptr_t first = next[0], second = next[1];
    Words coarse_sum = {0}, fine_sum = {0}, left = {0};
    for (size_t line = 0; line < n; line += SPLIT_LANES) {
        __builtin_prefetch((const void *)(first + line * sizeof(double)), 0, 2);
        __builtin_prefetch((const void *)(second + line * sizeof(double)), 0, 2);
        for (size_t i = line; i < line + SPLIT_LANES; i += 4) {
            Doubles term, rounded;
            memcpy(&term, terms + i, sizeof term);
            coarse_sum += (Words)(rounded = term + coarse), term -= rounded - coarse;
            fine_sum += (Words)(rounded = term + fine), term -= rounded - fine;
            left |= (Words)term;
            memcpy(rests + i, &term, sizeof term);
        }
    }
    uint64_t bits[2];
    memcpy(bits, constants, sizeof bits);
    steps[0] = coarse_sum[0] + coarse_sum[1] + coarse_sum[2] + coarse_sum[3] - n * bits[0];
    steps[1] = fine_sum[0] + fine_sum[1] + fine_sum[2] + fine_sum[3] - n * bits[1];
    return (left[0] | left[1] | left[2] | left[3]) << 1; /* a zero may have a sign */
}
