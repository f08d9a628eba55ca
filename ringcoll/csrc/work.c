#include "work.h"

#include <string.h>

/* A value that goes to two places is made a block at a time, and copied on from the L1 cache. */
enum { BLOCK_BYTES = 8192 };

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static inline const Region *chunk_regions(const Schedule *schedule, int64_t chunk) {
    return schedule->regions + chunk * schedule->tensor_count;
}

int64_t count_output_bytes(const Schedule *schedule) {
    int64_t bytes = 0;
    for (const Stage *stage = schedule->stages; stage < schedule->stages + schedule->stage_count;
         stage++)
        for (int64_t i = 0; i < schedule->tensor_count && stage->flags & KEEP; i++) {
            const Region *region = chunk_regions(schedule, stage->chunk) + i;
            bytes += region->length * schedule->packings[region->tensor].itemsize;
        }
    return bytes;
}

static inline void combine(const Schedule *schedule, int64_t tensor, int64_t flags, char *result,
                           const char *partial, const char *own, int64_t bytes) {
    const Packing *packing = schedule->packings + tensor;
    int64_t type = schedule->types[tensor];
    int op = schedule->op == AVERAGE && !(flags & FINISH) ? SUM : schedule->op;
    int form = packing->fused_itemsize == packing->itemsize
                   ? 0
                   : (flags & WIDE_IN ? PARTIAL_IS_WIDE : 0) | (flags & WIDE_OUT ? RESULT_IS_WIDE : 0);
    size_t scalars = (size_t)bytes >> __builtin_ctz(scalar_bytes[type]);
    loops->combine[type][op][form](result, partial, own, scalars, (int)schedule->rank_count);
}

bool work_streams(const Work *work) {
    return work->schedule->output_bytes >= STREAM_FROM_BYTES;
}

void copy_bytes(char *to, const char *from, int64_t bytes, bool streaming) {
    if (to == from || !bytes) return;
    if (streaming) loops->stream(to, from, bytes);
    else memcpy(to, from, bytes);
}

void work_pack(const Work *work, char *payload, bool streaming) {
    for (int64_t i = 0; i < work->schedule->tensor_count; i++) {
        const Packing *packing = work->schedule->packings + i;
        copy_bytes(payload + packing->payload_offset, work->inputs[i], packing->input_bytes,
                   streaming);
    }
    if (streaming) finish_streaming();
}

typedef struct {
    const char *first;
    int64_t stride, first_rank;
} Payloads;

static inline const char *payload_at(const Schedule *schedule, Payloads payloads, int64_t position) {
    int64_t ranks = schedule->rank_count;
    int64_t index = schedule->order[position < ranks ? position : position - ranks];
    index -= payloads.first_rank;
    return payloads.first + (index < 0 ? index + ranks : index) * payloads.stride;
}

static void fold_run(const Schedule *schedule, const Fold *fold, int64_t tensor, Payloads payloads,
                     char *output, int64_t bytes) {
    _Alignas(64) char partial[2 * BLOCK_BYTES];
    const char *start = payload_at(schedule, payloads, fold->first);
    if (fold->ranks == 1) {
        memcpy(output, start, bytes);
        return;
    }
    for (int64_t at = 0; at < bytes; at += BLOCK_BYTES)
        for (int64_t hop = 1; hop < fold->ranks; hop++) {
            bool last = hop == fold->ranks - 1;
            combine(schedule, tensor, (hop > 1 ? WIDE_IN : 0) | (last ? FINISH : WIDE_OUT),
                    last ? output + at : partial, hop > 1 ? partial : start + at,
                    payload_at(schedule, payloads, fold->first + hop) + at,
                    smaller(BLOCK_BYTES, bytes - at));
        }
}

void work_fold(const Work *work, const char *payloads, int64_t stride, int64_t first_rank) {
    const Schedule *schedule = work->schedule;
    for (const Fold *fold = schedule->folds; fold < schedule->folds + schedule->fold_count; fold++)
        for (int64_t i = 0; i < schedule->tensor_count; i++) {
            const Region *region = chunk_regions(schedule, fold->chunk) + i;
            const Packing *packing = schedule->packings + region->tensor;
            int64_t size = packing->itemsize;
            for (int64_t row = 0; row * region->width < region->length; row++) {
                int64_t from = (region->input_offset + row * region->input_stride) * size;
                int64_t to = (region->output_offset + row * region->output_stride) * size;
                fold_run(schedule, fold, region->tensor,
                         (Payloads){payloads + packing->payload_offset + from, stride, first_rank},
                         work->outputs[region->tensor] + to, region->width * size);
            }
        }
}

/* Steps through the contiguous runs of elements that a segment covers. */
typedef struct {
    const Work *work;
    const Region *region, *end;
    int64_t high, left, row, column;
    /* The current run. */
    int64_t tensor, bytes;
    char *input, *output;
} Runs;

