// Turn rows of logits into summaries, probabilities or gradients. Every logit is read as logit / temperature.
#include "numbers.h"

struct Summary {
    float peak, mass, moment;  // With d = logit - peak, the mass sums exp(d) and the moment sums d exp(d).
};

// The peak is raised to at least `top`. Neither is divided by the temperature. keep(i, exp(d)) is called for each term.
template <class Keep>
static Summary summarise_row(const float* logits, Size width, float temperature, float top, Keep keep) {
    const Size RUN = 1024;  // A longer fp32 sum would drop the tail.
    float inverse = 1 / temperature;
#pragma omp simd reduction(max : top)
    EACH(i, width) top = logits[i] > top ? logits[i] : top;
    double mass = 0, moment = 0;
    for (Size start = 0; start < width; start += RUN) {
        float masses = 0, moments = 0;
        Size count = smaller(RUN, width - start);
#pragma omp simd reduction(+ : masses, moments)
        EACH(i, count) {
            float below = at_least((logits[start + i] - top) * inverse, 2 * NEGLIGIBLE);
            float term = exponential(below);
            keep(start + i, term);
            masses += term;
            moments += term * below;
        }
        mass += masses;
        moment += moments;
    }
    return {top, float(mass), float(moment)};
}

static Summary summarise_row(const float* logits, Size width, float temperature) {
    return summarise_row(logits, width, temperature, -INFINITY, [](Size, float) {});
}

// `floor` and `probabilities` are given together or not at all.
extern "C" void summarise(const float* logits, const float* floor, Summary* summaries, Real* probabilities, Size rows,
                          Size width, float temperature) {
#pragma omp parallel for
    EACH(row, rows) {
        Size at = row * width;
        auto keep = [=](Size i, float term) { probabilities[at + i] = narrow(term); };
        summaries[row] = probabilities ? summarise_row(logits + at, width, temperature, floor[row] * temperature, keep)
                              : summarise_row(logits + at, width, temperature);
        summaries[row].peak /= temperature;
    }
}

extern "C" void distribution(const float* logits, float* logp, float* probabilities, float* entropy, Size rows,
                             Size width, float temperature) {
#pragma omp parallel for
    EACH(row, rows) {
        Size at = row * width;
        Summary summary = summarise_row(logits + at, width, temperature);
        float log_mass = logf(summary.mass), inverse = 1 / temperature;
        entropy[row] = log_mass - summary.moment / summary.mass;
        SIMD EACH(i, width) {
            logp[at + i] = (logits[at + i] - summary.peak) * inverse - log_mass;
            probabilities[at + i] = exponential(logp[at + i]);
        }
    }
}

// Compute scale * p, plus `extra` at `columns`. The two nearly cancel at a likely token, so rounding comes last.
extern "C" void logit_gradient(const float* logits, const float* normaliser, const float* scale, const Size* columns,
                               const float* extra, Real* gradient, Size rows, Size width, Size picks,
                               float temperature) {
#pragma omp parallel
    {
        float *exact = new float[width], inverse = 1 / temperature;
#pragma omp for
        EACH(row, rows) {
            Size at = row * width;
            SIMD EACH(i, width) exact[i] = scale[row] * exponential(logits[at + i] * inverse - normaliser[row]);
            EACH(pick, picks) exact[columns[row * picks + pick]] += extra[row * picks + pick];
            SIMD EACH(i, width) gradient[at + i] = narrow(exact[i]);
        }
        delete[] exact;
    }
}
