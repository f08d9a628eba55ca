/* The slot protocol with threads for ranks, so that ThreadSanitizer sees both sides. */
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "slots.h"

/* A chunk is four and a half segments, and the half is large enough to rotate and to be streamed. */
enum { RANKS = 3, SEGMENT = 4096, SHARE = 4608, COUNT = RANKS * SHARE, BYTES = COUNT * 4, CALLS = 500 };
enum { RING, RIDE, EXCHANGE, DISAGREE, KINDS };

static char *memory;

static void nothing(Patience *patience) { (void)patience; }

static bool until_stuck(Patience *patience, double since, int64_t peer) {
    (void)patience, (void)peer;
    sched_yield();
    return now() - since < 30;
}

static void *rank_main(void *argument) {
    int64_t rank = (intptr_t)argument, left = (rank + 2) % RANKS, right = (rank + 1) % RANKS;
    Peer peers[RANKS] = {{0}};
    _Alignas(64) char scratch[SEGMENT];
    Host host = {.memory = memory, .rank = rank, .ranks = RANKS, .peers = peers, .scratch = scratch};
    lay_out(&host, BYTES, SEGMENT);
    Patience patience = {20, 0.01, nothing, until_stuck};

    Region regions[RANKS];
    for (int chunk = 0; chunk < RANKS; chunk++)
        regions[chunk] = (Region){0, SHARE * 4, SHARE, SHARE, chunk * SHARE, 0, chunk * SHARE, 0};
    Stage ring[] = {{left, NOBODY, right, READ},
                    {right, left, right, READ},
                    {rank, left, right, READ | KEEP | FINISH},
                    {left, left, right, KEEP},
                    {right, left, NOBODY, KEEP}};
    Stage exchange[] = {{right, NOBODY, right, READ}, {left, left, NOBODY, KEEP},
                        {left, NOBODY, left, READ},   {right, right, NOBODY, KEEP},
                        {rank, NOBODY, NOBODY, READ | KEEP}};
    Fold folds[] = {{0, 1, RANKS}, {1, 2, RANKS}, {2, 3, RANKS}};
    int64_t segments[] = {5, 5, 5}, order[] = {0, 1, 2}, type = I32;
    Packing packing = {4, 4, 0, BYTES};
    int32_t x[COUNT], out[COUNT];
    char *input = (char *)x, *output = (char *)out;
    unsigned shared_seed = 1, own_seed = rank;

    for (int call = 0; call < CALLS; call++) {
        int kind = rand_r(&shared_seed) % KINDS;
        Schedule schedule = {
            &packing, &type, regions, segments, kind == EXCHANGE ? exchange : ring, folds, order,
            .tensor_count = 1, .chunk_count = RANKS, .stage_count = 5, .rank_count = RANKS,
            .fold_count = kind == RIDE ? RANKS : 0, .payload_bytes = kind == RIDE ? BYTES : 0,
            .segment_bytes = SEGMENT, .window = 2, .op = SUM,
        };
        for (int i = 0; i < COUNT; i++) x[i] = (call + i) * (rank + 1), out[i] = -1;
        if (rand_r(&own_seed) % 4 == 0) sched_yield();
        char digest[DIGEST_BYTES] = {1, kind == DISAGREE && rank == call % RANKS};
        Verdict verdict = run_on_host(&host, digest, &(Work){&schedule, &input, &output}, &patience);
        for (int i = 0; i < COUNT; i++) {
            int expected = kind == DISAGREE   ? -1
                           : kind == EXCHANGE ? (call + rank * SHARE + i % SHARE) * (i / SHARE + 1)
                                              : (call + i) * (1 + 2 + 3);
            if (verdict != (kind == DISAGREE ? DISAGREED : AGREED) || out[i] != expected) {
                printf("call %d of kind %d is wrong on rank %d\n", call, kind, (int)rank);
                exit(1);
            }
        }
    }
    return NULL;
}

int main(void) {
    Host host;
    lay_out(&host, BYTES, SEGMENT);
    memory = aligned_alloc(LINE_BYTES, RANKS * host.share_bytes);
    for (int64_t at = 0; at < RANKS * host.share_bytes; at++) memory[at] = 0;
    pthread_t threads[RANKS];
    for (intptr_t rank = 0; rank < RANKS; rank++)
        pthread_create(threads + rank, NULL, rank_main, (void *)rank);
    for (int rank = 0; rank < RANKS; rank++) pthread_join(threads[rank], NULL);
    printf("%d calls on %d threads: all correct\n", CALLS, RANKS);
}
