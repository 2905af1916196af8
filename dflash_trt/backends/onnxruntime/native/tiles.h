// The one loop behind GEMMs and attention, in the compiler's own vectors, so it serves AVX2, AVX-512 and Arm.
//
// Every result is a single chain of multiply-adds in float32, in the order of its terms. So it has the same bits
// however many rows, threads or tiles there are, and a term of zero changes nothing.
#pragma once
#include <stdint.h>
#include <string.h>

// Multiply-adds are spelled out. Left to itself, a compiler fuses them in some loops and not in others.
#if defined(__AVX512F__)
#include <immintrin.h>
#define multiply_add _mm512_fmadd_ps
enum { LANES = 16, MOST_ROWS = 12 };  // as many rows as leave their sums in registers
#elif defined(__FMA__)
#include <immintrin.h>
#define multiply_add _mm256_fmadd_ps
enum { LANES = 8, MOST_ROWS = 6 };
#elif defined(__aarch64__)
#include <arm_neon.h>
#define multiply_add(a, b, c) vfmaq_f32(c, a, b)
enum { LANES = 4, MOST_ROWS = 12 };
#else
#define multiply_add(a, b, c) ((a) * (b) + (c))
enum { LANES = 8, MOST_ROWS = 6 };
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4)));

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 12")

// How the right operand is stored. In the narrow types, a word holds the same lane of two vectors.
typedef enum { ONE_VECTOR, TWO_VECTORS, BFLOAT16, FLOAT16, INT8 } Storage;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t ceil_div(int64_t size, int64_t by) { return (size + by - 1) / by; }
INLINE Floats in_every_lane(float value) { return value - (Floats){0}; }
INLINE Floats where(Ints condition, Floats a, Floats b) { return (Floats)((condition & (Ints)a) | (~condition & (Ints)b)); }

// From the upper half of each word. No step is subnormal, since ONNX Runtime takes those for zero.
INLINE Floats from_float16(Words words) {
    Floats size = (Floats)(((words & 0x7FFF0000) >> 3) + (112 << 23));
    size = where(size < 0x1p-14f, 2 * size - 0x1p-14f, size);
    return (Floats)((Words)size | (words & 0x80000000));
}

// One term's weights. Codes of int8 come out 2^24 times too large, and a word of them holds two terms.
INLINE void widen(Storage storage, const Words *stored, int64_t term, int odd, Floats *first, Floats *second) {
    if (storage == ONE_VECTOR) {
        *first = (Floats)stored[term];
    } else if (storage == TWO_VECTORS) {
        *first = (Floats)stored[2 * term], *second = (Floats)stored[2 * term + 1];
    } else if (storage == BFLOAT16) {
        *first = (Floats)(stored[term] << 16), *second = (Floats)(stored[term] & 0xFFFF0000);
    } else if (storage == FLOAT16) {
        *first = from_float16(stored[term] << 16), *second = from_float16(stored[term]);
    } else {
        Words words = odd ? stored[term / 2] : stored[term / 2] << 16;
        *first = __builtin_convertvector((Ints)((words << 8) & 0xFF000000), Floats);
        *second = __builtin_convertvector((Ints)(words & 0xFF000000), Floats);
    }
}

typedef struct {
    const float *values;
    int64_t row_stride, term_stride;
} Left;

// sums [rows, vectors] += left [rows, terms] x right [terms, vectors]. `rows` and `storage` must be constants.
INLINE void add_tile(int rows, Storage storage, Left left, const void *right, int64_t terms, Floats *sums) {
    const int vectors = storage == ONE_VECTOR ? 1 : 2, at_once = storage == INT8 ? 2 : 1;
    Floats first_sums[MOST_ROWS], second_sums[MOST_ROWS], first, second = {0};
    UNROLLED for (int row = 0; row < rows; row++) {
        first_sums[row] = sums[row * vectors], second_sums[row] = sums[row * vectors + vectors - 1];
    }
    for (int64_t term = 0; term < terms; term += at_once) {
        if (storage >= BFLOAT16) {  // the hardware's own prefetching stops at each page
            __builtin_prefetch((const char *)((const Words *)right + term / at_once) + 4096, 0, 2);
            __builtin_prefetch((const char *)((const Words *)right + term / at_once) + 512, 0, 3);
        }
        UNROLLED for (int odd = 0; odd < at_once; odd++) {
            widen(storage, right, term + odd, odd, &first, &second);
            UNROLLED for (int row = 0; row < rows; row++) {
                Floats value = in_every_lane(left.values[row * left.row_stride + (term + odd) * left.term_stride]);
                first_sums[row] = multiply_add(first, value, first_sums[row]);
                second_sums[row] = multiply_add(second, value, second_sums[row]);
            }
        }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        sums[row * vectors] = first_sums[row];
        if (vectors == 2) sums[row * vectors + 1] = second_sums[row];
    }
}

// Runs work(job, task) for each task, on as many threads as there are.
typedef void Work(void *job, size_t task);
typedef struct {
    void (*run)(void *context, Work *work, void *job, size_t tasks);
    void *context;
} Threads;
