// Causal attention over packed completions. A thread gathers a stretch's keys once, for all of its tiles there.
#include <vector>

#include "tile.h"

struct Span {  // A span is a run of tokens in one stretch, with the inputs that its last token attends to.
    Size first, tokens, total;
    const Size* keys;
    Size visible(Size token) const { return total - tokens + token + 1; }
    Size place(Size head, Size lane) const { return (first + lane / SHARE) * HEADS + head * SHARE + lane % SHARE; }
    Span part(Size from, Size most) const {
        Size count = smaller(most, tokens - from);
        return {first + from, count, visible(from + count - 1), keys};
    }
};

struct Strided {  // The numbers are [tokens, heads, HEAD], with any distance between tokens.
    const Real* numbers;
    Size stride;
    const Real* at(Size token, Size head) const { return numbers + token * stride + head * HEAD; }
    std::vector<Real> gather(Span span, Size head) const {
        std::vector<Real> rows(span.total * HEAD);
        EACH(j, span.total) memcpy(&rows[j * HEAD], at(span.keys[j], head), sizeof(Real[HEAD]));
        return rows;
    }
};

// Divide the tiles into `parts` runs of about equal work, and call work(head, part, span) for each stretch of a run.
template <class Work>
static void each_span(const Size* keys, const int32_t* query_starts, const int32_t* key_starts, Size stretches,
                      Size parts, Work work) {
    auto stretch = [&](Size i) -> Span {
        Size first = query_starts[i], start = key_starts[i];
        return {first, query_starts[i + 1] - first, key_starts[i + 1] - start, keys + start};
    };
    Size whole = 0;
    EACH(i, stretches) for (Size at = 0; at < stretch(i).tokens; at += TOKENS) whole += stretch(i).visible(at);
#pragma omp parallel for collapse(2) schedule(dynamic)
    EACH(head, KEY_HEADS) EACH(part, parts) {
        Size done = 0;
        EACH(i, stretches) {
            Size from = 0, to = 0;
            for (Size at = 0; at < stretch(i).tokens; done += stretch(i).visible(at), at += TOKENS) {
                if (done * parts / whole < part) from = at + TOKENS;
                if (done * parts / whole <= part) to = at + TOKENS;
            }
            if (from < to) work(head, part, stretch(i).part(from, to - from));
        }
    }
}

extern "C" void attend(const Real* q_, Size q_stride, const Real* k_, Size k_stride, const Real* v_, Size v_stride,
                       const Size* keys, const int32_t* query_starts, const int32_t* key_starts, Size stretches,
                       Size parts, Real* output, float* log_mass) {
    Strided q{q_, q_stride}, k{k_, k_stride}, v{v_, v_stride};
    each_span(keys, query_starts, key_starts, stretches, parts, [&](Size head, Size, Span run) {
        const auto own_keys = k.gather(run, head), own_values = v.gather(run, head);
        for (Size at = 0; at < run.tokens; at += TOKENS) {
            Span span = run.part(at, TOKENS);
            Tile tile;
            EACH(t, span.tokens) tile.seat(t, q.at(span.first + t, head * SHARE), span.visible(t));
            tile.attend(own_keys.data(), own_values.data(), span.total);
            Lanes share;
            EACH(i, WIDTH) share[i] = 1 / tile.mass[i];
            EACH(d, HEAD) SIMD EACH(i, WIDTH) tile.output[d][i] *= share[i];
            tile.write([&](Size i) { return output + span.place(head, i) * HEAD; }, span.tokens * SHARE);
            EACH(i, span.tokens * SHARE) log_mass[span.place(head, i)] = tile.peak[i] + logf(tile.mass[i]);
        }
    });
}

constexpr int PADDED = divide_up(HEAD, STRIP) * STRIP;

struct Backward {
    Strided q;
    const Real *output, *grad_output;
    const float* log_mass;
    Real* grad_q;

