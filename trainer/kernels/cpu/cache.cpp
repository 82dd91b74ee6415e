// The attention of one decode step. The rows of a slot read their prompt together, and then each reads its own tokens.
#include "kernels.h"
#include "tile.h"

// A head is read as whole vectors, called pieces. A vector of bf16 gives two pieces: its even and its odd numbers.
constexpr int SPLIT = 4 / sizeof(Real), WORDS = HEAD / SPLIT;
constexpr int PIECE = WORDS % LANES ? WORDS & -WORDS : LANES, PIECES = HEAD / PIECE;
typedef VectorOf<float, PIECE>::Type Piece;

INLINE Piece load(const Real* head, Size n) {
    auto bits = ((const VectorOf<uint32_t, PIECE>::Type*)head)[n / SPLIT];
    return (Piece)(SPLIT == 1 ? bits : n % 2 ? bits & 0xFFFF0000 : bits << 16);
}

INLINE Size dimension(Size n, Size lane) { return (n / SPLIT * PIECE + lane) * SPLIT + n % SPLIT; }

template <int COUNT> INLINE float add_lanes(const void* lanes) {
    if constexpr (COUNT == 1) {
        return *(const float*)lanes;
    } else {
        typedef typename VectorOf<float, COUNT / 2>::Type Half;
        Half folded = ((const Half*)lanes)[0] + ((const Half*)lanes)[1];
        return add_lanes<COUNT / 2>(&folded);
    }
}

// Continue the softmax of the tile's `token` over `total` more keys, and write its output. A row's cache is too short
// for the hardware's prefetcher, so this function prefetches the values, and then the keys that come next.
static void finish(const Tile& tile, Size token, const Real* group, const Real* keys, const Real* values, Size total,
                   const Real* next_keys, Real* output) {
    Piece queries[SHARE][PIECES], sums[SHARE][PIECES];
    float peak[SHARE], mass[SHARE];
    alignas(64) float scores[SHARE][CHUNK];
    EACH(s, SHARE) {
        peak[s] = tile.peak[token * SHARE + s];
        mass[s] = tile.mass[token * SHARE + s];
        UNROLL EACH(n, PIECES) queries[s][n] = load(group + s * HEAD, n) * SCALE;
        EACH(n, PIECES) EACH(i, PIECE) ((float*)&sums[s][n])[i] = tile.output[dimension(n, i)][token * SHARE + s];
    }
    for (Size first = 0; first < total; first += CHUNK) {
        Size count = smaller(CHUNK, total - first);
        EACH(s, SHARE) EACH(j, CHUNK) scores[s][j] = HIDDEN;
        EACH(j, count) {
            Size at = (first + j) * HEAD;
            fetch_head(values + at);
            Piece products[SHARE] = {};
            UNROLL EACH(n, PIECES) UNROLL EACH(s, SHARE) products[s] += queries[s][n] * load(keys + at, n);
            UNROLL EACH(s, SHARE) scores[s][j] = add_lanes<PIECE>(&products[s]);
        }
        EACH(s, SHARE) {
            float top = peak[s], added = 0;
#pragma omp simd reduction(max : top)
            EACH(j, CHUNK) top = scores[s][j] > top ? scores[s][j] : top;
#pragma omp simd reduction(+ : added)
            EACH(j, CHUNK) added += scores[s][j] = exponential(scores[s][j] - top);
            float kept = exponential(peak[s] - top);
            peak[s] = top;
            mass[s] = mass[s] * kept + added;
            EACH(n, PIECES) sums[s][n] *= kept;
        }
        const Real* coming = first + CHUNK < total ? keys + (first + CHUNK) * HEAD : next_keys;
        EACH(j, count) {
            fetch_head(coming + j * HEAD);
            UNROLL EACH(n, PIECES) {
                Piece value = load(values + (first + j) * HEAD, n);
                UNROLL EACH(s, SHARE) sums[s][n] += scores[s][j] * value;
            }
        }
        for (Size j = count; j < smaller(CHUNK, total); j++) fetch_head(coming + j * HEAD);
    }
    EACH(s, SHARE) {
        alignas(64) float ordered[HEAD];
        UNROLL EACH(n, PIECES) EACH(i, PIECE) ordered[dimension(n, i)] = ((float*)&sums[s][n])[i];
        SIMD EACH(d, HEAD) output[s * HEAD + d] = narrow(ordered[d] / mass[s]);
    }
}

// `own` is [keys or values, row_count, KEY_HEADS, row_tokens, HEAD]. `prompts` is the same with slots in place of rows.
extern "C" void decode(const Real* q, Size q_stride, const Real* k, Size k_stride, const Real* v, Size v_stride,
                       Real* own, Size row_count, Size row_tokens, const Real* prompts, Size slot_count,
                       Size slot_tokens, const Size* prompt_lengths, const Size* slots, const Size* counts, Size rows,
                       Real* output) {
    struct Readers {
        Size slot, count, rows[TOKENS];
    };
    Readers* tiles = new Readers[rows];
    Size tile_count = 0;
    EACH(slot, slot_count) {
        Readers* open = nullptr;
        EACH(row, rows) if (slots[row] == slot) {
            if (!open || open->count == TOKENS) *(open = &tiles[tile_count++]) = {slot, 0, {}};
            open->rows[open->count++] = row;
        }
    }
#pragma omp parallel for collapse(2) schedule(dynamic)
    EACH(index, tile_count) EACH(head, KEY_HEADS) {
        const Readers& readers = tiles[index];
        Size length = prompt_lengths[readers.slot];
        Tile tile;
        EACH(t, readers.count) tile.seat(t, q + readers.rows[t] * q_stride + head * GROUP, length);
        const Real* prompt_keys = prompts + (readers.slot * KEY_HEADS + head) * slot_tokens * HEAD;
        const Real* prompt_values = prompt_keys + slot_count * KEY_HEADS * slot_tokens * HEAD;
        tile.attend(prompt_keys, prompt_values, length);
        EACH(t, readers.count) {
            Size row = readers.rows[t];
            auto keys_of = [&](Size row) { return own + (row * KEY_HEADS + head) * row_tokens * HEAD; };
            Real *keys = keys_of(row), *next_keys = keys_of(readers.rows[smaller(t + 1, readers.count - 1)]);
            Real* values = keys + row_count * KEY_HEADS * row_tokens * HEAD;
            memcpy(keys + counts[row] * HEAD, k + row * k_stride + head * HEAD, sizeof(Real[HEAD]));
            memcpy(values + counts[row] * HEAD, v + row * v_stride + head * HEAD, sizeof(Real[HEAD]));
            finish(tile, t, q + row * q_stride + head * GROUP, keys, values, counts[row] + 1, next_keys,
                   output + (row * KEY_HEADS + head) * GROUP);
        }
    }
    delete[] tiles;
}
