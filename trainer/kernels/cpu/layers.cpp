// Run all the layers of a decode step in one call. This is `Kernels.run_layers` without a dozen Python calls a layer.
#include "kernels.h"
#include "tile.h"

struct Panels {
    const Word* words;
    Size columns, depth;
};

struct Projection {
    Panels weight, lora_down, lora_up;  // Without an adapter, the last two have null words.
    const Real* bias;
};

struct Layer {
    const float *attention_norm, *q_norm, *k_norm, *mlp_norm;
    Projection qkv, out, gate_up, down;
    Real* own;
    const Real* prompts;
};

static void project(const Projection& projection, const Real* x, Size rows, float* y, Output output, Real* low_rank) {
    auto apply = [&](const Real* a, const Panels& b, void* c, Output kind, Size columns) {
        multiply((const Word*)a, false, b.words, c, kind, rows, columns, b.depth);
    };
    Size width = projection.weight.columns;
    apply(x, projection.weight, y, output, width);
    if (projection.lora_down.words) {
        apply(x, projection.lora_down, low_rank, AS_REAL, projection.lora_up.depth * PAIR);  // It fills whole words.
        apply(low_rank, projection.lora_up, y, ADDED, width);
    }
    if (projection.bias) EACH(row, rows) SIMD EACH(i, width) y[row * width + i] += widen(projection.bias[i]);
}

// `x` is the residual stream, which is changed in place. `wide`, `input`, `qkv` and `low_rank` are scratch buffers,
// each with room for any projection's output.
extern "C" void decode_layers(const Layer* layers, Size count, float* x, Size rows, Size width, float eps,
                              const float* cos, const float* signed_sin, float* wide, Real* input, Real* qkv,
                              Real* low_rank, Size row_count, Size row_tokens, Size slot_count, Size slot_tokens,
                              const Size* prompt_lengths, const Size* slots, const Size* counts) {
    constexpr Size ALL = HEADS + 2 * KEY_HEADS, STRIDE = ALL * HEAD;
    for (const Layer* layer = layers; layer < layers + count; layer++) {
        norm(x, layer->attention_norm, input, nullptr, rows, width, eps);
        project(layer->qkv, input, rows, wide, AS_FP32, low_rank);
#pragma omp parallel for
        EACH(row, rows) EACH(head, ALL) {
            float* from = wide + row * STRIDE + head * HEAD;
            Real* to = qkv + row * STRIDE + head * HEAD;
            if (head >= HEADS + KEY_HEADS) {
                SIMD EACH(d, HEAD) to[d] = narrow(from[d]);
                continue;
            }
            if (const float* gain = head < HEADS ? layer->q_norm : layer->k_norm) {
                float scale = inverse_rms(from, HEAD, eps);
                SIMD EACH(d, HEAD) from[d] *= scale * gain[d];
            }
            rotate_head(from, cos + row * HEAD, signed_sin + row * HEAD, 1, to);
        }
        decode(qkv, STRIDE, qkv + HEADS * HEAD, STRIDE, qkv + (HEADS + KEY_HEADS) * HEAD, STRIDE, layer->own, row_count,
               row_tokens, layer->prompts, slot_count, slot_tokens, prompt_lengths, slots, counts, rows, input);
        project(layer->out, input, rows, x, ADDED, low_rank);

        norm(x, layer->mlp_norm, input, nullptr, rows, width, eps);
        project(layer->gate_up, input, rows, wide, AS_FP32, low_rank);
        Size inner = layer->gate_up.weight.columns / 2;
#pragma omp parallel for
        EACH(row, rows) gate_row(wide + 2 * row * inner, inner, input + row * inner);
        project(layer->down, input, rows, x, ADDED, low_rank);
    }
}
