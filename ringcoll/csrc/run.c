#include "run.h"

#include <errno.h>
#include <sched.h>
#include <string.h>

/* After this long, Python takes over the waiting: it keeps the deadlines and runs signal handlers. */
#define IDLE_AFTER_SECONDS 0.0005

/* A reference makes its sender wait for the reader at the end, which a smaller copy does not repay. */
enum { SHARED_ARRAYS_FROM_BYTES = 16 << 10 };

typedef struct {
    Waiter *waiter;
    int spun;
    double since;
} Wait;

/* The one place in C that waits. */
static inline bool wait_more(Wait *wait, int peer) {
    Waiter *waiter = wait->waiter;
    if (wait->spun < waiter->spins) {
        wait->spun++;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
        return true;
    }
    if (!wait->since) {
        waiter->let_others_run(waiter);
        wait->since = now();
    }
    if (now() - wait->since >= IDLE_AFTER_SECONDS) return waiter->idle(waiter, wait->since, peer);
    sched_yield();
    return true;
}

Verdict agree(Host *host, const Opening *opening, int64_t payload_bytes, Waiter *waiter) {
    uint64_t call = ++host->calls;
    Digest digest = opening->digest;
    Mailbox *own = mailbox_of(host, host->rank, call);
    if (opening->note_bytes) memcpy(own->note, opening->note, opening->note_bytes);
    own->note_bytes = opening->note_bytes;
    own->digest = digest;
    atomic_store_explicit(&own->number, call, memory_order_release);
    host->messages += host->ranks - 1;
    host->sent_bytes += (host->ranks - 1) * (sizeof digest + payload_bytes);

    Verdict verdict = digest.call || digest.name ? AGREED : DISAGREED;
    Wait wait = {waiter};
    for (int rank = 0; rank < host->ranks && verdict != GAVE_UP; rank++) {
        if (rank == host->rank) continue;
        Mailbox *theirs = mailbox_of(host, rank, call);
        while (verdict != GAVE_UP && atomic_load_explicit(&theirs->number, memory_order_acquire) != call) {
            if (!wait_more(&wait, rank)) verdict = GAVE_UP;
        }
        if (verdict == AGREED && memcmp(&theirs->digest, &digest, sizeof digest)) verdict = DISAGREED;
    }
    if (wait.since) host->waited_seconds += now() - wait.since;
    return verdict;
}

/* A sender that has given up is about to say why. */
static bool fail_to_read(Host *host, int source, Wait *wait) {
    int error = errno;
    if (!has_given_up(host, source)) wait->waiter->cannot_read(wait->waiter, source, error);
    else while (wait_more(wait, source)) {}
    return false;
}

/* Where to put a message that must be copied out of its sender's memory. */
static char *landing_for(Host *host, const Work *work, const Step *step, int64_t segment, int index,
                         const Location *location) {
    int64_t bytes;
    if (location->where != IN_SENDERS_MEMORY) return NULL;
    bool kept_as_it_is = step->source_count == 1 && step->place != NOWHERE;
    char *output = kept_as_it_is ? work_contiguous(work, step, segment, OUTPUT, &bytes) : NULL;
    if (output && !copies_slowly(output, location->address)) return output;
    char *scratch = host->scratch + (index + 1) * (work->schedule->segment_bytes + LINE_BYTES);
    return scratch + location->address % 64;
}

static bool send_segment(Host *host, const Work *work, const Step *step, const char *data, int64_t bytes,
                 Waiter *waiter) {
    const Fusion *sides = work->layout->sides;
    bool large = larger(sides[INPUT].bytes, sides[OUTPUT].bytes) >= host->read_from_bytes;
    Location location;
    bool refers = data != host->scratch && (large || bytes >= SHARED_ARRAYS_FROM_BYTES) &&
                  locate(host, data, bytes, large, step->targets, step->target_count, &location);
    for (Wait wait = {waiter};;) {
        int blocker = refers ? try_send_reference(host, location, step->targets, step->target_count)
                             : try_send_copy(host, data, bytes, step->targets, step->target_count);
        if (blocker == READY) return true;
        if (!wait_more(&wait, blocker)) return false;
    }
}

