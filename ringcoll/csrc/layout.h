/* Where each chunk lies, in the arrays and in the fused buffer. It knows nothing of Python.
 *
 * _algorithms/layout.py explains the layout, and is the twin.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { INPUT, OUTPUT, SIDES } Side;

typedef struct {
    int64_t rows;
    int64_t *starts; /* each chunk's first element within a row, and then the row's length */
} Cut;

typedef struct {
    int64_t itemsize; /* a power of two */
    int64_t room;     /* for an element in the fused buffer: twice that, if partials are float32 */
    int type;
    Cut cuts[SIDES];
} Tensor;

typedef struct {
    int64_t chunks, bytes, longest_chunk;
    int64_t *ends; /* [chunk][tensor]: the byte at which a tensor's part of a fused chunk ends */
} Fusion;

typedef struct {
    Tensor *tensors;
    int64_t count;
    Fusion sides[SIDES];
    int64_t *payload_starts; /* of each input chunk within a payload, and then its end */
    int op;
    bool is_flat; /* one tensor, whose chunks each lie in one piece and have no wide partials */
} Layout;

/* The memory that a layout of this count and these numbers of chunks needs. */
static inline int64_t layout_bytes(const Layout *layout) {
    int64_t chunks = layout->sides[INPUT].chunks + layout->sides[OUTPUT].chunks;
    return layout->count * (sizeof(Tensor) + SIDES * sizeof(char *) + (2 * chunks + SIDES) * sizeof(int64_t)) +
           chunks * sizeof(int64_t);
}

/* Shares that memory out, with a pointer to each tensor's array on each side. */
void place_layout(Layout *layout, char **arrays[SIDES], char *memory);

/* Fills in the ends and the sizes, from the tensors' cuts. */
void fuse(Layout *layout);

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t aligned(int64_t offset, int64_t size) { return (offset + size - 1) & -size; }

/* A side that is not cut is the same whole under every chunk number. */
static inline int64_t chunk_on(const Layout *layout, Side side, int64_t chunk) {
    return layout->sides[side].chunks > 1 ? chunk : 0;
}

static inline int64_t elements_in(const Cut *cut, int64_t chunk) {
    return cut->rows * (cut->starts[chunk + 1] - cut->starts[chunk]);
}

static inline int64_t chunk_bytes(const Layout *layout, Side side, int64_t chunk) {
    int64_t row = chunk_on(layout, side, chunk) + 1;
    return layout->count ? layout->sides[side].ends[row * layout->count - 1] : 0;
}

static inline int64_t longest_chunk(const Layout *layout) {
    return larger(layout->sides[INPUT].longest_chunk, layout->sides[OUTPUT].longest_chunk);
}

/* The most that any rank's payload holds. */
static inline int64_t payload_bytes(const Layout *layout) {
    int64_t chunks = layout->sides[INPUT].chunks;
    return chunks > 1 ? layout->payload_starts[chunks] : longest_chunk(layout);
}

/* Steps through the tensors' pieces between two bytes of a fused chunk. */
typedef struct {
    const Layout *layout;
    Side side;
    int64_t chunk, low, high;
    int64_t tensor, first, length; /* the current piece, in elements */
} Pieces;

static inline Pieces pieces_of(const Layout *layout, Side side, int64_t chunk, int64_t low, int64_t high) {
    chunk = chunk_on(layout, side, chunk);
    const int64_t *ends = layout->sides[side].ends + chunk * layout->count;
    int64_t tensor = 0;
    for (int64_t beyond = layout->count; low && tensor < beyond;) {
        int64_t middle = (tensor + beyond) / 2;
        if (ends[middle] <= low) tensor = middle + 1;
        else beyond = middle;
    }
    return (Pieces){layout, side, chunk, low, high, .tensor = tensor - 1};
}

static inline bool next_piece(Pieces *self) {
    const Layout *layout = self->layout;
    while (++self->tensor < layout->count) {
        const Tensor *tensor = layout->tensors + self->tensor;
        int shift = __builtin_ctzll(tensor->room);
        int64_t end = layout->sides[self->side].ends[self->chunk * layout->count + self->tensor];
        int64_t start = end - (elements_in(tensor->cuts + self->side, self->chunk) << shift);
        if (start >= self->high) break;
        self->first = larger(self->low - start, 0) >> shift;
        self->length = ((smaller(self->high, end) - start) >> shift) - self->first;
        if (self->length) return true;
    }
    return false;
}
