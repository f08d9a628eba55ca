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

/* Each method's segments, unless they are the schedule's. A single copy from array to array is one
 * long copy, as MPI's is, but short enough to let signals through; or else in parts that stay in a
 * shared cache from the sender's read to the reader's. */
static const int64_t SEGMENT_BYTES[METHODS] = {
    [SHORT_SEGMENTS] = 32 << 10, [SINGLE_COPY] = 64 << 20, [SINGLE_COPY_STREAMED] = 1 << 20};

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
    own->proposal = host->proposal;
    host->proposal = (Proposal){0};
    own->digest = digest;
    atomic_store_explicit(&own->number, call, memory_order_release);
    host->messages += host->ranks - 1;
    host->sent_bytes += (host->ranks - 1) * (sizeof digest + payload_bytes);

    Verdict verdict = digest.call ? AGREED : DISAGREED;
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

/* The bytes of the step's message with this index. Null comes with errno. */
static const char *fetch(Host *host, const Work *work, const Step *step, int64_t segment, int index,
                         const Location *location) {
    int source = step->sources[index].rank;
    if (location->where != IN_SENDERS_MEMORY) return read_message(host, source, location, NULL);
    int64_t bytes;
    bool kept_as_it_is = step->source_count == 1 && step->place != NOWHERE;
    char *output = kept_as_it_is ? work_contiguous(work, step, segment, OUTPUT, &bytes) : NULL;
    if (output) return read_into_output(host, source, location, output) ? output : NULL;
    char *scratch = host->scratch + (index + 1) * (work->schedule->segment_bytes + LINE_BYTES);
    return read_message(host, source, location, scratch + location->address % 64);
}

static bool send_segment(Host *host, const Step *step, const char *data, int64_t bytes, Waiter *waiter) {
    Location location;
    bool refers = data != host->scratch && (reads_process(host->method) || bytes >= SHARED_ARRAYS_FROM_BYTES) &&
                  locate(host, data, bytes, reads_process(host->method), step->targets, step->target_count, &location);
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
        if (!(received[i] = fetch(host, work, step, segment, i, locations[i]))) return fail_to_read(host, source, &wait);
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
            !locate(host, data, bytes, reads_process(host->method), step->targets, step->target_count, &(Location){0}))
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

/* After an opening. A call takes as long as its slowest rank, which has only now said how long. */
static Freedom hear_proposals(Host *host) {
    Freedom freedom = MAY_LENGTHEN;
    double slowest = 0;
    for (int rank = 0; rank < host->ranks; rank++) {
        const Mailbox *mailbox = mailbox_of(host, rank, host->calls);
        freedom = smaller(freedom, mailbox->proposal.freedom);
        if (host->previous.timer && mailbox->seconds > slowest) slowest = mailbox->seconds;
    }
    if (host->previous.timer && freedom != KEEPS_SEGMENTS)
        record_method(host->previous.timer, host->previous.method, host->previous.bytes, slowest);
    return freedom;
}

static Schedule adapted(const Host *host, Schedule schedule, Method method, Freedom freedom) {
    schedule.stream_from_bytes = streams_output(method) ? 0 : INT64_MAX;
    if (host->keeps_segments) return schedule;
    if (method == SHORT_SEGMENTS && freedom >= MAY_SHORTEN)
        schedule.segment_bytes = smaller(schedule.segment_bytes, SEGMENT_BYTES[method]);
    if (reads_process(method) && freedom == MAY_LENGTHEN) schedule.segment_bytes = SEGMENT_BYTES[method];
    return schedule;
}

Verdict run_on_host(Host *host, const Opening *opening, const Work *work, Waiter *waiter) {
    if (work->schedule->folds) return fold(host, opening, work, waiter);
    waiter->let_others_run(waiter);
    const Layout *layout = work->layout;
    int64_t bytes = larger(layout->sides[INPUT].bytes, layout->sides[OUTPUT].bytes);
    bool chooses = !host->rank && bytes && has_rivals(host->methods, bytes);
    MethodTimer *timer = chooses ? work->schedule->timers + __builtin_clzll(bytes) : NULL;
    Method method = timer ? choose_method(timer, host->methods, bytes) : first_method(host->methods, bytes);
    /* Only then does no message pass through a buffer. */
    bool goes_from_array_to_array = layout->op == COPY && layout->is_flat;
    host->proposal = (Proposal){method, goes_from_array_to_array ? MAY_LENGTHEN : MAY_SHORTEN};
    mailbox_of(host, host->rank, host->calls + 1)->seconds = host->previous.seconds;
    Verdict verdict = agree(host, opening, 0, waiter);
    if (verdict != AGREED) return verdict;

    Freedom freedom = hear_proposals(host);
    if (freedom == KEEPS_SEGMENTS) method = first_method(host->methods, bytes), timer = NULL;
    else method = mailbox_of(host, 0, host->calls)->proposal.method;
    Schedule schedule = adapted(host, *work->schedule, method, freedom);
    Work adapted_work = {&schedule, layout, {work->arrays[INPUT], work->arrays[OUTPUT]}};
    host->method = method, host->transferring = true, host->calls_by_method[method]++;
    rewind_buffer(host, bytes);
    double began = now();
    if (!transfer(host, &adapted_work, waiter)) {
        give_up(host);
        return GAVE_UP;
    }
    host->previous = (__typeof__(host->previous)){timer, method, bytes, now() - began};
    host->transferring = false, host->method = TWO_COPIES;
    return AGREED;
}
