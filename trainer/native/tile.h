// Attention for a tile: a few tokens' queries of one key head, one query to a vector lane.
//
// Scores are held as [key][query], so a softmax runs down the lanes and never across them. Keys come a chunk at a
// time, and the softmax is rescaled whenever a chunk raises its peak.
#pragma once
#include "strip.h"

constexpr int WIDTH = divide_up(SHARE, 32) * 32, TOKENS = WIDTH / SHARE, CHUNK = 64;
constexpr int GROUP = SHARE * HEAD, HEADS = KEY_HEADS * SHARE, HEAD_WORDS = HEAD / PAIR;
constexpr float HIDDEN = -1e30f;
static const float SCALE = 1 / sqrtf(HEAD);

// c = a b, or += with `add`. b and c have `columns` columns, a multiple of STRIP.
static void multiply_small(float* c, const Word* a, Size down, Size across, const Word* b, Size rows, Size columns,
                           Size depth, bool add = false) {
    for (Size row = 0; row < rows; row += ROWS)
        for (Size column = 0; column < columns; column += STRIP) {
            float* to = c + row * columns + column;
            multiply_strip({a + row * down, down, across, b + column, columns, depth, to, columns, add}, rows - row);
        }
}

INLINE Word head_word(const Real* head, Size k) { return word(head[k * PAIR], head[k * PAIR + PAIR - 1]); }

INLINE void fetch_head(const Real* head) {
    for (Size d = 0; d < HEAD; d += 64 / sizeof(Real)) __builtin_prefetch(head + d);
}

using Lanes = float[WIDTH];

// dots[j][lane] = source(first + j) . that lane's column of `heads`
template <class Source>
static void dot_chunk(Lanes* dots, Source source, Size first, Size count, const Word (*heads)[WIDTH]) {
    alignas(64) Word chunk[CHUNK][HEAD_WORDS];
    EACH(j, count) {
        const Real* from = source(first + j);
        SIMD EACH(k, HEAD_WORDS) chunk[j][k] = head_word(from, k);
    }
    multiply_small(*dots, *chunk, HEAD_WORDS, 1, *heads, count, WIDTH, HEAD_WORDS);
}

// sums[d][lane] += the sum over j of weights[j][lane] source(first + j)[d]
template <class Source> static void mix_chunk(Lanes* sums, Source source, Size first, Size count, Lanes* weights) {
    alignas(64) Word chunk[CHUNK / PAIR][HEAD], shares[CHUNK / PAIR][WIDTH];
    if (count % PAIR) EACH(i, WIDTH) weights[count][i] = 0;
    Size depth = divide_up(count, PAIR);
    EACH(k, depth) {
        Size j = k * PAIR, next = j + PAIR - 1;
        const Real *one = source(first + j), *other = source(first + smaller(next, count - 1));
        SIMD EACH(d, HEAD) chunk[k][d] = word(one[d], other[d]);
        SIMD EACH(i, WIDTH) shares[k][i] = rough_word(weights[j][i], weights[next][i]);
    }
    multiply_small(*sums, *chunk, 1, HEAD, *shares, HEAD, WIDTH, depth, true);
}

struct alignas(64) Tile {
    Word queries[HEAD_WORDS][WIDTH] = {};
    Lanes output[HEAD] = {};  // not yet divided by the mass
    Lanes peak, mass = {};
    int32_t reach[WIDTH] = {};  // how many keys each query sees

    Tile() { EACH(i, WIDTH) peak[i] = HIDDEN; }

    void seat(Size token, const Real* group, Size keys) {
        EACH(s, SHARE) {
            reach[token * SHARE + s] = keys;
            EACH(k, HEAD_WORDS) queries[k][token * SHARE + s] = head_word(group + s * HEAD, k);
        }
    }

    // Rounds the output across the lanes, where that is vector work, and then sends each lane to `row(lane)`.
    template <class Row> void write(Row row, Size lanes) const {
        alignas(64) Real rounded[HEAD][WIDTH];
        EACH(d, HEAD) SIMD EACH(i, WIDTH) rounded[d][i] = narrow(output[d][i]);
        EACH(i, lanes) {
            Real* to = row(i);
            EACH(d, HEAD) to[d] = rounded[d][i];
        }
    }

    template <class Key> void score(Lanes* scores, Key key, Size first, Size count) const {
        dot_chunk(scores, key, first, count, queries);
        EACH(j, count) SIMD EACH(i, WIDTH) scores[j][i] = int32_t(first + j) < reach[i] ? scores[j][i] * SCALE : HIDDEN;
    }

    // `key(j)` and `value(j)` point at the j-th of `total`.
    template <class Key, class Value> void attend(Key key, Value value, Size total) {
        alignas(64) Lanes scores[CHUNK], kept;
        for (Size first = 0; first < total; first += CHUNK) {
            Size count = smaller(CHUNK, total - first);
            score(scores, key, first, count);
            EACH(i, WIDTH) kept[i] = peak[i];
            EACH(j, count) SIMD EACH(i, WIDTH) peak[i] = at_least(peak[i], scores[j][i]);
            SIMD EACH(i, WIDTH) mass[i] *= kept[i] = exponential(kept[i] - peak[i]);
            EACH(j, count) {
                fetch_head(value(first + j));
                fetch_head(key(smaller(first + CHUNK + j, total - 1)));
                SIMD EACH(i, WIDTH) mass[i] += scores[j][i] = exponential(scores[j][i] - peak[i]);
            }
            EACH(d, HEAD) SIMD EACH(i, WIDTH) output[d][i] *= kept[i];
            mix_chunk(output, value, first, count, scores);
        }
    }
};
