/* The hot loops of kernel.py and codecs.py. Their numpy code is the reference: this file does the same
 * IEEE operations in the same order, on tiles that stay in the first-level cache.
 *
 * Buffers come from peers' files. Every length is checked before the GIL is released, and nothing is
 * assumed to be aligned. native.py describes the functions.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <float.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if __FAST_MATH__ || __FINITE_MATH_ONLY__ || __ASSOCIATIVE_MATH__ || __RECIPROCAL_MATH__ \
    || __NO_SIGNED_ZEROS__ || (FLT_EVAL_METHOD != 0 && FLT_EVAL_METHOD != 16)
#error "Every operation must round as IEEE 754 says."
#elif !PY_LITTLE_ENDIAN
#error "Tensor files are little-endian."
#endif

/* glibc's loader picks the version for the CPU. -DBASELINE builds only the one for every CPU. */
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones) && !defined(BASELINE)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif
#define INLINE static inline __attribute__((always_inline))
#define EACH(i, n) for (Py_ssize_t i = 0; i < (n); i++)

enum { TILE = 256, INT8_GROUP = 256, INT4_GROUP = 64, INT2_GROUP = 128 }; /* a tile is whole groups */
enum { INT2_UNITS = 1 << 15, INT2_PASSES = 3 };
typedef enum { F64, F32, BF16, INT8, INT4, INT2, FORMATS } Format;
static const struct {
    const char *name;
    int bits, group;
} LAYOUT[FORMATS] = {
    {"F64", 64, 0},          {"F32", 32, 0},          {"BF16", 16, 0},
    {"int8", 8, INT8_GROUP}, {"int4", 4, INT4_GROUP}, {"int2", 2, INT2_GROUP},
};

typedef double __attribute__((aligned(1), may_alias)) f64;
typedef float __attribute__((aligned(1), may_alias)) f32;
typedef uint16_t __attribute__((aligned(1), may_alias)) u16;
typedef int64_t __attribute__((aligned(1), may_alias)) i64;
typedef union {
    float value;
    uint32_t bits;
} Single;
typedef union {
    double value;
    uint64_t bits;
} Double;
enum { MAGNITUDE = 0x7FFFFFFF, INFINITE = 0x7F800000 };

typedef struct {
    Format format;
    Py_buffer values, scales; /* `values.obj` is NULL for a block that was given as None */
    Py_buffer offsets;        /* in a call on many pieces: where the values and scales of each begin */
} Block;

/* How many values a call works on: in one block, or in each of many pieces. */
typedef struct {
    Py_ssize_t pieces, count;
    Py_buffer each; /* `obj` is NULL for one block */
} Counts;

typedef struct {
    Py_ssize_t sources;
    double weight, scale;
} Part;

typedef struct {
    Block parent, velocity, out, velocity_out, *sources;
    Part *parts;
    Py_ssize_t part_count;
    bool weights, buffers; /* what the sources hold, if not deltas */
    double total, gain, root_ema, momentum;
} Merge;

INLINE char *address(const Block *block, Py_ssize_t at) {
    return (char *)block->values.buf + at * LAYOUT[block->format].bits / 8;
}

/* Ask for the tile after next, since the hardware stops at each page. Past the end, this does nothing. */
INLINE void prefetch(const Block *block, Py_ssize_t at) {
    const int bytes = TILE / 8 * LAYOUT[block->format].bits;
    const uintptr_t ahead = (uintptr_t)address(block, at) + 2 * bytes;
    EACH(line, bytes / 64) __builtin_prefetch((const void *)(ahead + 64 * line), 0, 2);
}

INLINE float widened(uint16_t upper_half) { return (Single){.bits = (uint32_t)upper_half << 16}.value; }

static const uint64_t SHIFTS[32] = {
    0,  2,  4,  6,  8,  10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
    32, 34, 36, 38, 40, 42, 44, 46, 48, 50, 52, 54, 56, 58, 60, 62,
};

