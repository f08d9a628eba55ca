/* SharedMemory: slots.c for Python. */
#pragma once

#include "native.h"
#include "slots.h"

typedef struct {
    PyObject_HEAD
    Host host;
    int spins;
    double alert_seconds;
    PyObject *idle, *label;
    Slot *reading;
} SharedObject;

extern PyType_Spec shared_spec;

/* `job` is a Job of _link/job.py. GAVE_UP comes with an exception. A background thread sleeps
 * sooner, to leave the core to the program's own work. */
Verdict run_job(SharedObject *self, PyObject *job, const Work *work, bool in_background);

PyObject *share_bytes(PyObject *module, PyObject *args);
