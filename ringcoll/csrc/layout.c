#include "layout.h"

/* As _algorithms/layout.py aligns a payload's chunks. */
enum { PAYLOAD_UNIT = 8 };

void place_layout(Layout *layout, char **arrays[SIDES], char *memory) {
    layout->tensors = (Tensor *)memory;
    arrays[INPUT] = (char **)(layout->tensors + layout->count), arrays[OUTPUT] = arrays[INPUT] + layout->count;
    int64_t *next = (int64_t *)(arrays[OUTPUT] + layout->count);
    for (Side side = INPUT; side < SIDES; side++) {
        int64_t chunks = layout->sides[side].chunks;
        for (int64_t i = 0; i < layout->count; i++, next += chunks + 1) layout->tensors[i].cuts[side].starts = next;
        layout->sides[side].ends = next;
        next += layout->count * chunks;
    }
    layout->payload_starts = next;
}

void fuse(Layout *layout) {
    const Tensor *only = layout->count == 1 ? layout->tensors : NULL;
    layout->is_flat = only && only->cuts[INPUT].rows == 1 && only->cuts[OUTPUT].rows == 1 && only->room == only->itemsize;
    for (Side side = INPUT; side < SIDES; side++) {
        Fusion *fusion = layout->sides + side;
        int64_t *ends = fusion->ends, payload = 0;
        /* All tensors share their cuts between the sides if the first does. */
        if (side == OUTPUT && layout->count && layout->tensors->cuts[INPUT].starts == layout->tensors->cuts[OUTPUT].starts) {
            *fusion = layout->sides[INPUT];
            break;
        }
        fusion->bytes = fusion->longest_chunk = 0;
        for (int64_t chunk = 0; chunk < fusion->chunks; chunk++) {
            int64_t end = 0, packed = 0;
            for (const Tensor *each = layout->tensors; each < layout->tensors + layout->count; each++) {
                int64_t count = elements_in(each->cuts + side, chunk);
                if (count) {
                    end = aligned(end, each->room) + count * each->room;
                    packed = aligned(packed, each->itemsize) + count * each->itemsize;
                }
                *ends++ = end;
            }
            fusion->bytes += packed;
            fusion->longest_chunk = larger(fusion->longest_chunk, end);
            if (side == INPUT) layout->payload_starts[chunk] = payload;
            payload += aligned(packed, PAYLOAD_UNIT);
        }
        if (side == INPUT) layout->payload_starts[fusion->chunks] = payload;
    }
}
