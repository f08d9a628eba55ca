/* Carries out a schedule's stages and folds on raw memory. It knows nothing of Python.
 *
 * The tables are those of _schedule.py, and _kernels/numpy_work.py is the twin of work.c.
 */
#pragma once

#include "loops.h"

enum { NOBODY = -1 };
enum { READ = 1, KEEP = 2, FINISH = 4, WIDE_IN = 8, WIDE_OUT = 16 };

typedef struct {
    int64_t chunk, source, target, flags;
} Stage;

typedef struct {
    int64_t chunk, first, ranks;
} Fold;

typedef struct {
    int64_t tensor, end, length, width, input_offset, input_stride, output_offset, output_stride;
} Region;

typedef struct {
    int64_t itemsize, fused_itemsize, payload_offset, input_bytes;
} Packing;

typedef struct {
    const Packing *packings;
    const int64_t *types;
    const Region *regions;
    const int64_t *segments;
    const Stage *stages;
    const Fold *folds;
    const int64_t *order;
    int64_t tensor_count, chunk_count, stage_count, fold_count, rank_count;
    int64_t segment_bytes, payload_bytes, window, output_bytes;
    int op;
} Schedule;

typedef struct {
    const Schedule *schedule;
    char **inputs, **outputs;
} Work;

int64_t count_output_bytes(const Schedule *schedule);
/* Whether the outputs are large, and so are written past the cache. */
bool work_streams(const Work *work);
/* Streamed bytes bypass the cache. Others can read them only after `finish_streaming`. */
void copy_bytes(char *to, const char *from, int64_t bytes, bool streaming);
void work_pack(const Work *work, char *payload, bool streaming);
void work_fold(const Work *work, const char *payloads, int64_t stride, int64_t first_rank);
int64_t work_apply(const Work *work, const Stage *stage, int64_t segment, const char *received,
                   char *outgoing);
char *work_unpacked(const Work *work, const Stage *stage, int64_t segment, int64_t *bytes);
