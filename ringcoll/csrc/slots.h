/* The shared-memory link's protocol. It knows nothing of Python, so threads can test it.
 *
 * Each rank on a host owns one Share and is the only one to write data there. Data is published
 * by a release store and read after an acquire load, and a slot is handed back the same way.
 */
#pragma once

#include <stdatomic.h>

#include "handover.h"
#include "work.h"

enum { DIGEST_BYTES = 16 };

/* Two cache lines: x86 fetches lines in pairs, and some ARM lines are this long. */
enum { LINE_BYTES = 128 };

/* With fewer than two windows, every rank could end up waiting for a free slot. */
enum { SLOT_COUNT = 4 };

/* A mailbox has room for this many of the largest payloads: see `rotated`. */
enum { PAYLOADS_PER_MAILBOX = 16 };

/* A tiny payload shares the line that readers poll, and so arrives in one transfer. */
typedef struct {
    _Atomic uint64_t call;
    _Alignas(16) char digest[DIGEST_BYTES];
    char tiny_payload[32];
    _Alignas(LINE_BYTES) char payload[];
} Mailbox;

typedef struct {
    _Atomic uint64_t ticket; /* 0 when free; else names the reader, and counts its segments */
    int64_t start; /* where in `data` the segment lies */
    _Alignas(LINE_BYTES) char data[];
} Slot;

typedef struct {
    uint64_t sent, received;
    unsigned next_slot; /* where its next segment most likely is */
} Peer;

typedef struct {
    char *memory;
    int64_t mailbox_stride, slot_stride, share_bytes;
    int64_t rank, ranks; /* on this host */
    Peer *peers;
    char *scratch; /* private, one segment long */
    uint64_t calls, messages, sent_bytes;
    unsigned next_slot;
    bool transferring;
    Handover handover;
} Host;

typedef struct Patience {
    int spins;
    double alert_seconds;
    /* Called when spinning is over, and before large work. */
    void (*let_others_run)(struct Patience *);
    /* Called over and over once `alert_seconds` have passed. False gives up. */
    bool (*idle)(struct Patience *, double since, int64_t peer);
} Patience;

typedef enum { GAVE_UP = -1, DISAGREED, AGREED } Verdict;

void lay_out(Host *host, int64_t ride_bytes, int64_t segment_bytes);

/* Where rank 0's payload lies in the given call. The other ranks' follow, a share apart. */
char *payloads_of(const Host *host, uint64_t call, int64_t payload_bytes);

/* Opens the next call, whose payload is in place. A digest of zeros agrees with nothing. */
Verdict agree(Host *host, const char *digest, int64_t payload_bytes, Patience *patience);

/* These four never wait. The first two return null if they would have to. */
Slot *free_slot(Host *host);
Slot *arrived_slot(Host *host, int64_t source);
void send_slot(Host *host, Slot *slot, int64_t target, int64_t start, int64_t bytes);
void release_slot(Host *host, Slot *slot, int64_t source);
int64_t reader_of_next_slot(const Host *host);

/* A whole call, on a ring whose ranks are all on this host. */
Verdict run_on_host(Host *host, const char *digest, const Work *work, Patience *patience);