/* A group's two magnitudes, in a form that bit operations choose from. They vectorise, unlike a look-up. */
typedef struct {
    uint64_t small, change;
} Levels;

INLINE Levels levels(double small, double large) {
    const uint64_t bits = (Double){.value = small}.bits;
    return (Levels){bits, bits ^ (Double){.value = large}.bits};
}

/* The code's lowest bit picks the magnitude, and the next one negates it. */
INLINE double level(Levels group, uint64_t code) {
    return (Double){.bits = group.small ^ (group.change & -(code & 1)) ^ code >> 1 << 63}.value;
}

/* The codes of up to 32 values. */
INLINE uint64_t codes_at(const Block *block, Py_ssize_t at, Py_ssize_t n) {
    uint64_t codes = 0;
    memcpy(&codes, (const char *)block->values.buf + at / 4, (n + 3) / 4);
    return codes;
}

/* Decode the tile that starts at value `at`. */
INLINE void load(const Block *block, Py_ssize_t at, Py_ssize_t n, f64 *restrict out) {
    const char *in = address(block, at);
    const f32 *scales = block->scales.buf;
    prefetch(block, at);
    if (block->format == F64) {
        EACH(i, n) out[i] = ((const f64 *)in)[i];
    } else if (block->format == F32) {
        EACH(i, n) out[i] = ((const f32 *)in)[i];
    } else if (block->format == BF16) {
        EACH(i, n) out[i] = widened(((const u16 *)in)[i]);
    } else if (block->format == INT8) {
        const double scale = scales[at / INT8_GROUP];
        EACH(i, n) out[i] = ((const int8_t *)in)[i] * scale;
    } else if (block->format == INT2) {
        for (Py_ssize_t run = 0; run < n; run += 32) {
            const u16 *magnitudes = (const u16 *)block->scales.buf + (at + run) / INT2_GROUP * 2;
            const Levels group = levels(widened(magnitudes[0]), widened(magnitudes[1]));
            const Py_ssize_t size = n % 32 ? Py_MIN(32, n - run) : 32;
            const uint64_t codes = codes_at(block, at + run, size);
            EACH(i, size) out[run + i] = level(group, codes >> SHIFTS[i]);
        }
    } else {
        int8_t steps[TILE];
        EACH(i, (n + 1) / 2) {
            steps[2 * i] = (in[i] & 15) - 8;
            steps[2 * i + 1] = ((uint8_t)in[i] >> 4) - 8;
        }
        for (Py_ssize_t first = 0; first < n; first += INT4_GROUP) {
            const double scale = scales[(at + first) / INT4_GROUP];
            EACH(i, Py_MIN(INT4_GROUP, n - first)) out[first + i] = steps[first + i] * scale;
        }
    }
}

/* The bits of floats without a sign order as the floats do, with infinity and NaN last. */
INLINE Single peak(const f32 *values, Py_ssize_t n) {
    int32_t most = 0;
    EACH(i, n) {
        const int32_t bits = (Single){.value = values[i]}.bits & MAGNITUDE;
        most = Py_MAX(most, bits);
    }
    return (Single){.bits = most};
}

/* Store a tile as F32 or F64. Says whether it is finite, but leaves that to the caller for F64. */
INLINE bool store(const Block *block, Py_ssize_t at, Py_ssize_t n, const double *restrict values) {
    char *out = address(block, at);
    if (block->format == F64) {
        memcpy(out, values, n * sizeof(double));
        return true;
    }
    EACH(i, n) ((f32 *)out)[i] = (float)values[i];
    return peak((const f32 *)out, n).bits < INFINITE;
}

