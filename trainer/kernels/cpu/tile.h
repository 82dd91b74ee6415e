// Attention for a tile, which holds a few tokens' queries of one key head, with one query in each vector lane.
//
// Scores are held as [key][query], so a softmax runs down the lanes and never across them. Keys come a chunk at a
// time, and the softmax is rescaled whenever a chunk raises its peak. Keys and values are [token][HEAD].
#pragma once
#include "strip.h"

constexpr int WIDTH = divide_up(SHARE, 32) * 32, TOKENS = WIDTH / SHARE, CHUNK = 64;
constexpr int GROUP = SHARE * HEAD, HEADS = KEY_HEADS * SHARE, HEAD_WORDS = HEAD / PAIR;
constexpr float HIDDEN = -1e30f;
static const float SCALE = 1 / sqrtf(HEAD);

// Compute c = a b, or c += a b with `add`. b and c have COLUMNS columns, a multiple of STRIP. The strides are template
// arguments because the sums are short, so the compiler gains much from knowing them.
template <Size DOWN, Size ACROSS, Size COLUMNS>
__attribute__((flatten, noinline)) static void multiply_small(float* c, const Word* a, const Word* b, Size rows,
                                                              Size depth, bool add) {
    for (Size row = 0; row < rows; row += ROWS)
        for (Size column = 0; column < COLUMNS; column += STRIP) {
            float* to = c + row * COLUMNS + column;
            multiply_strip({a + row * DOWN, DOWN, ACROSS, b + column, COLUMNS, depth, to, COLUMNS, add}, rows - row);
        }
}

INLINE Word head_word(const Real* head, Size k) { return word(head[k * PAIR], head[k * PAIR + PAIR - 1]); }

INLINE void fetch_head(const Real* head) {
    for (Size d = 0; d < HEAD; d += 64 / sizeof(Real)) __builtin_prefetch(head + d);
}

using Lanes = float[WIDTH];

// Set dots[j][lane] to the dot product of chunk[j] with that lane's column of `heads`.
static void dot_chunk(Lanes* dots, const Real* chunk, Size count, const Word (*heads)[WIDTH]) {
    alignas(64) Word widened[CHUNK * HEAD_WORDS];
    if (!REALS_ARE_WORDS) SIMD EACH(k, count * HEAD_WORDS) widened[k] = head_word(chunk, k);
    const Word* words = REALS_ARE_WORDS ? (const Word*)chunk : widened;
    multiply_small<HEAD_WORDS, 1, WIDTH>(*dots, words, *heads, count, HEAD_WORDS, false);
}

// Add to sums[d][lane] the sum over j of weights[j][lane] * chunk[j][d].
static void mix_chunk(Lanes* sums, const Real* chunk, Size count, Lanes* weights) {
    const auto multiply = multiply_small<1, HEAD, WIDTH>;
    if (!BF16) return multiply(*sums, (const Word*)chunk, (const Word*)weights, HEAD, count, true);
    alignas(64) Word words[CHUNK / PAIR][HEAD], shares[CHUNK / PAIR][WIDTH];
    if (count % PAIR) EACH(i, WIDTH) weights[count][i] = 0;
    Size depth = divide_up(count, PAIR);
    EACH(k, depth) {
        Size j = k * PAIR, next = j + PAIR - 1;
        const Real *one = chunk + j * HEAD, *other = chunk + smaller(next, count - 1) * HEAD;
        SIMD EACH(d, HEAD) words[k][d] = word(one[d], other[d]);
        SIMD EACH(i, WIDTH) shares[k][i] = rough_word(weights[j][i], weights[next][i]);
    }
    multiply(*sums, *words, *shares, HEAD, depth, true);
}

struct alignas(64) Tile {
    Word queries[HEAD_WORDS][WIDTH] = {};
    Lanes output[HEAD] = {};  // The output is not yet divided by the mass.
    Lanes peak, mass = {};
    int32_t visible[WIDTH];  // Each query sees this many keys. The first sees the fewest, and an empty lane sees all.

    Tile() { EACH(i, WIDTH) peak[i] = HIDDEN, visible[i] = INT32_MAX; }

    void seat(Size token, const Real* group, Size keys) {
        EACH(s, SHARE) {
            visible[token * SHARE + s] = keys;
            EACH(k, HEAD_WORDS) queries[k][token * SHARE + s] = head_word(group + s * HEAD, k);
        }
    }

    // Round the output while it still lies across the lanes, as vectors, and then write each lane to `row(lane)`.
    template <class Row> void write(Row row, Size lanes) const {
        alignas(64) Real rounded[HEAD][WIDTH];
        EACH(d, HEAD) SIMD EACH(i, WIDTH) rounded[d][i] = narrow(output[d][i]);
        EACH(i, lanes) {
            Real* to = row(i);
            EACH(d, HEAD) to[d] = rounded[d][i];
        }
    }

    // Scores are scaled here. If that were fused with subtracting the peak, the largest score would not cancel exactly.
    void score(Lanes* scores, const Real* keys, Size first, Size count) const {
        dot_chunk(scores, keys + first * HEAD, count, queries);
        EACH(j, count) SIMD EACH(i, WIDTH) scores[j][i] *= SCALE;
        for (Size j = count - 1; j >= 0 && first + j >= visible[0]; j--)
            SIMD EACH(i, WIDTH) scores[j][i] = int32_t(first + j) < visible[i] ? scores[j][i] : HIDDEN;
    }

    void attend(const Real* keys, const Real* values, Size total) {
        alignas(64) Lanes scores[CHUNK], top, kept, added;
        for (Size first = 0; first < total; first += CHUNK) {
            Size count = smaller(CHUNK, total - first);
            score(scores, keys, first, count);
            EACH(i, WIDTH) top[i] = peak[i], added[i] = 0;
            EACH(j, count) SIMD EACH(i, WIDTH) top[i] = at_least(top[i], scores[j][i]);
            SIMD EACH(i, WIDTH) kept[i] = exponential(peak[i] - top[i]);
            EACH(j, count) {
                fetch_head(values + (first + j) * HEAD);
                fetch_head(keys + smaller(first + CHUNK + j, total - 1) * HEAD);
                SIMD EACH(i, WIDTH) added[i] += scores[j][i] = exponential(scores[j][i] - top[i]);
            }
            SIMD EACH(i, WIDTH) peak[i] = top[i], mass[i] = mass[i] * kept[i] + added[i];
            EACH(d, HEAD) SIMD EACH(i, WIDTH) output[d][i] *= kept[i];
            mix_chunk(output, values + first * HEAD, count, scores);
        }
    }
};