static bool move(Host *host, const Work *work, const Step *step, int64_t segment, Waiter *waiter) {
    const char *received[step->source_count];
    const Location *locations[step->source_count];
    Wait wait = {waiter};
    for (int i = 0; i < step->source_count; i++) {
        int source = step->sources[i].rank;
        if (source == OWN_INPUT) continue;
        while (!(locations[i] = try_receive(host, source)))
            if (!wait_more(&wait, source)) return false;
        char *landing = landing_for(host, work, step, segment, i, locations[i]);
        if (!(received[i] = read_message(host, source, locations[i], landing)))
            return fail_to_read(host, source, &wait);
    }

    /* A message leaves from the caller's arrays if it lies there in one piece. */
    int64_t bytes = 0;
    char *data = NULL;
    if (step->target_count && step->reads_input && step->source_count == 1) {
        /* It leaves before it is kept, so that its readers need not wait for that. */
        if ((data = work_contiguous(work, step, segment, INPUT, &bytes))) {
            if (!send_segment(host, work, step, data, bytes, waiter)) return false;
            if (step->place != NOWHERE) work_apply(work, step, segment, NULL, NULL);
            return true;
        }
    } else if (step->target_count && step->place != NOWHERE && (!work_streams(work) || host->arrays || host->read_from_bytes != INT64_MAX)) {
        data = work_contiguous(work, step, segment, OUTPUT, &bytes);
    }
    if (step->target_count && !data) data = host->scratch;
    bytes = work_apply(work, step, segment, received, data == host->scratch ? data : NULL);

    for (int i = 0; i < step->source_count; i++) {
        int source = step->sources[i].rank;
        if (source != OWN_INPUT && !release(host, source, locations[i]))
            return fail_to_read(host, source, &wait);
    }
    return !data || send_segment(host, work, step, data, bytes, waiter);
}

static bool transfer(Host *host, const Work *work, Waiter *waiter) {
    const Schedule *schedule = work->schedule;
    const Fusion *sides = work->layout->sides;
    int64_t longest = larger(sides[INPUT].longest_chunk, sides[OUTPUT].longest_chunk);
    for (int64_t first = 0; first * schedule->segment_bytes < longest; first += schedule->window)
        for (const Move *next = schedule->walk; next < schedule->walk + schedule->move_count; next++) {
            const Step *step = schedule->steps + next->step;
            int64_t segment = first + next->segment;
            if (segment < segments_of(work, step) && !move(host, work, step, segment, waiter)) return false;
        }
    Wait wait = {waiter};
    for (int reader, last = READY; (reader = references_released(host)) != READY; last = reader) {
        if (reader != last) wait = (Wait){waiter};
        if (!wait_more(&wait, reader)) return false;
    }
    return true;
}

static Verdict fold(Host *host, const Opening *opening, const Work *work, Waiter *waiter) {
    uint64_t call = host->calls + 1;
    int64_t room = payload_bytes(work->layout), offset = payload_offset(host, call, room);
    int64_t bytes = work->schedule->sends_payload ? work->layout->sides[INPUT].bytes : 0;
    if (bytes) {
        bool streaming = begin_copy(&host->timer, bytes);
        work_pack(work, (char *)mailbox_of(host, host->rank, call) + offset, streaming);
        end_copy(&host->timer, bytes);
    }
    Verdict verdict = agree(host, opening, bytes, waiter);
    if (verdict != AGREED) return verdict;
    const char *payloads[host->ranks];
    for (int rank = 0; rank < host->ranks; rank++) {
        payloads[rank] = (char *)mailbox_of(host, rank, call) + offset;
        /* Asking for all the lines at once saves a tenth of a 4 KiB call. */
        for (int64_t at = 0; rank != host->rank && work->schedule->step_count && at < smaller(room, 4096); at += 64)
            __builtin_prefetch(payloads[rank] + at);
    }
    work_fold(work, payloads);
    return AGREED;
}

Verdict run_on_host(Host *host, const Opening *opening, const Work *work, Waiter *waiter) {
    if (work->schedule->folds) return fold(host, opening, work, waiter);
    waiter->let_others_run(waiter);
    Verdict verdict = agree(host, opening, 0, waiter);
    if (verdict != AGREED) return verdict;
    host->transferring = true;
    if (!transfer(host, work, waiter)) {
        give_up(host);
        return GAVE_UP;
    }
    host->transferring = false;
    return AGREED;
}
