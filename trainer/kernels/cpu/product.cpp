// Matrix products. The right operand is packed as panels, [columns / STRIP][depth in words][STRIP], padded with zeros.
#include <omp.h>

#include "kernels.h"

// This is false where torch's libraries use instructions that this file does not, or where this file was not tuned.
extern "C" int has_products() {
#if defined(__AVX2__) && !(BF16 && defined(__AMX_BF16__))
    return REALS_ARE_WORDS;
#else
    return false;
#endif
}

extern "C" int panel_width() { return STRIP; }

struct Matrix {
    const void* numbers;
    Size rows;
};

// A stack reads matrices of one width as if they stood one above the other.
template <class Number> struct Stack {
    const Matrix* matrices;
    Size rows, width;

    const Number* row(Size index) const {
        const Matrix* matrix = matrices;
        while (index >= matrix->rows) index -= matrix++->rows;
        return (const Number*)matrix->numbers + index * width;
    }
};

// Pack the stack for the product a @ stack.T.
template <class Number> static void pack_transposed(Stack<Number> stack, Word* panels) {
    const Size RUN = 128, depth = divide_up(stack.width, PAIR);
#pragma omp parallel for
    EACH(panel, divide_up(stack.rows, STRIP)) for (Size first = 0; first < depth; first += RUN) {
        Size count = smaller(RUN, depth - first), whole = smaller(count, stack.width / PAIR - first);
        alignas(64) Word runs[STRIP][RUN];
        EACH(column, STRIP) {
            if (panel * STRIP + column >= stack.rows) {
                EACH(k, RUN) runs[column][k] = 0;
                continue;
            }
            const Number* from = stack.row(panel * STRIP + column) + first * PAIR;
            SIMD EACH(k, whole) runs[column][k] = word(from[k * PAIR], from[k * PAIR + PAIR - 1]);
            if (whole < count) runs[column][whole] = word(from[whole * PAIR], Number(0));
        }
        EACH(k, count) EACH(column, STRIP) panels[(panel * depth + first + k) * STRIP + column] = runs[column][k];
    }
}

// Pack the stack for the product a @ stack.
template <class Number> static void pack_upright(Stack<Number> stack, Word* panels) {
    const Size RUN = 4, depth = divide_up(stack.rows, PAIR);
#pragma omp parallel for
    EACH(run, divide_up(depth, RUN)) {
        const Number* rows[RUN * PAIR];
        EACH(i, RUN * PAIR) rows[i] = run * RUN * PAIR + i < stack.rows ? stack.row(run * RUN * PAIR + i) : nullptr;
        for (Size at = 0; at < stack.width; at += STRIP) EACH(k, smaller(RUN, depth - run * RUN)) {
            const Number *first = rows[k * PAIR], *second = rows[k * PAIR + PAIR - 1];
            Word* to = panels + at * depth + (run * RUN + k) * STRIP;
            if (second && at + STRIP <= stack.width) {
                SIMD EACH(i, STRIP) to[i] = word(first[at + i], second[at + i]);
            } else {
                auto padded = [&](const Number* row, Size i) { return row && i < stack.width ? row[i] : Number(0); };
                EACH(i, STRIP) to[i] = word(padded(first, at + i), padded(second, at + i));
            }
        }
    }
}

extern "C" void pack(const Matrix* matrices, Size rows, Size width, Size from_fp32, Size transposed, Word* panels) {
    auto run = [&](auto stack) { transposed ? pack_transposed(stack, panels) : pack_upright(stack, panels); };
    from_fp32 ? run(Stack<float>{matrices, rows, width}) : run(Stack<Real>{matrices, rows, width});
}

// Call work(item) for every item. A thread first goes through its own items in order, so it knows what to prefetch. It
// then helps the other threads, so a core that is slowed by a neighbour holds nobody up.
template <class Work> static void share_out(Size items, Work work) {
    struct alignas(64) Stretch {
        Size next, end;
    };
    const Size threads = omp_get_max_threads();
    Stretch* stretches = new Stretch[threads];
    EACH(i, threads) stretches[i] = {items * i / threads, items * (i + 1) / threads};
#pragma omp parallel
    EACH(i, threads) {
        Stretch& stretch = stretches[(omp_get_thread_num() + i) % threads];
        while (__atomic_load_n(&stretch.next, __ATOMIC_RELAXED) < stretch.end)
            if (Size item = __atomic_fetch_add(&stretch.next, 1, __ATOMIC_RELAXED); item < stretch.end) work(item);
    }
    delete[] stretches;
}

// `a` is row-major or, with `a_packed`, holds the panels of its transpose. A block of its rows stays in the L2 cache
// while the panels stream past. Each panel is prefetched during the work on the one before, which is what speeds up the
// few rows of a decode step.
extern "C" void multiply(const Word* a, Size a_packed, const Word* panels, void* c, Output output, Size rows,
                         Size columns, Size depth) {
    const Size BLOCK_BYTES = 1 << 18, panel_count = divide_up(columns, STRIP);
    const Size block = a_packed ? STRIP : divide_up(divide_up(BLOCK_BYTES, depth * sizeof(Word)), 32) * 32;
    const Size number_bytes = output == AS_REAL ? sizeof(Real) : sizeof(float);
    share_out(divide_up(rows, block) * panel_count, [=](Size item) {
        Size top = item / panel_count * block, panel = item % panel_count;
        Size height = smaller(block, rows - top), strips = divide_up(height, ROWS);
        Size width = smaller(STRIP, columns - panel * STRIP);
        alignas(64) float sums[ROWS][STRIP];
        const Word *b = panels + panel * depth * STRIP, *next = panels + (panel + 1) % panel_count * depth * STRIP;
        Strip strip{a, a_packed ? 1 : depth, a_packed ? STRIP : 1, b, STRIP, depth, *sums, STRIP};
        strip.pace = smaller(64, divide_up(STRIP * sizeof(Word), strips));
        for (Size index = 0, first = 0, count; index < strips; index++, first += count) {
            count = smaller(ROWS, divide_up(height - first, strips - index));
            char* to = (char*)c + ((top + first) * columns + panel * STRIP) * number_bytes;
            EACH(row, count) for (Size byte = 0; byte < STRIP * number_bytes; byte += 64) {
                __builtin_prefetch(to + row * columns * number_bytes + byte, 1);
            }
            strip.a = a + top * depth + first * strip.down;
            strip.ahead = (const char*)next + index * strip.pace * depth;
            multiply_strip(strip, count);
            EACH(row, count) {
                Real* rounded = (Real*)to + row * columns;
                float* exact = (float*)to + row * columns;
                auto store = [&](Size length) {
                    if (output == AS_REAL) SIMD EACH(i, length) rounded[i] = narrow(sums[row][i]);
                    if (output == AS_FP32) SIMD EACH(i, length) exact[i] = sums[row][i];
                    if (output == ADDED) SIMD EACH(i, length) exact[i] += sums[row][i];
                };
                if (width < STRIP) store(width);
                else if (output == AS_REAL) narrow_strip(sums[row], rounded);
                else store(STRIP);
            }
        }
    });
}