static void enter_region(Runs *runs, int64_t low) {
    const Region *region = runs->region;
    int shift = __builtin_ctzll(runs->work->schedule->packings[region->tensor].fused_itemsize);
    int64_t start = region->end - (region->length << shift);
    int64_t first = low > start ? (low - start) >> shift : 0;
    runs->left = ((smaller(runs->high, region->end) - start) >> shift) - first;
    runs->row = first ? first / region->width : 0;
    runs->column = first - runs->row * region->width;
}

static Runs runs_of(const Work *work, const Stage *stage, int64_t segment) {
    const Schedule *schedule = work->schedule;
    const Region *region = chunk_regions(schedule, stage->chunk);
    int64_t low = segment * schedule->segment_bytes;
    Runs runs = {work, .end = region + schedule->tensor_count, .high = low + schedule->segment_bytes};
    for (const Region *beyond = runs.end; region < beyond;) {
        const Region *middle = region + (beyond - region) / 2;
        if (middle->end <= low) region = middle + 1;
        else beyond = middle;
    }
    runs.region = region;
    enter_region(&runs, low);
    return runs;
}

static inline bool next_run(Runs *runs) {
    while (!runs->left) {
        if (runs->region->end >= runs->high || runs->region + 1 == runs->end) return false;
        runs->region++;
        enter_region(runs, 0);
    }
    const Region *region = runs->region;
    int64_t tensor = region->tensor, size = runs->work->schedule->packings[tensor].itemsize;
    int64_t count = smaller(runs->left, region->width - runs->column);
    /* Through integers, because the side that a stage does not use may lie outside its array. */
    runs->input = (char *)((uintptr_t)runs->work->inputs[tensor] +
                           (region->input_offset + runs->row * region->input_stride + runs->column) * size);
    runs->output = (char *)((uintptr_t)runs->work->outputs[tensor] +
                            (region->output_offset + runs->row * region->output_stride + runs->column) * size);
    runs->tensor = tensor;
    runs->bytes = count * size;
    runs->left -= count;
    runs->row++;
    runs->column = 0;
    return true;
}

/* A run that is kept, and so is narrow. `input`, `received` and `outgoing` may each be null. */
static void keep_run(const Schedule *schedule, const Runs *run, int64_t flags, const char *input,
                     const char *received, int64_t widening, char *outgoing, bool streaming) {
    _Alignas(64) char scratch[BLOCK_BYTES];
    bool direct = !outgoing && !streaming;
    /* Later blocks start on one of the output's cache lines. */
    int64_t size = direct ? run->bytes : BLOCK_BYTES - (int64_t)((uintptr_t)run->output % 64);
    for (int64_t at = 0; at < run->bytes; at += size, size = BLOCK_BYTES) {
        size = smaller(size, run->bytes - at);
        const char *value = received ? received + at * widening : input + at;
        if (received && input) {
            char *result = direct ? run->output : outgoing ? outgoing + at : scratch;
            combine(schedule, run->tensor, flags, result, value, input + at, size);
            value = result;
        } else if (outgoing) {
            memcpy(outgoing + at, value, size);
        }
        copy_bytes(run->output + at, value, size, streaming);
    }
}

int64_t work_apply(const Work *work, const Stage *stage, int64_t segment, const char *received,
                   char *outgoing) {
    const Schedule *schedule = work->schedule;
    int64_t flags = stage->flags, taken = 0, filled = 0;
    bool sent_from_output = received && !outgoing && stage->target != NOBODY;
    bool large = flags & KEEP && work_streams(work) && !sent_from_output;
    for (Runs run = runs_of(work, stage, segment); next_run(&run);) {
        const Packing *packing = schedule->packings + run.tensor;
        int64_t widening = packing->fused_itemsize == packing->itemsize ? 1 : 2;
        int64_t widening_in = flags & WIDE_IN ? widening : 1;
        const char *from = received ? received + taken : NULL;
        char *to = outgoing ? outgoing + filled : NULL;
        if (flags & KEEP) {
            /* Reducing in place has just read these lines. Short runs are mostly part lines. */
            bool cached = schedule->op != COPY && work->inputs[run.tensor] == work->outputs[run.tensor];
            bool streaming = large && run.bytes >= 1024 && !cached;
            keep_run(schedule, &run, flags, flags & READ ? run.input : NULL, from, widening_in, to,
                     streaming);
        } else if (from) {
            combine(schedule, run.tensor, flags, to, from, run.input, run.bytes);
        } else if (to) {
            memcpy(to, run.input, run.bytes);
        }
        taken += run.bytes * widening_in;
        filled += run.bytes * (flags & WIDE_OUT ? widening : 1);
    }
    if (large) finish_streaming();
    return filled;
}

char *work_unpacked(const Work *work, const Stage *stage, int64_t segment, int64_t *bytes) {
    Runs run = runs_of(work, stage, segment);
    next_run(&run);
    char *start = stage->source == NOBODY ? run.input : run.output;
    *bytes = run.bytes;
    return next_run(&run) ? NULL : start;
}
