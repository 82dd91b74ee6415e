// The norm, the rotation, the gate and the residual sum, each of which goes over memory once.
#include "kernels.h"

template <class Number> INLINE void norm_row(const Number* x, const float* weight, Real* y, Size width, float eps) {
    float scale = inverse_rms(x, width, eps);
    SIMD EACH(i, width) y[i] = narrow(widen(x[i]) * scale * weight[i]);
}

// `rounded`, if given, gets a copy of x in the compute type. The backward pass keeps nothing else of x.
extern "C" void norm(const float* x, const float* weight, Real* y, Real* rounded, Size rows, Size width, float eps) {
#pragma omp parallel for
    EACH(row, rows) {
        norm_row(x + row * width, weight, y + row * width, width, eps);
        if (rounded) SIMD EACH(i, width) rounded[row * width + i] = narrow(x[row * width + i]);
    }
}

extern "C" void norm_again(const Real* x, const float* weight, Real* y, Size rows, Size width, float eps) {
#pragma omp parallel for
    EACH(row, rows) norm_row(x + row * width, weight, y + row * width, width, eps);
}

// Each part of the rows adds to its own row of `grad_weight`, so the sum does not depend on the threads' timing.
extern "C" void norm_backward(const Real* x, const float* weight, const Real* grad_y, float* grad_x, float* grad_weight,
                              Size rows, Size width, Size parts, float eps) {
#pragma omp parallel for
    EACH(part, parts) for (Size row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
        Size at = row * width;
        float scale = inverse_rms(x + at, width, eps), along = 0;
#pragma omp simd reduction(+ : along)
        EACH(i, width) {
            float both = widen(grad_y[at + i]) * widen(x[at + i]) * scale;
            grad_weight[part * width + i] += both;
            along += both * weight[i];
        }
        along *= scale / width;
        SIMD EACH(i, width) grad_x[at + i] = (widen(grad_y[at + i]) * weight[i] - widen(x[at + i]) * along) * scale;
    }
}

extern "C" void rotate(const Real* x, Size stride, const float* cos, const float* signed_sin, Real* y, Size tokens,
                       Size heads, float direction) {
#pragma omp parallel for
    EACH(token, tokens) EACH(head, heads) {
        const Real* from = x + token * stride + head * HEAD;
        rotate_head(from, cos + token * HEAD, signed_sin + token * HEAD, direction, y + (token * heads + head) * HEAD);
    }
}

extern "C" void gate(const Real* gate_up, Real* y, Size rows, Size width) {
#pragma omp parallel for
    EACH(row, rows) gate_row(gate_up + 2 * row * width, width, y + row * width);
}

extern "C" void gate_backward(const Real* gate_up, const Real* grad_y, Real* grad_gate_up, Size rows, Size width) {
#pragma omp parallel for
    EACH(row, rows) SIMD EACH(i, width) {
        Size at = 2 * row * width + i;
        float gate = widen(gate_up[at]), up = widen(gate_up[at + width]), gradient = widen(grad_y[row * width + i]);
        float sigmoid = 1 / (1 + exponential(-gate));
        grad_gate_up[at] = narrow(gradient * up * sigmoid * (1 + gate * (1 - sigmoid)));
        grad_gate_up[at + width] = narrow(gradient * gate * sigmoid);
    }
}

extern "C" void add(const float* x, const Real* y, float* sum, Size size) {
#pragma omp parallel for simd
    EACH(i, size) sum[i] = x[i] + widen(y[i]);
}
