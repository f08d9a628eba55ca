#include "run.h"

#include <errno.h>
#include <sched.h>
#include <string.h>

/* After this long, Python takes over the waiting: it keeps the deadlines and runs signal handlers. */
#define IDLE_AFTER_SECONDS 0.0005

/* A small call among punctual ranks is over before the first poll, which is a few microseconds in. */
enum { FIRST_POLL = 128, SPINS_PER_POLL = 16 };

/* A reference makes its sender wait for the reader at the end, which a smaller copy does not repay. */
enum { SHARED_ARRAYS_FROM_BYTES = 16 << 10 };

/* Whether process_vm_readv beats two copies depends on the kernel's cost of pinning pages, and on
 * whether the cores share a cache. So calls are timed, and a pair in this many goes the other way. */
enum { SINGLE_COPY_TRIAL_EVERY = 128, FIRST_SINGLE_COPY_TRIAL = 4 };

typedef struct {
    Waiter *waiter;
    int spun;
    double since;
} Wait;

/* The one place in C that waits. */
static inline bool wait_more(Wait *wait, int peer) {
    Waiter *waiter = wait->waiter;
    if (wait->spun < waiter->spins) {
        if (++wait->spun >= FIRST_POLL && wait->spun % SPINS_PER_POLL == 0) {
            waiter->let_others_run(waiter);
            waiter->poll(waiter);
        }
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
    waiter->poll(waiter);
    sched_yield();
    return true;
}

Verdict agree(Host *host, const Opening *opening, int64_t payload_bytes, Waiter *waiter) {
    uint64_t call = ++host->calls;
    Digest digest = opening->digest;
    Mailbox *own = mailbox_of(host, host->rank, call);
    if (opening->note_bytes) memcpy(own->note, opening->note, opening->note_bytes);
    own->note_bytes = opening->note_bytes;
    own->single_copy = host->single_copy;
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
    /* A rank that arrives later must not finish this call with what this one left behind. */
    if (verdict == GAVE_UP) atomic_store(&own->number, 0);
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

static bool send_segment(Host *host, const Step *step, const char *data, int64_t bytes, Waiter *waiter) {
    Location location;
    bool refers = data != host->scratch && (host->single_copy || bytes >= SHARED_ARRAYS_FROM_BYTES) &&
                  locate(host, data, bytes, host->single_copy, step->targets, step->target_count, &location);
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
            if (!send_segment(host, step, data, bytes, waiter)) return false;
            if (step->place != NOWHERE) work_apply(work, step, segment, NULL, NULL);
            return true;
        }
    } else if (step->target_count && step->place != NOWHERE) {
        data = work_contiguous(work, step, segment, OUTPUT, &bytes);
        /* An output that bypasses the cache is worth sending from only if it need not be copied. */
        if (data && work_streams(work) &&
            !locate(host, data, bytes, host->single_copy, step->targets, step->target_count, &(Location){0}))
            data = NULL;
    }
    if (step->target_count && !data) data = host->scratch;
    bytes = work_apply(work, step, segment, received, data == host->scratch ? data : NULL);

    for (int i = 0; i < step->source_count; i++) {
        int source = step->sources[i].rank;
        if (source != OWN_INPUT && !release(host, source, locations[i]))
            return fail_to_read(host, source, &wait);
    }
    return !data || send_segment(host, step, data, bytes, waiter);
}

static bool transfer(Host *host, const Work *work, Waiter *waiter) {
    const Schedule *schedule = work->schedule;
    int64_t longest = longest_chunk(work->layout);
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
    if (bytes && offset == offsetof(Mailbox, tiny_payload)) {
        /* Readers poll this line, and would take it away between one piece and the next. */
        char tiny[sizeof(((Mailbox *)0)->tiny_payload)];
        work_pack(work, tiny, false);
        memcpy(mailbox_of(host, host->rank, call)->tiny_payload, tiny, sizeof tiny);
    } else if (bytes) {
        bool streaming = begin_copy(&host->timer, bytes);
        work_pack(work, (char *)mailbox_of(host, host->rank, call) + offset, streaming);
        end_copy(&host->timer, bytes);
    }
    Verdict verdict = agree(host, opening, bytes, waiter);
    if (verdict != AGREED) return verdict;
    const char *payloads[host->ranks];
    for (int rank = 0; rank < host->ranks; rank++) payloads[rank] = (char *)mailbox_of(host, rank, call) + offset;
    work_fold(work, payloads);
    return AGREED;
}

static bool chooses_single_copy(CopyCosts *costs) {
    double two_copies = costs->seconds_per_byte[false], one = costs->seconds_per_byte[true];
    bool trial = (costs->copies++ - FIRST_SINGLE_COPY_TRIAL) % SINGLE_COPY_TRIAL_EVERY < 2;
    return (one && one < 0.9 * two_copies) != trial;
}

Verdict run_on_host(Host *host, const Opening *opening, const Work *work, Waiter *waiter) {
    if (work->schedule->folds) return fold(host, opening, work, waiter);
    waiter->let_others_run(waiter);
    int64_t bytes = larger(work->layout->sides[INPUT].bytes, work->layout->sides[OUTPUT].bytes);
    bool chooses = !host->rank && host->single_copy_from_bytes && bytes >= host->single_copy_from_bytes;
    CopyCosts *costs = chooses ? work->schedule->read_costs + __builtin_clzll(bytes) : NULL;
    host->single_copy = chooses && chooses_single_copy(costs);
    Verdict verdict = agree(host, opening, 0, waiter);
    if (verdict != AGREED) return verdict;

    host->single_copy = !host->single_copy_from_bytes || mailbox_of(host, 0, host->calls)->single_copy;
    host->transferring = true;
    rewind_buffer(host, bytes);
    double began = chooses ? now() : 0;
    if (!transfer(host, work, waiter)) {
        give_up(host);
        return GAVE_UP;
    }
    if (chooses) record_cost(costs, host->single_copy, (now() - began) / (double)bytes, 1.1);
    host->transferring = host->single_copy = false;
    return AGREED;
}
