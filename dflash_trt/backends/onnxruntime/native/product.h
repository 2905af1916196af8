// Rows in float32 times matrices that are kept narrow, and widened in registers.
#pragma once
#include <stdlib.h>

#include "tiles.h"

enum { PANEL = 2 * LANES };  // outputs whose weights lie together, input by input

// As `Matrix` in library.py. A plain matrix is a stack with one expert.
typedef struct {
    const char *weights;  // [experts, panels, inputs, PANEL]
    const float *scales;  // [experts, outputs], or null
    int64_t storage, experts, outputs, inputs, threads;
} Matrix;

// Up to MOST_ROWS pairs of a row and one expert.
typedef struct {
    int64_t expert, first, count;
} Tile;

typedef struct {
    const Matrix *matrix;
    const float *x;
    float *result, *packed;  // for each tile, its rows of x as [inputs, count]
    int64_t *pairs, pairs_a_row;
    Tile *tiles;
    int64_t tile_count, tasks;
} Product;

static void pack_tile(void *given, size_t index) {
    const Product *job = given;
    const Tile tile = job->tiles[index];
    const int64_t inputs = job->matrix->inputs;
    float *packed = job->packed + tile.first * inputs;
    for (int64_t row = 0; row < tile.count; row++) {
        const float *x = job->x + job->pairs[tile.first + row] / job->pairs_a_row * inputs;
        for (int64_t input = 0; input < inputs; input++) packed[input * tile.count + row] = x[input];
    }
}

#define WITH_ROWS(n) \
    case n: \
        if (n <= MOST_ROWS) add_tile(least(n, MOST_ROWS), storage, (Left){packed, 1, n}, panel, inputs, sums); \
        break;

INLINE void multiply_as(Storage storage, int rows, const float *packed, const void *panel, int64_t inputs, Floats *sums) {
    switch (rows) {
        WITH_ROWS(1) WITH_ROWS(2) WITH_ROWS(3) WITH_ROWS(4) WITH_ROWS(5) WITH_ROWS(6)
        WITH_ROWS(7) WITH_ROWS(8) WITH_ROWS(9) WITH_ROWS(10) WITH_ROWS(11) WITH_ROWS(12)
    }
}

static void multiply_tile(const Product *job, Tile tile, int64_t panel) {
    const Matrix *matrix = job->matrix;
    const int64_t inputs = matrix->inputs, outputs = matrix->outputs, first = panel * PANEL;
    const int64_t panel_bytes = inputs * PANEL * (matrix->storage == INT8 ? 1 : 2);
    const void *weights = matrix->weights + (tile.expert * ceil_div(outputs, PANEL) + panel) * panel_bytes;
    const float *packed = job->packed + tile.first * inputs;
    Floats sums[2 * MOST_ROWS];
    memset(sums, 0, 2 * tile.count * sizeof(Floats));
    if (matrix->storage == BFLOAT16) multiply_as(BFLOAT16, tile.count, packed, weights, inputs, sums);
    if (matrix->storage == FLOAT16) multiply_as(FLOAT16, tile.count, packed, weights, inputs, sums);
    if (matrix->storage == INT8) multiply_as(INT8, tile.count, packed, weights, inputs, sums);

    const int64_t width = least(PANEL, outputs - first);
    for (int64_t row = 0; row < tile.count; row++) {
        float *result = job->result + job->pairs[tile.first + row] * outputs + first, in_order[PANEL];
        for (int lane = 0; lane < LANES; lane++) {  // the two vectors have the even outputs and the odd ones
            in_order[2 * lane] = sums[2 * row][lane], in_order[2 * lane + 1] = sums[2 * row + 1][lane];
        }
        if (matrix->scales) {
            const float *scales = matrix->scales + tile.expert * outputs + first;
            for (int64_t output = 0; output < width; output++) result[output] = in_order[output] * scales[output];
        } else if (width == PANEL) {
            memcpy(result, in_order, sizeof in_order);
        } else {
            memcpy(result, in_order, width * sizeof(float));
        }
    }
}

// A task has some adjacent panels of every expert, so each weight comes from memory once.
static void multiply_panels(void *given, size_t task) {
    const Product *job = given;
    const int64_t panels = ceil_div(job->matrix->outputs, PANEL);
    const int64_t first_panel = panels * task / job->tasks, last_panel = panels * (task + 1) / job->tasks;
    const int64_t at_once = ceil_div(64 << 10, MOST_ROWS * job->matrix->inputs);  // tiles that stay in the cache
    for (int64_t start = 0, end = 0; start < job->tile_count; start = end) {
        const int64_t limit = least(job->tile_count, start + 2 + at_once);
        while (end < limit && job->tiles[end].expert == job->tiles[start].expert) end++;
        for (int64_t panel = first_panel; panel < last_panel; panel++) {
            for (int64_t tile = start; tile < end; tile++) multiply_tile(job, job->tiles[tile], panel);
        }
    }
}

// Lists the pairs by expert, in tiles of nearly equal size. `starts` has room for each expert and two more.
static void make_tiles(Product *job, const int64_t *chosen, int64_t pairs, int64_t *starts) {
    const int64_t experts = job->matrix->experts;
    memset(starts, 0, (experts + 2) * sizeof *starts);
    for (int64_t pair = 0; pair < pairs; pair++) starts[2 + (chosen ? chosen[pair] : 0)]++;
    for (int64_t expert = 0; expert < experts; expert++) starts[expert + 2] += starts[expert + 1];
    for (int64_t pair = 0; pair < pairs; pair++) job->pairs[starts[1 + (chosen ? chosen[pair] : 0)]++] = pair;
    for (int64_t expert = 0; expert < experts; expert++) {
        const int64_t count = starts[expert + 1] - starts[expert], tiles = ceil_div(count, MOST_ROWS);
        for (int64_t tile = 0; tile < tiles; tile++) {
            const int64_t first = count * tile / tiles, last = count * (tile + 1) / tiles;
            job->tiles[job->tile_count++] = (Tile){expert, starts[expert] + first, last - first};
        }
    }
}

// result [pairs, outputs], for x [rows, inputs] and each pair's expert, if there are several. False if memory ran out.
static int product(const Matrix *matrix, const float *x, int64_t rows, const int64_t *chosen, int64_t pairs,
                   float *result, Threads threads) {
    if (!pairs) return 1;
    const int64_t numbers = pairs + matrix->experts + 2;
    char *room = malloc(numbers * sizeof(int64_t) + pairs * (sizeof(Tile) + matrix->inputs * sizeof(float)));
    if (!room) return 0;
    Product job = {matrix, x, result, .pairs = (int64_t *)room, .pairs_a_row = pairs / rows};
    job.tiles = (Tile *)(job.pairs + numbers), job.packed = (float *)(job.tiles + pairs);
    make_tiles(&job, chosen, pairs, job.pairs + pairs);
    if (pairs > 2 * MOST_ROWS) {
        threads.run(threads.context, pack_tile, &job, job.tile_count);
    } else {
        for (int64_t tile = 0; tile < job.tile_count; tile++) pack_tile(&job, tile);
    }
    job.tasks = least(matrix->threads, ceil_div(matrix->outputs, PANEL));
    threads.run(threads.context, multiply_panels, &job, job.tasks);
    free(room);
    return 1;
}
