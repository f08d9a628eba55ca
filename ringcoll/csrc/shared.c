#include "shared.h"

#include <sys/mman.h>

enum { JOB_DIGEST, JOB_SCHEDULE, JOB_LABEL };

#define BACKGROUND_ALERT_SECONDS 0.0005

typedef struct {
    Patience patience;
    SharedObject *shared;
    PyThreadState *released;
} PythonPatience;

static void release_gil(Patience *patience) {
    PythonPatience *self = (PythonPatience *)patience;
    if (!self->released) self->released = PyEval_SaveThread();
}

/* Python sleeps, keeps the deadlines and runs signal handlers. */
static bool idle(Patience *patience, double since, int64_t peer) {
    PythonPatience *self = (PythonPatience *)patience;
    PyEval_RestoreThread(self->released);
    PyObject *result = PyObject_CallFunction(self->shared->idle, "dL", since, (long long)peer);
    Py_XDECREF(result);
    self->released = PyEval_SaveThread();
    return result;
}

static Verdict open_call(SharedObject *self, PyObject *digest, PyObject *label, const Work *work,
                         int64_t payload_bytes, bool in_background) {
    if (self->label != label) {
        Py_DECREF(self->label);
        self->label = Py_NewRef(label);
    }
    const char *bytes = PyBytes_AsString(digest);
    if (!bytes) return GAVE_UP;
    PythonPatience python = {{self->spins, self->alert_seconds, release_gil, idle}, self};
    if (in_background) python.patience.alert_seconds = BACKGROUND_ALERT_SECONDS;
    Verdict verdict = work ? run_on_host(&self->host, bytes, work, &python.patience)
                           : agree(&self->host, bytes, payload_bytes, &python.patience);
    if (python.released) PyEval_RestoreThread(python.released);
    return verdict;
}

Verdict run_job(SharedObject *self, PyObject *job, const Work *work, bool in_background) {
    PyObject *label = PyTuple_GetItem(job, JOB_LABEL);
    if (!label) return GAVE_UP;
    return open_call(self, PyTuple_GetItem(job, JOB_DIGEST), label, work, 0, in_background);
}

static PyObject *as_bool(Verdict verdict) {
    return verdict == GAVE_UP ? NULL : PyBool_FromLong(verdict == AGREED);
}

static PyObject *run(SharedObject *self, PyObject *args) {
    PyObject *job;
    WorkObject *bound;
    if (!PyArg_ParseTuple(args, "OO!", &job, work_type, &bound)) return NULL;
    return as_bool(run_job(self, job, &bound->work, false));
}

static PyObject *open_only(SharedObject *self, PyObject *args) {
    PyObject *digest, *label;
    long long payload_bytes;
    if (!PyArg_ParseTuple(args, "OOL", &digest, &label, &payload_bytes)) return NULL;
    return as_bool(open_call(self, digest, label, NULL, payload_bytes, false));
}

static PyObject *next_payloads(SharedObject *self, PyObject *size) {
    Host *host = &self->host;
    int64_t bytes = PyLong_AsLongLong(size);
    if (PyErr_Occurred()) return NULL;
    return PyMemoryView_FromMemory(payloads_of(host, host->calls + 1, bytes),
                                   (host->ranks - 1) * host->share_bytes + bytes, PyBUF_WRITE);
}

static PyObject *view_of(const Host *host, Slot *slot, int64_t start) {
    if (!slot) Py_RETURN_NONE;
    int64_t room = host->slot_stride - sizeof(Slot);
    return PyMemoryView_FromMemory(slot->data + start, room - start, PyBUF_WRITE);
}

static PyObject *try_receive(SharedObject *self, PyObject *source) {
    self->reading = arrived_slot(&self->host, PyLong_AsLongLong(source));
    return view_of(&self->host, self->reading, self->reading ? self->reading->start : 0);
}

static PyObject *release(SharedObject *self, PyObject *source) {
    release_slot(&self->host, self->reading, PyLong_AsLongLong(source));
    Py_RETURN_NONE;
}

static PyObject *try_reserve(SharedObject *self, PyObject *Py_UNUSED(ignored)) {
    return view_of(&self->host, free_slot(&self->host), 0);
}

