/* Messages between the ranks of one host, through memory that they share. It knows nothing of
 * Python, so threads can test it. Ranks are numbered within the host.
 *
 * Each rank owns one share of the memory: two mailboxes for openings, a lane for each reader, and a
 * buffer. Data is published by a release store and read after an acquire load.
 */
#pragma once

#include <stdatomic.h>
#include <stddef.h>

#include "layout.h"
#include "methods.h"
#include "streaming.h"

/* Two cache lines: x86 fetches lines in pairs, and some ARM lines are this long. */
enum { LINE_BYTES = 128 };

/* As in _transport/limits.py and _algorithms/simulator.py. */
enum { NOTE_BYTES = 512, MESSAGES_PER_PAIR = 8 };

typedef struct {
    uint64_t call, tag;
} Digest;

/* How far a rank can depart from its schedule's segments. Python's walk cannot. */
typedef enum { KEEPS_SEGMENTS, MAY_SHORTEN, MAY_LENGTHEN } Freedom;

typedef struct {
    uint8_t method; /* rank 0's holds for all */
    uint8_t freedom;
} Proposal;

/* A tiny payload shares the line that readers poll, and so arrives in one transfer. */
typedef struct {
    _Atomic uint64_t number;
    int32_t note_bytes;
    Proposal proposal;
    Digest digest;
    char tiny_payload[32];
    double seconds; /* that this rank's previous transfer took */
    _Alignas(LINE_BYTES) char note[NOTE_BYTES];
    char payloads[];
} Mailbox;

/* Where a message's bytes are. Above 0, it is the number of a shared array. */
enum { IN_BUFFER = 0, IN_SENDERS_MEMORY = -1 };

typedef struct {
    int64_t where;
    uint64_t address; /* from the start of the buffer or the shared array, if it is in one */
    int64_t bytes;
} Location;

typedef struct {
    struct {
        _Alignas(64) _Atomic uint64_t number;
        Location location;
    } messages[MESSAGES_PER_PAIR];
    _Alignas(LINE_BYTES) _Atomic uint64_t released; /* the only word that the reader writes */
} Lane;

typedef struct {
    uint64_t sent, known_released, received, last_reference;
    uint64_t positions[MESSAGES_PER_PAIR]; /* of the unreleased messages, in the buffer */
    int pid;
} Peer;

/* Memory from rc.empty. It starts with a flag for each rank, which is set while that rank maps it. */
typedef struct SharedArray {
    struct SharedArray *next;
    int64_t number, bytes;
    char *memory;
} SharedArray;

typedef struct {
    char *memory;
    int64_t mailbox_bytes, buffer_bytes, share_bytes;
    int rank, ranks;
    Peer *peers;
    SharedArray *arrays;
    char *scratch; /* private, and as large as the buffer */
    uint64_t written, free_until; /* positions in the buffer, which count on past its end */
    unsigned methods;             /* a bit for each that the settings and the system allow */
    bool keeps_segments;          /* the user has set their size */
    Proposal proposal;            /* for the next opening */
    struct {
        MethodTimer *timer; /* on rank 0, until it has heard how long the others took */
        Method method;
        int64_t bytes;
        double seconds;
    } previous;
    uint64_t calls, messages, sent_bytes, calls_by_method[METHODS];
    double waited_seconds;
    bool transferring;
    Method method; /* of the transfer under way */
    CopyTimer timer;
} Host;

void size_shares(Host *host, int64_t fold_bytes, int64_t buffer_bytes, int64_t segment_bytes);

static inline Mailbox *mailbox_of(const Host *host, int rank, uint64_t call) {
    /* Two are enough. A rank can start call n + 2 only after all have started call n + 1, and so
     * have finished reading call n. */
    return (Mailbox *)(host->memory + rank * host->share_bytes + (call & 1) * host->mailbox_bytes);
}

/* Within a mailbox. All ranks of a call give the same `bytes`. */
int64_t payload_offset(const Host *host, uint64_t call, int64_t bytes);

/* For the start of a call of this size, when every earlier message has been released. */
void rewind_buffer(Host *host, int64_t bytes);

/* None of the rest waits. Those that would have to return the rank to wait for, or else READY. */
enum { READY = -1 };

int try_send_copy(Host *host, const char *data, int64_t bytes, const int *targets, int count);
/* The memory must stay as it is until `references_released`. */
int try_send_reference(Host *host, Location location, const int *targets, int count);
int references_released(Host *host);
/* Whether the targets can read this memory where it is. Ask only while they are inside the call. */
bool locate(const Host *host, const char *data, int64_t bytes, bool may_read_process,
            const int *targets, int count, Location *location);

/* The source's next message, or null. */
const Location *try_receive(Host *host, int source);
/* Its bytes. Those in the sender's own memory are copied to `landing`. Null, with errno, if not. */
const char *read_message(const Host *host, int source, const Location *location, char *landing);
/* For a message in the sender's own memory. False comes with errno. */
bool read_into_output(const Host *host, int source, const Location *location, char *output);
/* False if the sender has given up, and so may have changed what was read. */
bool release(Host *host, int source, const Location *location);

/* This rank no longer keeps the memory that its messages refer to as it is. */
void give_up(Host *host);
bool has_given_up(const Host *host, int rank);

bool read_process(int pid, uint64_t address, char *landing, int64_t bytes);
