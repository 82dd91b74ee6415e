// Causal attention over a packed layout. Keys are read through the layout's indices, so none is gathered.
#include "tile.h"

struct Strided {  // [tokens, heads, HEAD], with any distance between tokens
    const Real* numbers;
    Size stride;
    const Real* at(Size token, Size head) const { return numbers + token * stride + head * HEAD; }
};

struct Span {  // a tile's tokens, and the inputs that the last of them attends to
    Size first, tokens, total;
    const Size* keys;
    Size reach(Size token) const { return total - tokens + token + 1; }
};

// Deals the tiles out to `parts` workers a key head, and calls work(head, part, span).
template <class Work>
static void each_tile(const Size* keys, const int32_t* query_starts, const int32_t* key_starts, Size stretches,
                      Size parts, Work work) {
#pragma omp parallel for collapse(2) schedule(dynamic)
    EACH(head, KEY_HEADS) EACH(part, parts) {
        Size turn = 0;
        EACH(stretch, stretches) {
            Size end = query_starts[stretch + 1], total = key_starts[stretch + 1] - key_starts[stretch];
            for (Size first = query_starts[stretch]; first < end; first += TOKENS) {
                Size tokens = smaller(TOKENS, end - first), later = end - first - tokens;
                if (turn++ % parts == part) work(head, part, Span{first, tokens, total - later, keys + key_starts[stretch]});
            }
        }
    }
}

extern "C" void attend(const Real* q_, Size q_stride, const Real* k_, Size k_stride, const Real* v_, Size v_stride,
                       const Size* keys, const int32_t* query_starts, const int32_t* key_starts, Size stretches,
                       Size parts, Real* output, float* log_mass) {
    Strided q{q_, q_stride}, k{k_, k_stride}, v{v_, v_stride};
    each_tile(keys, query_starts, key_starts, stretches, parts, [&](Size head, Size, Span span) {
        Tile tile;
        EACH(t, span.tokens) tile.seat(t, q.at(span.first + t, head * SHARE), span.reach(t));
        tile.attend([&](Size j) { return k.at(span.keys[j], head); }, [&](Size j) { return v.at(span.keys[j], head); },
                    span.total);
        EACH(i, span.tokens * SHARE) {
            Size at = (span.first + i / SHARE) * HEADS + head * SHARE + i % SHARE;
            float share = 1 / tile.mass[i];
            log_mass[at] = tile.peak[i] + logf(tile.mass[i]);
            SIMD EACH(d, HEAD) output[at * HEAD + d] = narrow(tile.output[d][i] * share);
        }
    });
}

// `to_kv` is zeros of [parts, tokens, keys or values, KEY_HEADS, HEAD]: no two workers add to the same numbers.
extern "C" void attend_backward(const Real* q_, Size q_stride, const Real* k_, Size k_stride, const Real* v_,
                                Size v_stride, const Size* keys, const int32_t* query_starts, const int32_t* key_starts,
                                Size stretches, Size parts, const Real* output, const float* log_mass,
                                const Real* to_output, Real* to_q, float* to_kv) {
    Strided q{q_, q_stride}, k{k_, k_stride}, v{v_, v_stride};
    each_tile(keys, query_starts, key_starts, stretches, parts, [&](Size head, Size part, Span span) {
        Tile tile;  // its output collects the queries' gradient
        Size used = span.tokens * SHARE;
        auto place = [&](Size i) { return (span.first + i / SHARE) * HEADS + head * SHARE + i % SHARE; };
        alignas(64) float query_rows[WIDTH][HEAD], pull_rows[WIDTH][HEAD], pulls[HEAD][WIDTH] = {};
        alignas(64) float normaliser[WIDTH] = {}, mean_pull[WIDTH] = {};
        EACH(t, span.tokens) tile.seat(t, q.at(span.first + t, head * SHARE), span.reach(t));
        EACH(i, used) {
            const Real* query = q.at(span.first + i / SHARE, head * SHARE + i % SHARE);
            Size at = place(i) * HEAD;
            float mean = 0;
#pragma omp simd reduction(+ : mean)
            EACH(d, HEAD) {
                query_rows[i][d] = widen(query[d]) * SCALE;
                pull_rows[i][d] = widen(to_output[at + d]);
                mean += pull_rows[i][d] * widen(output[at + d]);
            }
            EACH(d, HEAD) pulls[d][i] = pull_rows[i][d];
            mean_pull[i] = mean;
            normaliser[i] = log_mass[place(i)];
        }

        Chunk key_chunk, chunk;
        alignas(64) float weights[CHUNK][WIDTH], to_scores[CHUNK][WIDTH];
        for (Size first = 0; first < span.total; first += CHUNK) {
            Size count = smaller(CHUNK, span.total - first);
            auto add_chunk_to = [&](Size side) {
                EACH(j, count) {
                    Size token = part * query_starts[stretches] + span.keys[first + j];
                    float* sums = to_kv + ((token * 2 + side) * KEY_HEADS + head) * HEAD;
                    SIMD EACH(d, HEAD) sums[d] += chunk.numbers[j][d];
                }
            };
            key_chunk.load([&](Size j) { return k.at(span.keys[j], head); }, first, count);
            chunk.load([&](Size j) { return v.at(span.keys[j], head); }, first, count);
            tile.score(weights, key_chunk, first, count);
            multiply<WIDTH, HEAD, 1>(*to_scores, *chunk.numbers, *pulls, count, HEAD);
            EACH(j, count) SIMD EACH(i, WIDTH) {
                weights[j][i] = exponential(weights[j][i] - normaliser[i]);
                to_scores[j][i] = weights[j][i] * (to_scores[j][i] - mean_pull[i]);
            }
            multiply<WIDTH, 1, HEAD, true>(*tile.output, *key_chunk.numbers, *to_scores, HEAD, count);
            multiply<HEAD, WIDTH, 1>(*chunk.numbers, *to_scores, *query_rows, count, used);
            add_chunk_to(0);
            multiply<HEAD, WIDTH, 1>(*chunk.numbers, *weights, *pull_rows, count, used);
            add_chunk_to(1);
        }
        EACH(i, used) {
            Real* row = to_q + place(i) * HEAD;
            SIMD EACH(d, HEAD) row[d] = narrow(tile.output[d][i] * SCALE);
        }
    });
}