/* Encode one group of finite values as INT2. The sums are of integers, so their order cannot matter. */
INLINE void pack_group(const float *restrict values, int32_t n, uint8_t *codes, u16 *magnitudes) {
    const float most = peak(values, n).value, divisor = most == 0 ? 1 : most;
    int32_t sizes[INT2_GROUP], total = 0, means[2];
    EACH(i, n) {
        sizes[i] = (int32_t)(__builtin_fabsf(values[i]) / divisor * INT2_UNITS);
        total += sizes[i];
    }
    int32_t border = total / n;
    EACH(pass, INT2_PASSES) {
        int32_t large_count = 0, large_total = 0;
        if (pass) border = (means[0] + means[1]) / 2;
        EACH(i, n) {
            large_count += sizes[i] >= border;
            large_total += sizes[i] >= border ? sizes[i] : 0;
        }
        means[0] = (total - large_total) / Py_MAX(1, n - large_count);
        means[1] = large_total / large_count; /* the peak is always among them */
    }
    EACH(i, 2) magnitudes[i] = (Single){.value = (float)means[i] / INT2_UNITS * most}.bits >> 16;
    uint8_t each[INT2_GROUP] = {0};
    EACH(i, n) each[i] = (sizes[i] >= border) | (values[i] < 0) << 1;
    EACH(i, (n + 3) / 4)
        codes[i] = each[4 * i] | each[4 * i + 1] << 2 | each[4 * i + 2] << 4 | each[4 * i + 3] << 6;
}

/* Encode a tile of finite values in a lossy format. */
INLINE void pack(const Block *block, Py_ssize_t at, Py_ssize_t n, const float *restrict values) {
    char *out = address(block, at);
    if (block->format == BF16) {
        EACH(i, n) {
            const uint32_t bits = (Single){.value = values[i]}.bits;
            ((u16 *)out)[i] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16; /* to nearest even */
        }
        return;
    }
    if (block->format == INT2) {
        for (Py_ssize_t first = 0; first < n; first += INT2_GROUP) {
            u16 *magnitudes = (u16 *)block->scales.buf + (at + first) / INT2_GROUP * 2;
            pack_group(values + first, Py_MIN(INT2_GROUP, n - first), (uint8_t *)out + first / 4, magnitudes);
        }
        return;
    }
    const int group = LAYOUT[block->format].group, largest = block->format == INT8 ? 127 : 7;
    int8_t steps[TILE] = {0}; /* a spare last nibble is a step of 0 */
    for (Py_ssize_t first = 0; first < n; first += group) {
        const Py_ssize_t size = Py_MIN(group, n - first);
        const float scale = peak(values + first, size).value / largest, divisor = scale == 0 ? 1 : scale;
        ((f32 *)block->scales.buf)[(at + first) / group] = scale;
        EACH(i, size) {
            /* A float this large has no fraction, so this rounds as rintf does, and vectorises anywhere. */
            const int step = (int)(values[first + i] / divisor + 0x1.8p23f - 0x1.8p23f);
            steps[first + i] = Py_MAX(-largest, Py_MIN(largest, step));
        }
    }
    if (block->format == INT8)
        memcpy(out, steps, n);
    else
        EACH(i, (n + 1) / 2) out[i] = (steps[2 * i] + 8) | (steps[2 * i + 1] + 8) << 4;
}

VECTORISED static void decode_tiles(Py_ssize_t count, const Block *source, const Block *out) {
    for (Py_ssize_t at = 0; at < count; at += TILE)
        load(source, at, Py_MIN(TILE, count - at), (f64 *)address(out, at));
}

INLINE void square_tile(const Block *source, Py_ssize_t at, Py_ssize_t n, double *restrict sums) {
    _Alignas(64) double values[TILE];
    load(source, at, n, values);
    EACH(i, n) sums[i] += values[i] * values[i];
}

/* Here and below, whole tiles get code of their own, since loops of a known length are much faster. */
VECTORISED static void square_tiles(Py_ssize_t count, const Block *source, const Block *lanes) {
    _Alignas(64) double sums[TILE] = {0};
    Py_ssize_t at = 0;
    for (; at + TILE <= count; at += TILE) square_tile(source, at, TILE, sums);
    if (at < count) square_tile(source, at, count - at, sums);
    store(lanes, 0, TILE, sums);
}

