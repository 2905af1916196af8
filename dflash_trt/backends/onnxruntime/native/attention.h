// `KvInject`, as attention.py defines it. The lanes of a vector are queries, so each sums its keys in their order.
#pragma once
#include <math.h>
#include <stdlib.h>

#include "tiles.h"

enum { KEYS_AT_ONCE = 64, SIDE = MOST_ROWS >= 8 ? 8 : 4 };  // SIDE keys, or channels of the values, make a tile

// Keys or queries as their projection gives them.
typedef struct {
    const float *heads, *cos, *sin, *norm;  // [B, rows, heads, d], twice [B, rows, half], and [d] or null
    int64_t rows, count;
} Rows;

typedef struct {
    float *key_cache, *value_cache, *result;  // twice [B, kv heads, C, d], and [B, Q, heads, d]
    Rows keys, queries;
    const float *values, *sinks;
    const int64_t *first_row;
    const char *mask;  // [B, Q, W]
    int64_t slots, cache_rows, span, size, half, vectors;
    float epsilon, scale;
    int has_failed;
} Attention;

static void normed_and_rotated(const Attention *job, const Rows *rows, int64_t token, int64_t head, float *turned) {
    const int64_t size = job->size, half = job->half;
    const float *x = rows->heads + (token * rows->count + head) * size;
    const float *cos = rows->cos + token * half, *sin = rows->sin + token * half;
    memcpy(turned, x, size * sizeof(float));
    if (rows->norm) {
        float squares = 0;
        for (int64_t i = 0; i < size; i++) squares += x[i] * x[i];
        const float shrink = 1 / sqrtf(squares / size + job->epsilon);
        for (int64_t i = 0; i < size; i++) turned[i] = x[i] * shrink * rows->norm[i];
    }
    for (int64_t i = 0; i < half; i++) {
        const float first = turned[i], second = turned[half + i];
        turned[i] = first * cos[i] - second * sin[i], turned[half + i] = second * cos[i] + first * sin[i];
    }
}

static void write_rows(const Attention *job) {
    const Rows *keys = &job->keys;
    for (int64_t token = 0; token < job->slots * keys->rows; token++) {
        const int64_t slot = token / keys->rows, row = job->first_row[slot] + token % keys->rows;
        for (int64_t head = 0; head < keys->count && row >= 0 && row < job->cache_rows; head++) {
            const int64_t place = ((slot * keys->count + head) * job->cache_rows + row) * job->size;
            normed_and_rotated(job, keys, token, head, job->key_cache + place);
            const float *value = job->values + (token * keys->count + head) * job->size;
            memcpy(job->value_cache + place, value, job->size * sizeof(float));
        }
    }
}

