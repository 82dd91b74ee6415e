// Attention for a tile: a few tokens' queries of one key head, one query to a vector lane.
//
// Scores are held as [key][query], so a softmax runs down the lanes and never across them, and keys need no
// transposing. Keys come a chunk at a time, and the softmax is rescaled whenever a chunk raises its peak.
#pragma once
#include "numbers.h"

constexpr int common_factor(int a, int b) { return b ? common_factor(b, a % b) : a; }

#if defined(__AVX512F__)
constexpr int LANES = common_factor(HEAD, 16), ROWS = common_factor(HEAD, 8);  // a product's sums fill the registers
#elif defined(__AVX__)
constexpr int LANES = common_factor(HEAD, 8), ROWS = common_factor(HEAD, 4);
#else
constexpr int LANES = common_factor(HEAD, 4), ROWS = common_factor(HEAD, 4);
#endif
constexpr int WIDTH = (SHARE + 31) / 32 * 32, TOKENS = WIDTH / SHARE, CHUNK = 64;
constexpr int GROUP = SHARE * HEAD, HEADS = KEY_HEADS * SHARE;
constexpr float HIDDEN = -1e30f;
static const float SCALE = 1 / sqrtf(HEAD);

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// c[rows][COLUMNS] = a b, or += with ADD. a's element (row, k) is at row * DOWN + k * ACROSS; b is [depth][COLUMNS].
template <int COLUMNS, int DOWN, int ACROSS, bool ADD = false>
static void multiply(float* c, const float* a, const float* b, Size rows, Size depth) {
    constexpr int STRIP = COLUMNS / LANES % 2 ? 1 : 2;
    for (Size row = 0; row < rows; row += ROWS)
        for (Size column = 0; column < COLUMNS; column += STRIP * LANES) {
            Vector sums[ROWS][STRIP];
            auto place = [&](Size r, Size s) { return (Vector*)(c + (row + r) * COLUMNS + column) + s; };
            EACH(r, ROWS) EACH(s, STRIP) sums[r][s] = ADD ? *place(r, s) : Vector{};
            EACH(k, depth) EACH(r, ROWS) EACH(s, STRIP) {
                sums[r][s] += a[(row + r) * DOWN + k * ACROSS] * ((const Vector*)(b + k * COLUMNS + column))[s];
            }
            EACH(r, ROWS) EACH(s, STRIP) *place(r, s) = sums[r][s];
        }
}

// Up to CHUNK keys or values in fp32, padded with zeros to whole rows of a product.
struct alignas(64) Chunk {
    float numbers[CHUNK][HEAD];

    template <class Source> void load(Source source, Size first, Size count) {
        EACH(j, count) {
            const Real* from = source(first + j);
            SIMD EACH(d, HEAD) numbers[j][d] = widen(from[d]);
        }
        for (Size j = count; j % ROWS; j++) EACH(d, HEAD) numbers[j][d] = 0;
    }
};

struct alignas(64) Tile {
    float queries[HEAD][WIDTH] = {};  // times SCALE
    float output[HEAD][WIDTH] = {};   // not yet divided by the mass
    float peak[WIDTH], mass[WIDTH] = {};
    int32_t reach[WIDTH] = {};  // how many keys each query sees

    Tile() { EACH(i, WIDTH) peak[i] = HIDDEN; }

    void seat(Size token, const Real* group, Size keys) {
        EACH(s, SHARE) {
            reach[token * SHARE + s] = keys;
            EACH(d, HEAD) queries[d][token * SHARE + s] = widen(group[s * HEAD + d]) * SCALE;
        }
    }

    void score(float (*scores)[WIDTH], const Chunk& keys, Size first, Size count) const {
        multiply<WIDTH, HEAD, 1>(*scores, *keys.numbers, *queries, count, HEAD);
        EACH(j, count) SIMD EACH(i, WIDTH) scores[j][i] = int32_t(first + j) < reach[i] ? scores[j][i] : HIDDEN;
    }

    // `key(j)` and `value(j)` point at the j-th of `total`.
    template <class Key, class Value> void attend(Key key, Value value, Size total) {
        Chunk chunk;
        alignas(64) float scores[CHUNK][WIDTH], kept[WIDTH];
        for (Size first = 0; first < total; first += CHUNK) {
            Size count = smaller(CHUNK, total - first);
            chunk.load(key, first, count);
            score(scores, chunk, first, count);
            EACH(i, WIDTH) kept[i] = peak[i];
            EACH(j, count) SIMD EACH(i, WIDTH) peak[i] = at_least(peak[i], scores[j][i]);
            SIMD EACH(i, WIDTH) mass[i] *= kept[i] = exponential(kept[i] - peak[i]);
            EACH(j, count) SIMD EACH(i, WIDTH) mass[i] += scores[j][i] = exponential(scores[j][i] - peak[i]);
            EACH(d, HEAD) SIMD EACH(i, WIDTH) output[d][i] *= kept[i];
            chunk.load(value, first, count);
            multiply<WIDTH, 1, HEAD, true>(*output, *chunk.numbers, *scores, HEAD, count);
        }
    }
};
