// These kernels and helpers are shared, since a decode step in layers.cpp calls them too.
#pragma once
#include "strip.h"

enum Output : Size { AS_REAL, AS_FP32, ADDED };  // ADDED adds the product to an fp32 result.

extern "C" {
void multiply(const Word* a, Size a_packed, const Word* panels, void* c, Output output, Size rows, Size columns,
              Size depth);
void norm(const float* x, const float* weight, Real* y, Real* rounded, Size rows, Size width, float eps);
void decode(const Real* q, Size q_stride, const Real* k, Size k_stride, const Real* v, Size v_stride, Real* own,
            Size row_count, Size row_tokens, const Real* prompts, Size slot_count, Size slot_tokens,
            const Size* prompt_lengths, const Size* slots, const Size* counts, Size rows, Real* output);
}

template <class Number> INLINE float inverse_rms(const Number* x, Size width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    EACH(i, width) squares += widen(x[i]) * widen(x[i]);
    return 1 / sqrtf(squares / width + eps);
}

// `direction` is 1, or -1 to rotate back, which is the backward pass.
template <class Number>
INLINE void rotate_head(const Number* from, const float* cos, const float* signed_sin, float direction, Real* to) {
    SIMD EACH(i, HEAD / 2) {
        float sin = signed_sin[HEAD / 2 + i] * direction, first = widen(from[i]), second = widen(from[HEAD / 2 + i]);
        to[i] = narrow(first * cos[i] - second * sin);
        to[HEAD / 2 + i] = narrow(second * cos[i] + first * sin);
    }
}

template <class Number> INLINE void gate_row(const Number* gate_up, Size width, Real* y) {
    SIMD EACH(i, width) {
        float gate = widen(gate_up[i]), up = widen(gate_up[width + i]);
        y[i] = narrow(gate * up / (1 + exponential(-gate)));
    }
}
