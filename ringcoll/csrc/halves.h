/* Portable conversions between float32 and the two half-precision types, ties to even. */
#pragma once

#include <stdint.h>
#include <string.h>

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float widen_bf16(uint16_t half) { return float_of((uint32_t)half << 16); }

static inline uint16_t narrow_bf16(float value) {
    uint32_t bits = bits_of(value);
    /* Rounding could carry a NaN's payload into infinity. */
    return (value != value ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

enum { F16_REBIAS = (127 - 15) << 23, F16_DROPPED_BITS = 13 };

static inline float widen_f16(uint16_t half) {
    uint32_t size = half & 0x7FFF;
    uint32_t bits = size < 0x400    ? bits_of((float)size * 0x1p-24f)
                    : size < 0x7C00 ? (size << F16_DROPPED_BITS) + F16_REBIAS
                                    : size << F16_DROPPED_BITS | 0x7F800000;
    return float_of(bits | (uint32_t)(half & 0x8000) << 16);
}

static inline uint16_t narrow_f16(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000, size = bits_of(value) & 0x7FFFFFFF;
    if (size > 0x7F800000) return sign | 0x7E00;
    if (size >= bits_of(65520.0f)) return sign | 0x7C00;
    /* Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds. */
    if (size < bits_of(0x1p-14f)) return sign | (bits_of(float_of(size) + 0.5f) - bits_of(0.5f));
    size += 0xFFF + (size >> F16_DROPPED_BITS & 1);
    return sign | (size - F16_REBIAS) >> F16_DROPPED_BITS;
}
