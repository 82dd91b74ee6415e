// The inner loop of every product here: a few rows times two vectors of columns, summed in registers.
//
// Operands are held as words. Where the CPU multiplies bf16, a word is a pair of numbers that are neighbours along
// the summed dimension, the depth. Elsewhere it is one fp32.
#pragma once
#include "numbers.h"

#if defined(__AVX512F__)
constexpr int LANES = 16, ROWS = 8;
#elif defined(__AVX__)
constexpr int LANES = 8, ROWS = 6;
#else
constexpr int LANES = 4, ROWS = 6;
#endif
constexpr int STRIP = 2 * LANES;

template <class Number, int COUNT> struct VectorOf {
    typedef Number Type __attribute__((vector_size(sizeof(Number) * COUNT), aligned(sizeof(Number)), may_alias));
};
typedef VectorOf<float, LANES>::Type Vector;

#if BF16 && defined(__AVX512BF16__)
constexpr int PAIR = 2;
using Word = uint32_t;
INLINE Word word(Real first, Real second) { return first | Word(second) << 16; }
INLINE Word word(float first, float second) { return word(narrow(first), narrow(second)); }
// This rounding is cheaper, and serves for numbers that are used once. Its ties round away from zero.
INLINE Word rough_word(float first, float second) {
    return (reinterpret<Word>(first) + 0x8000) >> 16 | ((reinterpret<Word>(second) + 0x8000) & 0xFFFF0000);
}
INLINE Vector add_product(Vector sum, Word a, const Word* b) {
    typedef VectorOf<Word, LANES>::Type Words;
    // This is assembly because <immintrin.h> is slow to compile.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(Words{} + a), "v"(*(const Words*)b));
    return sum;
}
INLINE void narrow_strip(const float* from, Real* to) {
    Vector both;
    asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(both) : "v"(((Vector*)from)[1]), "v"(((Vector*)from)[0]));
    memcpy(to, &both, sizeof both);
}
#else
constexpr int PAIR = 1;
using Word = float;
INLINE Word word(uint16_t first, uint16_t) { return widen(first); }
INLINE Word word(float first, float) { return first; }
INLINE Word rough_word(float first, float) { return first; }
INLINE Vector add_product(Vector sum, Word a, const Word* b) { return sum + a * *(const Vector*)b; }
INLINE void narrow_strip(const float* from, Real* to) { SIMD EACH(i, STRIP) to[i] = narrow(from[i]); }
#endif

constexpr bool REALS_ARE_WORDS = sizeof(Word) == PAIR * sizeof(Real);  // If so, a row needs no conversion.

// Return whole strips of fp32 as words: in place if they are words already, or else rounded into `room`.
INLINE const Word* as_words(const float* numbers, Size count, Word* room) {
    if (PAIR == 1) return (const Word*)numbers;
    for (Size at = 0; at < count; at += STRIP) narrow_strip(numbers + at, (Real*)room + at);
    return room;
}

constexpr Size divide_up(Size a, Size b) { return (a + b - 1) / b; }

struct Strip {
    const Word* a;  // Element (row, k) is at row * down + k * across.
    Size down, across;
    const Word* b;  // [depth][b_stride]
    Size b_stride, depth;
    float* c;  // [rows][c_stride]
    Size c_stride;
    bool add = false;  // If true, the product is added to what c holds.
    const void* ahead = nullptr;  // A later strip needs this memory, of which `pace` bytes are prefetched for each k.
    Size pace = 0;
};

// Compute c = a b, for up to ROWS rows, STRIP columns and a depth of at least 1.
template <int COUNT = ROWS> void multiply_strip(const Strip& strip, Size rows) {
    if constexpr (COUNT > 1)
        if (rows < COUNT) return multiply_strip<COUNT - 1>(strip, rows);
    const Strip s = strip;
    const char* ahead = (const char*)(s.ahead ? s.ahead : s.b);
    // A long fp32 sum drops its small terms, such as a vocabulary's tail. In bf16 they are below the rounding anyway.
    const Size run = BF16 ? s.depth : 256;
    for (Size first = 0; first < s.depth; first += run) {
        Vector sums[COUNT][2];
        UNROLL EACH(row, COUNT) sums[row][0] = sums[row][1] = Vector{};
        Size k = first, last = smaller(first + run, s.depth);
        do {
            __builtin_prefetch(ahead + k * s.pace, 0, 2);
            UNROLL EACH(row, COUNT) UNROLL EACH(half, 2) {
                Word a = s.a[row * s.down + k * s.across];
                sums[row][half] = add_product(sums[row][half], a, s.b + k * s.b_stride + half * LANES);
            }
        } while (++k < last);
        UNROLL EACH(row, COUNT) UNROLL EACH(half, 2) {
            Vector* c = (Vector*)(s.c + row * s.c_stride + half * LANES);
            *c = s.add || first ? *c + sums[row][half] : sums[row][half];
        }
    }
}