// For x up to 0. Far below that it is exactly 0.
INLINE Floats exponential(Floats x) {
    const Floats rounded = x * 1.44269504f + 0x1.8p23f, power = rounded - 0x1.8p23f;
    const Floats r = x - power * 0.693359375f + power * 2.12194440e-4f;
    static const float factors[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    Floats series = in_every_lane(1.f / 5040);
    UNROLLED for (int term = 0; term < 7; term++) series = multiply_add(series, r, in_every_lane(factors[term]));
    return where(x < -80, (Floats){0}, series * (Floats)(((Words)rounded + 127) << 23));
}

// sums [rows, vectors] += left [rows, terms] x right [terms, vectors].
INLINE void add_rows(Storage storage, int64_t rows, Left left, const Floats *right, int64_t terms, Floats *sums) {
    const int vectors = storage == ONE_VECTOR ? 1 : 2;
    for (; rows >= SIDE; rows -= SIDE, left.values += SIDE * left.row_stride, sums += SIDE * vectors) {
        add_tile(SIDE, storage, left, right, terms, sums);
    }
    for (; rows > 0; rows--, left.values += left.row_stride, sums += vectors) add_tile(1, storage, left, right, terms, sums);
}

// The next rows of a cache are asked for ahead, since each is read across and not in the order of memory.
INLINE void fetch_ahead(const float *rows, int64_t values) {
    for (int64_t value = 0; value < values; value += 16) __builtin_prefetch(rows + value, 0, 2);
}

// Turns scores [keys, vectors] into weights, and gives their totals. `sinks` hold -inf if there are none.
INLINE void weigh(Floats *scores, int64_t keys, int vectors, const Floats *sinks, Floats *totals) {
    for (int vector = 0; vector < vectors; vector++) {
        Floats best = where(sinks[vector] > -1e30f, sinks[vector], (Floats){0} - 1e30f), *col = scores + vector;
        for (int64_t key = 0; key < keys; key++) best = where(col[key * vectors] > best, col[key * vectors], best);
        Floats total = exponential(sinks[vector] - best);
        for (int64_t key = 0; key < keys; key++) total += col[key * vectors] = exponential(col[key * vectors] - best);
        totals[vector] = where(total == 0, total + 1, total);  // an idle slot may see nothing
    }
}

// A tile of pairs of a query and a head, all of which share one KV head.
INLINE void attend_as(Storage storage, Attention *job, int64_t task) {
    const int vectors = storage == ONE_VECTOR ? 1 : 2, width = vectors * LANES;
    const Rows *queries = &job->queries;
    const int64_t size = job->size, kv_heads = job->keys.count, group = queries->count / kv_heads;
    const int64_t caches = job->slots * kv_heads, cache = task % caches, first_pair = task / caches * width;
    const int64_t lanes = least(width, queries->rows * group - first_pair);
    int64_t tokens[2 * LANES], heads[2 * LANES], seen_by_all = job->span, end = 0;
    for (int64_t lane = 0; lane < lanes; lane++) {
        tokens[lane] = cache / kv_heads * queries->rows + (first_pair + lane) / group;
        heads[lane] = cache % kv_heads * group + (first_pair + lane) % group;
        if (lane && tokens[lane] == tokens[lane - 1]) continue;
        const char *mask = job->mask + tokens[lane] * job->span, *hidden = memchr(mask, 0, seen_by_all);
        seen_by_all = hidden ? hidden - mask : seen_by_all;
        int64_t last = job->span;
        while (last > end && !mask[last - 1]) last--;
        end = last;
    }

    const size_t bytes = (2 * size + end + 1) * vectors * sizeof(Floats);
    Floats *turned = aligned_alloc(64, ceil_div(bytes, 64) * 64), sinks[2], totals[2];
    if (!turned) {
        job->has_failed = 1;
        return;
    }
    memset(turned, 0, bytes);
    Floats *mixed = turned + size * vectors, *scores = mixed + size * vectors;
    for (int64_t lane = 0; lane < width; lane++) {
        sinks[lane / LANES][lane % LANES] = job->sinks && lane < lanes ? job->sinks[heads[lane]] : -INFINITY;
    }
    for (int64_t lane = 0; lane < lanes; lane++) {
        float query[size];
        normed_and_rotated(job, queries, tokens[lane], heads[lane], query);
        for (int64_t i = 0; i < size; i++) ((float *)turned)[i * width + lane] = query[i] * job->scale;
    }

    const float *keys = job->key_cache + cache * job->cache_rows * size;
    const float *values = job->value_cache + cache * job->cache_rows * size;
    for (int64_t key = 0; key < end; key += SIDE) {
        fetch_ahead(keys + (key + 2 * SIDE) * size, SIDE * size);
        add_rows(storage, least(SIDE, end - key), (Left){keys + key * size, size, 1}, turned, size, scores + key * vectors);
    }
    for (int64_t lane = 0; lane < lanes; lane++) {
        const char *mask = job->mask + tokens[lane] * job->span;
        for (int64_t key = seen_by_all; key < end; key++) {
            if (!mask[key]) ((float *)scores)[key * width + lane] = -INFINITY;
        }
    }
    weigh(scores, end, vectors, sinks, totals);
    for (int64_t key = 0; key < end; key += KEYS_AT_ONCE) {
        for (int64_t channel = 0; channel < size; channel += SIDE) {
            fetch_ahead(values + (key + KEYS_AT_ONCE) * size + channel * KEYS_AT_ONCE, SIDE * KEYS_AT_ONCE);
            const Left left = {values + key * size + channel, 1, size};
            const int64_t terms = least(KEYS_AT_ONCE, end - key);
            add_rows(storage, least(SIDE, size - channel), left, scores + key * vectors, terms, mixed + channel * vectors);
        }
    }

    for (int64_t i = 0; i < size * vectors; i++) mixed[i] /= totals[i % vectors];
    for (int64_t lane = 0; lane < lanes; lane++) {
        float *result = job->result + (tokens[lane] * queries->count + heads[lane]) * size;
        for (int64_t i = 0; i < size; i++) result[i] = ((float *)mixed)[i * width + lane];
    }
    free(turned);
}

static void attend(void *job, size_t task) {
    if (((Attention *)job)->vectors == 1) {
        attend_as(ONE_VECTOR, job, task);
    } else {
        attend_as(TWO_VECTORS, job, task);
    }
}

// With no queries, it only writes. False if memory ran out.
static int attention(Attention *job, Threads threads) {
    write_rows(job);
    const int64_t pairs = job->queries.rows * job->queries.count / job->keys.count;
    job->vectors = pairs > LANES ? 2 : 1;
    const int64_t tasks = job->slots * job->keys.count * ceil_div(pairs, job->vectors * LANES);
    if (tasks) threads.run(threads.context, attend, job, tasks);
    return !job->has_failed;
}
