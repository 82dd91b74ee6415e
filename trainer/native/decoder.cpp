// The norm, the rotation and the gate, each in one pass over memory.
#include "numbers.h"

INLINE float inverse_rms(const float* x, Size width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    EACH(i, width) squares += x[i] * x[i];
    return 1 / sqrtf(squares / width + eps);
}

extern "C" void norm(const float* x, const float* weight, Real* y, Size rows, Size width, float eps) {
#pragma omp parallel for
    EACH(row, rows) {
        Size at = row * width;
        float scale = inverse_rms(x + at, width, eps);
        SIMD EACH(i, width) y[at + i] = narrow(x[at + i] * scale * weight[i]);
    }
}

// Each part of the rows adds to its own row of `to_weight`, so the sum does not depend on the threads' timing.
extern "C" void norm_backward(const float* x, const float* weight, const Real* to_y, float* to_x, float* to_weight,
                              Size rows, Size width, Size parts, float eps) {
#pragma omp parallel for
    EACH(part, parts) for (Size row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
        Size at = row * width;
        float scale = inverse_rms(x + at, width, eps), along = 0;
#pragma omp simd reduction(+ : along)
        EACH(i, width) {
            float both = widen(to_y[at + i]) * x[at + i] * scale;
            to_weight[part * width + i] += both;
            along += both * weight[i];
        }
        along *= scale / width;
        SIMD EACH(i, width) to_x[at + i] = (widen(to_y[at + i]) * weight[i] - x[at + i] * along) * scale;
    }
}

// `direction` is 1, or -1 to turn back, which is the backward pass.
extern "C" void rotate(const Real* x, Size stride, const float* cos, const float* signed_sin, Real* y, Size tokens,
                       Size heads, float direction) {
#pragma omp parallel for
    EACH(token, tokens) EACH(head, heads) {
        const Real* from = x + token * stride + head * HEAD;
        Real* to = y + (token * heads + head) * HEAD;
        SIMD EACH(i, HEAD / 2) {
            float c = cos[token * HEAD + i], s = signed_sin[token * HEAD + HEAD / 2 + i] * direction;
            float first = widen(from[i]), second = widen(from[HEAD / 2 + i]);
            to[i] = narrow(first * c - second * s);
            to[HEAD / 2 + i] = narrow(second * c + first * s);
        }
    }
}

extern "C" void gate(const Real* gate_up, Real* y, Size rows, Size width) {
#pragma omp parallel for
    EACH(row, rows) SIMD EACH(i, width) {
        float gate = widen(gate_up[2 * row * width + i]), up = widen(gate_up[(2 * row + 1) * width + i]);
        y[row * width + i] = narrow(gate * up / (1 + exponential(-gate)));
    }
}

extern "C" void gate_backward(const Real* gate_up, const Real* to_y, Real* to_gate_up, Size rows, Size width) {
#pragma omp parallel for
    EACH(row, rows) SIMD EACH(i, width) {
        Size at = 2 * row * width + i;
        float gate = widen(gate_up[at]), up = widen(gate_up[at + width]), pull = widen(to_y[row * width + i]);
        float sigmoid = 1 / (1 + exponential(-gate));
        to_gate_up[at] = narrow(pull * up * sigmoid * (1 + gate * (1 - sigmoid)));
        to_gate_up[at + width] = narrow(pull * gate * sigmoid);
    }
}