INLINE bool encode_tile(
    const Block *cut, const Block *carried, const Block *out, const Block *rest, Py_ssize_t at, Py_ssize_t n
) {
    _Alignas(64) float values[TILE];
    _Alignas(64) double sent[TILE];
    const f32 *own = (const f32 *)address(cut, at);
    const f32 *earlier = carried->values.obj ? (const f32 *)address(carried, at) : NULL;
    f32 *lost = (f32 *)address(rest, at);
    prefetch(cut, at);
    if (earlier) prefetch(carried, at);
    EACH(i, n) values[i] = earlier ? own[i] + earlier[i] : own[i];
    if (peak(values, n).bits >= INFINITE) return false;
    pack(out, at, n, values);
    load(out, at, n, sent);
    EACH(i, n) lost[i] = (float)(values[i] - sent[i]);
    return true;
}

VECTORISED static bool encode_tiles(
    Py_ssize_t count, const Block *cut, const Block *carried, const Block *out, const Block *rest
) {
    Py_ssize_t at = 0;
    for (; at + TILE <= count; at += TILE)
        if (!encode_tile(cut, carried, out, rest, at, TILE)) return false;
    return at == count || encode_tile(cut, carried, out, rest, at, count - at);
}

/* The sum of a tile, by adding its upper half to its lower one until one value is left. Uses it up. */
INLINE double folded(double *restrict values, Py_ssize_t n) {
    for (Py_ssize_t i = n; i < TILE; i++) values[i] = 0;
#pragma GCC unroll 8
    for (int half = TILE / 2; half; half /= 2) EACH(i, half) values[i] += values[i + half];
    return values[0];
}

/* Multiply a tile's mean by the gain, or by less if it would get longer than the deltas are. */
INLINE void amplify(double *restrict mean, double *restrict power, Py_ssize_t n, const Merge *m) {
    EACH(i, n) power[i] /= m->total;
    const double allowed = folded(power, n);
    EACH(i, n) power[i] = mean[i] * mean[i];
    const double own = folded(power, n), limit = own > 0 ? __builtin_sqrt(allowed / own) : m->gain;
    const double gain = limit < m->gain ? limit : m->gain;
    EACH(i, n) mean[i] *= gain;
}

/* Add a tile of one INT2 delta to the sums. A group has two magnitudes, so their products are taken once. */
INLINE void add_int2(
    const Block *source, Py_ssize_t at, Py_ssize_t n, Part part, double *restrict mean, double *restrict power
) {
    prefetch(source, at);
    for (Py_ssize_t first = 0; first < n; first += INT2_GROUP) {
        const u16 *magnitudes = (const u16 *)source->scales.buf + (at + first) / INT2_GROUP * 2;
        const double small = widened(magnitudes[0]) * part.scale, large = widened(magnitudes[1]) * part.scale;
        const Levels terms = levels(small * part.weight, large * part.weight);
        const Levels squares = levels(small * small * part.weight, large * large * part.weight);
        for (Py_ssize_t run = first; run < Py_MIN(n, first + INT2_GROUP); run += 32) {
            const Py_ssize_t size = n % 32 ? Py_MIN(32, n - run) : 32;
            const uint64_t codes = codes_at(source, at + run, size);
            EACH(i, size) {
                mean[run + i] += level(terms, codes >> SHIFTS[i]);
                power[run + i] += level(squares, codes >> SHIFTS[i] & 1);
            }
        }
    }
}

