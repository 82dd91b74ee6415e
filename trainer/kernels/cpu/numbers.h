// The build defines BF16 (0 or 1), KEY_HEADS, SHARE (query heads to a key head) and HEAD (their size).
// All arithmetic is fp32. Nothing here may hide a NaN, because the trainer looks for them.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__) && !defined(__clang__)
#pragma GCC target("prefer-vector-width=512")
#endif

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) for (Size i = 0; i < (count); i++)
#define SIMD _Pragma("omp simd")
#define UNROLL _Pragma("GCC unroll 8")

using Size = int64_t;

template <class To, class From> INLINE To reinterpret(const From& from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

INLINE float widen(uint16_t x) { return reinterpret<float>(uint32_t(x) << 16); }
INLINE float widen(float x) { return x; }

#if BF16
using Real = uint16_t;
INLINE Real narrow(float x) {
    uint32_t bits = reinterpret<uint32_t>(x);
    return (x != x ? 0x7FC00000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;  // Round to nearest, with ties to even.
}
#else
using Real = float;
INLINE Real narrow(float x) { return x; }
#endif

INLINE Size smaller(Size a, Size b) { return a < b ? a : b; }
INLINE float at_least(float x, float floor) { return x < floor ? floor : x; }

constexpr float NEGLIGIBLE = -60;  // Below this, exp gives 0, which keeps slow subnormal numbers out of products.

// Compute exp as 2^n e^r with |r| <= ln(2) / 2, to within 3e-7. The compiler can vectorise this, but not libm's exp.
INLINE float exponential(float x) {
    const float ROUNDER = 12582912.f + 127;  // Adding this leaves n + 127, the exponent field, in the sum's low bits.
    float bounded = x > 88 ? 88 : x;
    float shifted = bounded * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    float r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return x < NEGLIGIBLE ? 0 : series * reinterpret<float>(reinterpret<uint32_t>(shifted) << 23);
}