    // Write the queries' gradient, and add to the gradients of the keys and values, which are [token][PADDED].
    void tile(Size head, Span span, const Real* keys, const Real* values, float* grad_keys, float* grad_values) const {
        Tile tile;  // The tile's output collects the queries' gradient.
        Size used = span.tokens * SHARE, depth = divide_up(used, PAIR);
        auto place = [&](Size i) { return span.place(head, i); };
        auto query = [&](Size i) { return q.at(span.first + i / SHARE, head * SHARE + i % SHARE); };
        auto gradient = [&](Size i) { return grad_output + place(i) * HEAD; };

        // `rows` holds the queries, and then the gradients of the output.
        alignas(64) Word gradients[HEAD_WORDS][WIDTH] = {}, rows[2][WIDTH / PAIR][PADDED] = {};
        alignas(64) Lanes normaliser, mean_gradient = {};
        EACH(t, span.tokens) tile.seat(t, query(t * SHARE), span.visible(t));
        EACH(i, WIDTH) normaliser[i] = i < used ? log_mass[place(i)] : -HIDDEN;
        EACH(i, used) {
            const Real *to = gradient(i), *from = output + place(i) * HEAD;
            float mean = 0;
#pragma omp simd reduction(+ : mean)
            EACH(d, HEAD) mean += widen(to[d]) * widen(from[d]);
            EACH(n, HEAD_WORDS) gradients[n][i] = head_word(to, n);
            mean_gradient[i] = mean;
        }
        EACH(side, 2) EACH(n, depth) {  // A lane past the last has weights of 0, so any numbers will do for it.
            Size i = n * PAIR, next = smaller(i + PAIR, used) - 1;
            const Real *one = side ? gradient(i) : query(i), *other = side ? gradient(next) : query(next);
            SIMD EACH(d, HEAD) rows[side][n][d] = word(one[d], other[d]);
        }

        alignas(64) Lanes weights[CHUNK], grad_scores[CHUNK];
        alignas(64) Word paired[CHUNK * WIDTH / PAIR];
        for (Size first = 0; first < span.total; first += CHUNK) {
            Size count = smaller(CHUNK, span.total - first);
            tile.score(weights, keys, first, count);
            dot_chunk(grad_scores, values + first * HEAD, count, gradients);
            EACH(j, count) SIMD EACH(i, WIDTH) {
                weights[j][i] = exponential(weights[j][i] - normaliser[i]);
                grad_scores[j][i] = weights[j][i] * (grad_scores[j][i] - mean_gradient[i]) * SCALE;
            }
            mix_chunk(tile.output, keys + first * HEAD, count, grad_scores);
            EACH(side, 2) {
                const float* shares = (const float*)(side ? weights : grad_scores);
                const Word* words = as_words(shares, count * WIDTH, paired);
                float* sums = (side ? grad_values : grad_keys) + first * PADDED;
                multiply_small<WIDTH / PAIR, 1, PADDED>(sums, words, *rows[side], count, depth, true);
            }
        }
        tile.write([&](Size i) { return grad_q + place(i) * HEAD; }, used);
    }
};

// `grad_kv` starts as zeros, [parts, tokens, keys or values, KEY_HEADS, HEAD]. No two threads add to the same number.
extern "C" void attend_backward(const Real* q, Size q_stride, const Real* k_, Size k_stride, const Real* v_,
                                Size v_stride, const Size* keys, const int32_t* query_starts, const int32_t* key_starts,
                                Size stretches, Size parts, const Real* output, const float* log_mass,
                                const Real* grad_output, Real* grad_q, float* grad_kv) {
    Strided k{k_, k_stride}, v{v_, v_stride};
    Backward backward{{q, q_stride}, output, grad_output, log_mass, grad_q};
    each_span(keys, query_starts, key_starts, stretches, parts, [&](Size head, Size part, Span run) {
        const auto own_keys = k.gather(run, head), own_values = v.gather(run, head);
        std::vector<float> sums(2 * run.total * PADDED);
        float* sides[] = {&sums[0], &sums[run.total * PADDED]};
        for (Size at = 0; at < run.tokens; at += TOKENS)
            backward.tile(head, run.part(at, TOKENS), own_keys.data(), own_values.data(), sides[0], sides[1]);
        EACH(j, run.total) EACH(side, 2) {
            Size token = part * query_starts[stretches] + run.keys[j];
            float* to = grad_kv + ((token * 2 + side) * KEY_HEADS + head) * HEAD;
            SIMD EACH(d, HEAD) to[d] += sides[side][j * PADDED + d];
        }
    });
}
