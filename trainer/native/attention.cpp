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
    Size place(Size head, Size lane) const { return (first + lane / SHARE) * HEADS + head * SHARE + lane % SHARE; }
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
                Span span{first, tokens, total - later, keys + key_starts[stretch]};
                if (turn++ % parts == part) work(head, part, span);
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
        Lanes share;
        EACH(i, WIDTH) share[i] = 1 / tile.mass[i];
        EACH(d, HEAD) SIMD EACH(i, WIDTH) tile.output[d][i] *= share[i];
        tile.write([&](Size i) { return output + span.place(head, i) * HEAD; }, span.tokens * SHARE);
        EACH(i, span.tokens * SHARE) log_mass[span.place(head, i)] = tile.peak[i] + logf(tile.mass[i]);
    });
}

// `to_kv` is zeros of [parts, tokens, keys or values, KEY_HEADS, HEAD]: no two workers add to the same numbers.
extern "C" void attend_backward(const Real* q_, Size q_stride, const Real* k_, Size k_stride, const Real* v_,
                                Size v_stride, const Size* keys, const int32_t* query_starts, const int32_t* key_starts,
                                Size stretches, Size parts, const Real* output, const float* log_mass,
                                const Real* to_output, Real* to_q, float* to_kv) {
    Strided q{q_, q_stride}, k{k_, k_stride}, v{v_, v_stride};
    each_tile(keys, query_starts, key_starts, stretches, parts, [&](Size head, Size part, Span span) {
        constexpr int PADDED = divide_up(HEAD, STRIP) * STRIP;
        Tile tile;  // its output collects the queries' gradient
        Size used = span.tokens * SHARE, depth = divide_up(used, PAIR);
        auto place = [&](Size i) { return span.place(head, i); };
        auto query = [&](Size i) { return q.at(span.first + i / SHARE, head * SHARE + i % SHARE); };
        auto pull = [&](Size i) { return to_output + place(i) * HEAD; };
        auto key = [&](Size j) { return k.at(span.keys[j], head); };
        auto value = [&](Size j) { return v.at(span.keys[j], head); };

        alignas(64) Word pulls[HEAD_WORDS][WIDTH] = {}, rows[2][WIDTH / PAIR][PADDED] = {};  // rows: queries, pulls
        alignas(64) Lanes normaliser = {}, mean_pull = {};
        EACH(t, span.tokens) tile.seat(t, query(t * SHARE), span.reach(t));
        EACH(i, used) {
            const Real *to = pull(i), *from = output + place(i) * HEAD;
            float mean = 0;
#pragma omp simd reduction(+ : mean)
            EACH(d, HEAD) mean += widen(to[d]) * widen(from[d]);
            EACH(n, HEAD_WORDS) pulls[n][i] = head_word(to, n);
            mean_pull[i] = mean;
            normaliser[i] = log_mass[place(i)];
        }
        EACH(side, 2) EACH(n, depth) {  // a lane past the last has weights of 0, so any numbers will do for it
            Size i = n * PAIR, next = smaller(i + PAIR, used) - 1;
            const Real *one = side ? pull(i) : query(i), *other = side ? pull(next) : query(next);
            SIMD EACH(d, HEAD) rows[side][n][d] = word(one[d], other[d]);
        }

        alignas(64) Lanes weights[CHUNK], to_scores[CHUNK];
        alignas(64) Word shares[CHUNK * WIDTH / PAIR];
        alignas(64) float added[CHUNK][PADDED];
        for (Size first = 0; first < span.total; first += CHUNK) {
            Size count = smaller(CHUNK, span.total - first);
            tile.score(weights, key, first, count);
            dot_chunk(to_scores, value, first, count, pulls);
            EACH(j, count) SIMD EACH(i, WIDTH) {
                weights[j][i] = exponential(weights[j][i] - normaliser[i]);
                to_scores[j][i] = weights[j][i] * (to_scores[j][i] - mean_pull[i]) * SCALE;
            }
            mix_chunk(tile.output, key, first, count, to_scores);
            EACH(side, 2) {
                const float* from = (const float*)(side ? weights : to_scores);
                EACH(n, count * WIDTH / STRIP) pack_strip(from + n * STRIP, shares + n * STRIP / PAIR);
                multiply_small(*added, shares, WIDTH / PAIR, 1, *rows[side], count, PADDED, depth);
                EACH(j, count) {
                    Size token = part * query_starts[stretches] + span.keys[first + j];
                    float* sums = to_kv + ((token * 2 + side) * KEY_HEADS + head) * HEAD;
                    SIMD EACH(d, HEAD) sums[d] += added[j][d];
                }
            }
        }
        tile.write([&](Size i) { return to_q + place(i) * HEAD; }, used);
    });
}
