/* Runs a whole call in shared memory, with C's kernels. It knows nothing of Python.
 *
 * _transport/transport.py does the same for every other call, and is easier to read.
 */
#pragma once

#include "host.h"
#include "work.h"

typedef struct Waiter {
    int spins;
    /* Called before polling, and before large work. */
    void (*let_others_run)(struct Waiter *);
    /* Lets the program's own messages move, until the wait is a long one. */
    void (*poll)(struct Waiter *);
    /* Called over and over in a long wait, which began at `since`. False gives up. */
    bool (*idle)(struct Waiter *, double since, int peer);
    /* Called with errno, just before giving up. */
    void (*cannot_read)(struct Waiter *, int peer, int error);
} Waiter;

typedef enum { GAVE_UP = -1, DISAGREED, AGREED } Verdict;

/* What a rank tells all the others first. A digest that starts with 0 agrees with nothing. */
typedef struct {
    Digest digest;
    const char *note;
    int64_t note_bytes;
} Opening;

/* Starts the next call, whose payload is in place. */
Verdict agree(Host *host, const Opening *opening, int64_t payload_bytes, Waiter *waiter);

Verdict run_on_host(Host *host, const Opening *opening, const Work *work, Waiter *waiter);