static PyObject *slowest_reader(SharedObject *self, PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromLongLong(reader_of_next_slot(&self->host));
}

static PyObject *send_reserved(SharedObject *self, PyObject *args) {
    long long target, bytes;
    if (!PyArg_ParseTuple(args, "LL", &target, &bytes)) return NULL;
    send_slot(&self->host, free_slot(&self->host), target, 0, bytes);
    Py_RETURN_NONE;
}

static PyObject *activity(SharedObject *self, PyObject *Py_UNUSED(ignored)) {
    return Py_BuildValue("KON", (unsigned long long)self->host.calls, self->label,
                         PyBool_FromLong(self->host.transferring));
}

static PyObject *traffic(SharedObject *self, PyObject *Py_UNUSED(ignored)) {
    return Py_BuildValue("KK", (unsigned long long)self->host.messages,
                         (unsigned long long)self->host.sent_bytes);
}

static PyObject *unmap(SharedObject *self, PyObject *Py_UNUSED(ignored)) {
    if (self->host.memory) munmap(self->host.memory, self->host.ranks * self->host.share_bytes);
    free(self->host.scratch);
    self->host.memory = self->host.scratch = NULL;
    Py_CLEAR(self->idle);
    Py_RETURN_NONE;
}

PyObject *share_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    long long ride_bytes, segment_bytes;
    Host host;
    if (!PyArg_ParseTuple(args, "LL", &ride_bytes, &segment_bytes)) return NULL;
    lay_out(&host, ride_bytes, segment_bytes);
    return PyLong_FromLongLong(host.share_bytes);
}

static PyObject *shared_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int file, spins;
    long long rank, ranks, ride_bytes, segment_bytes;
    double alert_seconds;
    PyObject *on_idle;
    if (!PyArg_ParseTuple(args, "iLLLLidO", &file, &rank, &ranks, &ride_bytes, &segment_bytes,
                          &spins, &alert_seconds, &on_idle))
        return NULL;
    SharedObject *self = (SharedObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->spins = spins, self->alert_seconds = alert_seconds;
    self->idle = Py_NewRef(on_idle), self->label = Py_NewRef(Py_None);
    Host *host = &self->host;
    *host = (Host){.rank = rank, .ranks = ranks, .peers = PyMem_Calloc(ranks, sizeof(Peer))};
    lay_out(host, ride_bytes, segment_bytes);
    host->scratch = aligned_alloc(LINE_BYTES, host->slot_stride);
    /* Python's mmap would hold a file descriptor for as long as the ring lives. */
    void *memory = MAP_FAILED;
    if (host->peers && host->scratch)
        memory = mmap(NULL, ranks * host->share_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_DECREF(self);
        return NULL;
    }
    host->memory = memory;
    return (PyObject *)self;
}

static void shared_dealloc(SharedObject *self) {
    Py_DECREF(unmap(self, NULL));
    Py_DECREF(self->label);
    PyMem_Free(self->host.peers);
    free_object(self);
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)run, METH_VARARGS, NULL},
    {"open", (PyCFunction)open_only, METH_VARARGS, NULL},
    {"next_payloads", (PyCFunction)next_payloads, METH_O, NULL},
    {"try_receive", (PyCFunction)try_receive, METH_O, NULL},
    {"release", (PyCFunction)release, METH_O, NULL},
    {"try_reserve", (PyCFunction)try_reserve, METH_NOARGS, NULL},
    {"slowest_reader", (PyCFunction)slowest_reader, METH_NOARGS, NULL},
    {"send", (PyCFunction)send_reserved, METH_VARARGS, NULL},
    {"activity", (PyCFunction)activity, METH_NOARGS, NULL},
    {"traffic", (PyCFunction)traffic, METH_NOARGS, NULL},
    {"unmap", (PyCFunction)unmap, METH_NOARGS, NULL},
    {0},
};

PyType_Spec shared_spec = {
    "ringcoll._native.SharedMemory", sizeof(SharedObject), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, shared_new}, {Py_tp_dealloc, shared_dealloc},
                    {Py_tp_methods, methods}, {0}},
};