INLINE bool merge_tile(const Merge m, Py_ssize_t at, Py_ssize_t n) {
    _Alignas(64) double parent[TILE], mean[TILE], power[TILE], term[TILE], spare[TILE];
    const bool amplifies = m.gain != 1 && !m.weights && !m.buffers;
    const Block *source = m.sources;
    load(&m.parent, at, n, parent);
    EACH(i, n) mean[i] = -0.0; /* the one start that leaves every first term as it is */
    EACH(i, n) power[i] = 0;
    EACH(p, m.part_count) {
        const Part part = m.parts[p];
        if (source->format == INT2 && part.sources == 1 && !m.weights && !m.buffers) {
            add_int2(source++, at, n, part, mean, power);
            continue;
        }
        load(source++, at, n, term);
        EACH(further, part.sources - 1) {
            load(source++, at, n, spare);
            EACH(i, n) term[i] += spare[i];
        }
        if (m.weights)
            EACH(i, n) mean[i] += (term[i] - parent[i]) * part.scale * part.weight;
        else if (m.buffers && part.scale != 1)
            EACH(i, n) mean[i] += ((term[i] - parent[i]) * part.scale + parent[i]) * part.weight;
        else if (amplifies)
            EACH(i, n) {
                const double scaled = term[i] * part.scale;
                mean[i] += scaled * part.weight;
                power[i] += scaled * scaled * part.weight;
            }
        else
            EACH(i, n) mean[i] += term[i] * part.scale * part.weight;
    }
    EACH(i, n) mean[i] /= m.total;
    if (amplifies) amplify(mean, power, n, &m);
    if (m.velocity_out.values.obj) {
        if (m.velocity.values.obj)
            load(&m.velocity, at, n, term);
        else
            EACH(i, n) term[i] = 0;
        EACH(i, n) {
            term[i] = term[i] * m.momentum + mean[i];
            mean[i] += term[i] * m.momentum;
        }
        if (!store(&m.velocity_out, at, n, term)) return false;
    }
    if (!m.buffers && m.root_ema == 0) EACH(i, n) mean[i] = parent[i];
    if (!m.buffers && m.root_ema != 0) EACH(i, n) mean[i] = mean[i] * m.root_ema + parent[i];
    return store(&m.out, at, n, mean);
}

VECTORISED static bool merge_tiles(Py_ssize_t count, const Merge m) {
    Py_ssize_t at = 0;
    for (; at + TILE <= count; at += TILE)
        if (!merge_tile(m, at, TILE)) return false;
    return at == count || merge_tile(m, at, count - at);
}

/* What `take` accepts: a set of formats, and two flags. */
enum { SINGLE = 1 << F32, DOUBLE = 1 << F64, LOSSY = 1 << BF16 | 1 << INT8 | 1 << INT4 | 1 << INT2 };
enum { ANY = SINGLE | DOUBLE | LOSSY, WRITABLE = 1 << FORMATS, OR_NONE = 2 << FORMATS };

static bool refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

static Py_ssize_t count_of(const Counts *counts, Py_ssize_t i) {
    return counts->each.obj ? ((const i64 *)counts->each.buf)[i] : counts->count;
}

static bool take_counts(PyObject *given, Counts *counts) {
    if (PyLong_Check(given)) {
        counts->pieces = 1;
        counts->count = PyLong_AsSsize_t(given);
        if (PyErr_Occurred()) return false;
    } else {
        if (PyObject_GetBuffer(given, &counts->each, PyBUF_SIMPLE)) return false;
        counts->pieces = counts->each.len / sizeof(i64);
    }
    EACH(i, counts->pieces)
        if (count_of(counts, i) < 0 || count_of(counts, i) > PY_SSIZE_T_MAX / 128)
            return refuse("the count is out of range");
    return true;
}

static bool lies_in(const Py_buffer *buffer, int64_t offset, Py_ssize_t length) {
    return offset >= 0 && offset <= buffer->len && length <= buffer->len - offset;
}

/* Fill a zeroed block from (format, values, scales) of exactly `count` values, or for many pieces from
 * (format, bytes, offsets). Release it even on failure. */
