#include "slots.h"

#include <sched.h>
#include <string.h>

typedef struct {
    Patience *patience;
    int spun;
    double since;
} Wait;

/* The one place that waits. */
static inline bool wait_more(Wait *wait, int64_t peer) {
    Patience *patience = wait->patience;
    if (wait->spun++ < patience->spins) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
        return true;
    }
    wait->spun = patience->spins;
    if (!wait->since) {
        patience->let_others_run(patience);
        wait->since = now();
    }
    if (now() - wait->since >= patience->alert_seconds)
        return patience->idle(patience, wait->since, peer);
    sched_yield();
    return true;
}

static int64_t round_up(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

void lay_out(Host *host, int64_t ride_bytes, int64_t segment_bytes) {
    host->mailbox_stride = sizeof(Mailbox) + PAYLOADS_PER_MAILBOX * round_up(ride_bytes, LINE_BYTES);
    host->slot_stride = sizeof(Slot) + round_up(segment_bytes, LINE_BYTES);
    host->share_bytes = round_up(2 * host->mailbox_stride + SLOT_COUNT * host->slot_stride, 4096);
}

/* Two mailboxes are enough. A rank can start call n + 2 only after all have started call n + 1,
 * and so have finished reading call n. */
static inline Mailbox *mailbox(const Host *host, int64_t rank, uint64_t call) {
    return (Mailbox *)(host->memory + rank * host->share_bytes + (call & 1) * host->mailbox_stride);
}

static inline Slot *slot_at(const Host *host, int64_t rank, unsigned index) {
    return (Slot *)(host->memory + rank * host->share_bytes + 2 * host->mailbox_stride +
                    index % SLOT_COUNT * host->slot_stride);
}

/* Where to put `bytes` on this turn. Lines that the reader has only just read are slow to write, so
 * using all the room in rotation halves the time of a 64 KiB call. Below 2 KiB it gains nothing. */
static inline int64_t rotated(uint64_t turn, int64_t bytes, int64_t room) {
    if (bytes < 2048) return 0;
    int64_t size = round_up(bytes, LINE_BYTES);
    return turn % (room / size) * size;
}

char *payloads_of(const Host *host, uint64_t call, int64_t payload_bytes) {
    Mailbox *first = mailbox(host, 0, call);
    if (payload_bytes <= (int64_t)sizeof first->tiny_payload) return first->tiny_payload;
    return first->payload + rotated(call / 2, payload_bytes, host->mailbox_stride - sizeof(Mailbox));
}

Verdict agree(Host *host, const char *digest, int64_t payload_bytes, Patience *patience) {
    static const char dissent[DIGEST_BYTES];
    uint64_t call = ++host->calls;
    Mailbox *own = mailbox(host, host->rank, call);
    memcpy(own->digest, digest, DIGEST_BYTES);
    atomic_store_explicit(&own->call, call, memory_order_release);
    host->messages += host->ranks - 1;
    host->sent_bytes += (host->ranks - 1) * (DIGEST_BYTES + payload_bytes);

    bool same = memcmp(digest, dissent, DIGEST_BYTES);
    Wait wait = {patience};
    for (int64_t rank = 0; rank < host->ranks; rank++) {
        if (rank == host->rank) continue;
        Mailbox *theirs = mailbox(host, rank, call);
        while (atomic_load_explicit(&theirs->call, memory_order_acquire) != call)
            if (!wait_more(&wait, rank)) return GAVE_UP;
        same &= !memcmp(theirs->digest, digest, DIGEST_BYTES);
    }
    return same ? AGREED : DISAGREED;
}

static inline uint64_t ticket(const Host *host, uint64_t earlier_segments, int64_t reader) {
    return (earlier_segments + 1) * host->ranks + reader;
}

Slot *free_slot(Host *host) {
    Slot *slot = slot_at(host, host->rank, host->next_slot);
    return atomic_load_explicit(&slot->ticket, memory_order_acquire) ? NULL : slot;
}

int64_t reader_of_next_slot(const Host *host) {
    Slot *slot = slot_at(host, host->rank, host->next_slot);
    return atomic_load_explicit(&slot->ticket, memory_order_relaxed) % host->ranks;
}

void send_slot(Host *host, Slot *slot, int64_t target, int64_t start, int64_t bytes) {
    slot->start = start;
    uint64_t next = ticket(host, host->peers[target].sent++, target);
    atomic_store_explicit(&slot->ticket, next, memory_order_release);
    host->next_slot++;
    host->messages++;
    host->sent_bytes += bytes;
}

Slot *arrived_slot(Host *host, int64_t source) {
    Peer *peer = host->peers + source;
    uint64_t expected = ticket(host, peer->received, host->rank);
    /* The source may have used slots for other readers in between. */
    for (unsigned skipped = 0; skipped < SLOT_COUNT; skipped++) {
        Slot *slot = slot_at(host, source, peer->next_slot + skipped);
        if (atomic_load_explicit(&slot->ticket, memory_order_acquire) == expected) {
            peer->next_slot += skipped;
            return slot;
        }
    }
    return NULL;
}

void release_slot(Host *host, Slot *slot, int64_t source) {
    host->peers[source].received++;
    host->peers[source].next_slot++;
    atomic_store_explicit(&slot->ticket, 0, memory_order_release);
}

/* A segment is reduced straight out of the neighbour's slot. What is sent on goes into this rank's
 * slot in one large copy, which claims whole cache lines without fetching them from the last
 * reader: up to 1.7 times faster than reducing into the slot. */
static bool move(Host *host, const Work *work, const Stage *stage, int64_t segment,
                 Patience *patience) {
    Slot *in = NULL, *out;
    Wait wait = {patience};
    while (stage->source != NOBODY && !(in = arrived_slot(host, stage->source)))
        if (!wait_more(&wait, stage->source)) return false;

    int64_t bytes = 0;
    bool sends = stage->target != NOBODY;
    bool rereadable = !in || (stage->flags & KEEP && !work_streams(work));
    char *outgoing = sends && rereadable ? work_unpacked(work, stage, segment, &bytes) : NULL;
    bool keeps_later = outgoing && !in; /* so that the neighbour need not wait for that */
    if (sends && !outgoing) outgoing = host->scratch;
    if (!keeps_later)
        bytes = work_apply(work, stage, segment, in ? in->data + in->start : NULL,
                           outgoing == host->scratch ? outgoing : NULL);
    if (in) release_slot(host, in, stage->source);
    if (!sends) return true;

    while (!(out = free_slot(host)))
        if (!wait_more(&wait, reader_of_next_slot(host))) return false;
    int64_t start = rotated(host->next_slot / SLOT_COUNT, bytes, host->slot_stride - sizeof(Slot));
    bool streaming = begin_handover(&host->handover, bytes);
    copy_bytes(out->data + start, outgoing, bytes, streaming);
    if (streaming) finish_streaming();
    end_handover(&host->handover, bytes);
    send_slot(host, out, stage->target, start, bytes);
    if (keeps_later && stage->flags & KEEP) work_apply(work, stage, segment, NULL, NULL);
    return true;
}

/* In the order of Schedule.moves. */
static bool walk(Host *host, const Work *work, Patience *patience) {
    const Schedule *schedule = work->schedule;
    int64_t most = 0;
    for (int64_t chunk = 0; chunk < schedule->chunk_count; chunk++)
        if (schedule->segments[chunk] > most) most = schedule->segments[chunk];
    for (int64_t first = 0; first < most; first += schedule->window)
        for (int64_t index = 0; index < schedule->stage_count; index++) {
            const Stage *stage = schedule->stages + index;
            for (int64_t segment = first;
                 segment < first + schedule->window && segment < schedule->segments[stage->chunk];
                 segment++)
                if (!move(host, work, stage, segment, patience)) return false;
        }
    return true;
}

/* Asking for all the lines at once saves a tenth of a 4 KiB call. Beyond that it gains nothing. */
static void prefetch_payloads(const Host *host, const char *payloads, int64_t bytes) {
    for (int64_t rank = 0; rank < host->ranks; rank++)
        for (int64_t at = 0; rank != host->rank && at < bytes && at < 4096; at += 64)
            __builtin_prefetch(payloads + rank * host->share_bytes + at);
}

Verdict run_on_host(Host *host, const char *digest, const Work *work, Patience *patience) {
    const Schedule *schedule = work->schedule;
    char *payloads = payloads_of(host, host->calls + 1, schedule->payload_bytes);
    if (schedule->fold_count) {
        bool streaming = begin_handover(&host->handover, schedule->payload_bytes);
        work_pack(work, payloads + host->rank * host->share_bytes, streaming);
        end_handover(&host->handover, schedule->payload_bytes);
    } else {
        patience->let_others_run(patience);
    }
    Verdict verdict = agree(host, digest, schedule->payload_bytes, patience);
    if (verdict != AGREED) return verdict;
    if (schedule->fold_count) {
        prefetch_payloads(host, payloads, schedule->payload_bytes);
        work_fold(work, payloads, host->share_bytes, 0);
        return AGREED;
    }
    host->transferring = true;
    if (!walk(host, work, patience)) return GAVE_UP;
    host->transferring = false;
    return AGREED;
}
