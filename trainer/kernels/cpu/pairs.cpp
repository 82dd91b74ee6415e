// The norm and the gate of a value and its change, each of which goes over memory once.
#include "kernels.h"

// This adds the pending pair, if there is one, to the fp32 pair in place, and takes the norm of the sums.
extern "C" void pair_add_norm(float* x, float* dx, const Real* pending, const Real* d_pending, const float* gain,
                              const float* earlier_gain, Real* y, Real* dy, Size rows, Size width, float eps) {
#pragma omp parallel for
    EACH(row, rows) {
        Size at = row * width;
        if (pending) SIMD EACH(i, width) x[at + i] += widen(pending[at + i]), dx[at + i] += widen(d_pending[at + i]);
        float before = 0, after = 0;
#pragma omp simd reduction(+ : before, after)
        EACH(i, width) before += x[at + i] * x[at + i], after += (x[at + i] + dx[at + i]) * (x[at + i] + dx[at + i]);
        before = 1 / sqrtf(before / width + eps), after = 1 / sqrtf(after / width + eps);
        SIMD EACH(i, width) {
            float then = x[at + i] * before * earlier_gain[i], now = (x[at + i] + dx[at + i]) * after * gain[i];
            y[at + i] = narrow(then), dy[at + i] = narrow(now - then);
        }
    }
}

extern "C" void pair_gate(const Real* gate_up, const Real* d_gate_up, Real* y, Real* dy, Size rows, Size width) {
#pragma omp parallel for
    EACH(row, rows) SIMD EACH(i, width) {
        Size at = 2 * row * width + i;
        float gate = widen(gate_up[at]), up = widen(gate_up[at + width]), then = gate * up / (1 + exponential(-gate));
        gate += widen(d_gate_up[at]), up += widen(d_gate_up[at + width]);
        y[row * width + i] = narrow(then), dy[row * width + i] = narrow(gate * up / (1 + exponential(-gate)) - then);
    }
}

extern "C" void subtract(const float* now, const float* then, Real* difference, Size size) {
#pragma omp parallel for simd
    EACH(i, size) difference[i] = narrow(now[i] - then[i]);
}