static bool take(PyObject *given, const Counts *counts, int allowed, Block *block) {
    const char *name;
    PyObject *values, *third;
    if (given == Py_None && allowed & OR_NONE) return true;
    if (!PyTuple_Check(given)) return refuse("a block is a tuple");
    if (!PyArg_ParseTuple(given, "sOO", &name, &values, &third)) return false;
    while (block->format < FORMATS && strcmp(name, LAYOUT[block->format].name)) block->format++;
    if (!(1 << block->format & allowed & ANY)) return refuse("a block has the wrong format");
    const int bits = LAYOUT[block->format].bits, group = LAYOUT[block->format].group;
    const int access = allowed & WRITABLE ? PyBUF_WRITABLE : PyBUF_SIMPLE;
    if (PyObject_GetBuffer(values, &block->values, access)) return false;
    if (counts->each.obj) {
        if (PyObject_GetBuffer(third, &block->offsets, PyBUF_SIMPLE)) return false;
        if (block->offsets.len != counts->pieces * 2 * (Py_ssize_t)sizeof(i64))
            return refuse("each piece needs two offsets");
    } else if (group && PyObject_GetBuffer(third, &block->scales, access)) {
        return false;
    }
    const i64 *offsets = block->offsets.buf;
    EACH(i, counts->pieces) {
        const Py_ssize_t count = count_of(counts, i);
        const Py_ssize_t value_bytes = (count * bits + 7) / 8, groups = group ? (count + group - 1) / group : 0;
        const bool fits = counts->each.obj
            ? lies_in(&block->values, offsets[2 * i], value_bytes)
                && lies_in(&block->values, offsets[2 * i + 1], 4 * groups)
            : block->values.len == value_bytes && block->scales.len == 4 * groups;
        if (!fits) return refuse("a block has the wrong length");
    }
    return true;
}

/* One piece as a block of its own, which is not to be released. */
static Block piece(const Block *whole, Py_ssize_t i) {
    Block one = *whole;
    if (whole->offsets.obj) {
        const i64 *offsets = whole->offsets.buf;
        one.values.buf = (char *)whole->values.buf + offsets[2 * i];
        one.scales.buf = (char *)whole->values.buf + offsets[2 * i + 1];
    }
    return one;
}

static void release(Block *blocks, Py_ssize_t n) {
    EACH(i, n) {
        PyBuffer_Release(&blocks[i].values);
        PyBuffer_Release(&blocks[i].scales);
        PyBuffer_Release(&blocks[i].offsets);
    }
}

static bool take_parts(PyObject *given, Py_ssize_t sources, Part *parts) {
    EACH(p, PyTuple_GET_SIZE(given)) {
        Part *part = &parts[p];
        if (!PyArg_Parse(PyTuple_GET_ITEM(given, p), "(ndd)", &part->sources, &part->weight, &part->scale))
            return false;
        if (part->sources < 1 || part->sources > sources) return refuse("a part lacks its sources");
        sources -= part->sources;
    }
    return sources == 0 || refuse("a source belongs to no part");
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *count, *source, *out;
    Counts counts = {0};
    Block blocks[2] = {0};
    const bool ok = PyArg_ParseTuple(args, "O!OO", &PyLong_Type, &count, &source, &out)
        && take_counts(count, &counts)
        && take(source, &counts, ANY, &blocks[0])
        && take(out, &counts, DOUBLE | WRITABLE, &blocks[1]);
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        decode_tiles(counts.count, &blocks[0], &blocks[1]);
        Py_END_ALLOW_THREADS
    }
    release(blocks, 2);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *squares(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *count, *source, *out;
    Counts counts = {0};
    Block blocks[2] = {0};
    const bool ok = PyArg_ParseTuple(args, "OOO", &count, &source, &out)
        && take_counts(count, &counts)
        && take(source, &counts, ANY, &blocks[0])
        && take(out, &(Counts){.pieces = 1, .count = TILE * counts.pieces}, DOUBLE | WRITABLE, &blocks[1]);
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        EACH(i, counts.pieces) {
            Block values = piece(&blocks[0], i), lanes = blocks[1];
            lanes.values.buf = address(&lanes, TILE * i);
            square_tiles(count_of(&counts, i), &values, &lanes);
        }
        Py_END_ALLOW_THREADS
    }
    release(blocks, 2);
    PyBuffer_Release(&counts.each);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *encode(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *count, *cut, *carried, *out, *rest;
    Counts counts = {0};
    Block blocks[4] = {0};
    bool finite = true;
    const bool ok = PyArg_ParseTuple(args, "OOOOO", &count, &cut, &carried, &out, &rest)
        && take_counts(count, &counts)
        && take(cut, &counts, SINGLE, &blocks[0])
        && take(carried, &counts, SINGLE | OR_NONE, &blocks[1])
        && take(out, &counts, LOSSY | WRITABLE, &blocks[2])
        && take(rest, &counts, SINGLE | WRITABLE, &blocks[3]);
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; finite && i < counts.pieces; i++) {
            Block own[4];
            EACH(b, 4) own[b] = piece(&blocks[b], i);
            finite = encode_tiles(count_of(&counts, i), &own[0], &own[1], &own[2], &own[3]);
        }
        Py_END_ALLOW_THREADS
    }
    release(blocks, 4);
    PyBuffer_Release(&counts.each);
    return ok ? PyBool_FromLong(finite) : NULL;
}

/* `spare` has room for one block of each source. */
static bool merge_pieces(const Counts *counts, const Merge *whole, Py_ssize_t sources, Block *spare) {
    Merge m = *whole;
    m.sources = spare;
    EACH(i, counts->pieces) {
        EACH(s, sources) spare[s] = piece(&whole->sources[s], i);
        m.parent = piece(&whole->parent, i);
        m.velocity = piece(&whole->velocity, i);
        m.out = piece(&whole->out, i);
        m.velocity_out = piece(&whole->velocity_out, i);
        if (!merge_tiles(count_of(counts, i), m)) return false;
    }
    return true;
}

static PyObject *merge(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *holds;
    PyObject *count, *sources, *parts, *parent, *velocity, *out, *velocity_out;
    Counts counts = {0};
    Merge m = {0};
    if (!PyArg_ParseTuple(
            args, "OsO!O!(dddd)OOOO", &count, &holds, &PyTuple_Type, &sources, &PyTuple_Type, &parts,
            &m.total, &m.gain, &m.root_ema, &m.momentum, &parent, &velocity, &out, &velocity_out
        ))
        return NULL;
    const Py_ssize_t source_count = PyTuple_GET_SIZE(sources);
    m.weights = !strcmp(holds, "weights");
    m.buffers = !strcmp(holds, "buffers");
    m.part_count = PyTuple_GET_SIZE(parts);
    m.parts = PyMem_Calloc(m.part_count, sizeof(Part));
    m.sources = PyMem_Calloc(2 * source_count, sizeof(Block));
    bool finite = false;
    bool ok = ((m.parts && m.sources) || PyErr_NoMemory())
        && take_counts(count, &counts)
        && take_parts(parts, source_count, m.parts)
        && take(parent, &counts, ANY, &m.parent)
        && take(velocity, &counts, ANY | OR_NONE, &m.velocity)
        && take(out, &counts, SINGLE | DOUBLE | WRITABLE, &m.out)
        && take(velocity_out, &counts, SINGLE | DOUBLE | WRITABLE | OR_NONE, &m.velocity_out);
    EACH(s, source_count) ok = ok && take(PyTuple_GET_ITEM(sources, s), &counts, ANY, &m.sources[s]);
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        finite = merge_pieces(&counts, &m, source_count, m.sources + source_count);
        Py_END_ALLOW_THREADS
    }
    release((Block[]){m.parent, m.velocity, m.out, m.velocity_out}, 4);
    release(m.sources, m.sources ? source_count : 0);
    PyBuffer_Release(&counts.each);
    PyMem_Free(m.sources);
    PyMem_Free(m.parts);
    return ok ? PyBool_FromLong(finite) : NULL;
}

static PyMethodDef FUNCTIONS[] = {
    {"decode", decode, METH_VARARGS, NULL},
    {"squares", squares, METH_VARARGS, NULL},
    {"encode", encode, METH_VARARGS, NULL},
    {"merge", merge, METH_VARARGS, NULL},
    {0},
};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "p2pd.tensors._native", .m_methods = FUNCTIONS};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&MODULE); }
