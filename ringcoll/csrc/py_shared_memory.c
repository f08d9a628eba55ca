/* SharedMemory: host.c and run.c for Python. */
#include "native.h"

#include <errno.h>
#include <unistd.h>

typedef struct {
    SharedArray array; /* first, so that the host's list is a list of these */
    PyObject *mapping;
    bool dropped;
} HeldArray;

/* MPI_Iprobe, which the extension does not link to. A communicator is an int in MPICH and a pointer
 * in Open MPI, and either is passed in one register. */
typedef int Iprobe(int source, int tag, uintptr_t comm, int *found, void *status);

/* The probe of _transport/mpi/progress.py, or zeros where there is no MPI. */
typedef struct {
    unsigned long long function, comm;
    int source, tag;
} Probe;

typedef struct {
    PyObject_HEAD
    Host host;
    Probe probe;
    int spins;
    pid_t owner; /* a forked child sees the same memory, and must not speak for the rank */
    bool running, has_dropped;
    PyObject *mapping, *idle, *cannot_read;
} SharedObject;

typedef struct {
    Waiter waiter;
    SharedObject *shared;
    PyThreadState *released;
} PythonWaiter;

static void release_gil(Waiter *waiter) {
    PythonWaiter *self = (PythonWaiter *)waiter;
    if (!self->released) self->released = PyEval_SaveThread();
}

static void take_gil(PythonWaiter *self) {
    if (self->released) PyEval_RestoreThread(self->released);
    self->released = NULL;
}

/* Without the GIL, which a background call could wait milliseconds for. */
static void poll_mpi(Waiter *waiter) {
    const Probe *probe = &((PythonWaiter *)waiter)->shared->probe;
    int found;
    int64_t status[16];
    if (probe->function) ((Iprobe *)(uintptr_t)probe->function)(probe->source, probe->tag, probe->comm, &found, status);
}

static bool idle(Waiter *waiter, double since, int peer) {
    PythonWaiter *self = (PythonWaiter *)waiter;
    take_gil(self);
    PyObject *result = PyObject_CallFunction(self->shared->idle, "di", since, peer);
    Py_XDECREF(result);
    release_gil(waiter);
    return result;
}

static void cannot_read(Waiter *waiter, int peer, int error) {
    PythonWaiter *self = (PythonWaiter *)waiter;
    take_gil(self);
    Py_XDECREF(PyObject_CallFunction(self->shared->cannot_read, "ii", peer, error));
}

static PythonWaiter waiter_of(SharedObject *self) {
    return (PythonWaiter){{self->spins, release_gil, poll_mpi, idle, cannot_read}, self};
}

/* Between calls only: inside one, the other ranks rely on what this rank has mapped. */
static void unmap_dropped_arrays(SharedObject *self) {
    self->has_dropped = false;
    for (SharedArray **link = &self->host.arrays; *link;) {
        HeldArray *held = (HeldArray *)*link;
        if (!held->dropped) {
            link = &held->array.next;
            continue;
        }
        *link = held->array.next;
        if (getpid() == self->owner) atomic_store((_Atomic char *)held->array.memory + self->host.rank, false);
        Py_DECREF(held->mapping);
        PyMem_Free(held);
    }
}

static void end_call(SharedObject *self) {
    self->running = false;
    if (self->has_dropped) unmap_dropped_arrays(self);
}

static bool is_open(SharedObject *self) {
    if (!self->host.memory) PyErr_SetString(PyExc_ValueError, "the shared memory is closed");
    return self->host.memory;
}

Verdict run_in_shared_memory(PyObject *memory, const Opening *opening, const Work *work) {
    SharedObject *self = (SharedObject *)memory;
    if (!is_open(self)) return GAVE_UP;
    PythonWaiter python = waiter_of(self);
    self->running = true;
    Verdict verdict = work ? run_on_host(&self->host, opening, work, &python.waiter) : agree(&self->host, opening, 0, &python.waiter);
    take_gil(&python);
    end_call(self);
    return verdict;
}

static PyObject *as_bool(Verdict verdict) {
    return verdict == GAVE_UP ? NULL : PyBool_FromLong(verdict == AGREED);
}

const Host *host_of(PyObject *memory) { return &((SharedObject *)memory)->host; }

/* From the first two of three arguments: a digest and a note. */
static bool read_opening(Opening *opening, PyObject *const *args, Py_ssize_t given) {
    int64_t digest_bytes = 0;
    const char *digest = has_arguments(given, 3) ? memory_of(args[0], &digest_bytes) : NULL;
    if (!digest || !(opening->note = memory_of(args[1], &opening->note_bytes))) return false;
    if (digest_bytes != sizeof(Digest) || opening->note_bytes > NOTE_BYTES)
        return PyErr_Format(PyExc_ValueError, "the digest or the note has the wrong size");
    memcpy(&opening->digest, digest, sizeof(Digest));
    return true;
}

static PyObject *run(PyObject *self, PyObject *const *args, Py_ssize_t given) {
    Opening opening;
    const Work *work = read_opening(&opening, args, given) ? work_of(args[2]) : NULL;
    return work ? as_bool(run_in_shared_memory(self, &opening, work)) : NULL;
}

static PyObject *open_call(SharedObject *self, PyObject *const *args, Py_ssize_t given) {
    Opening opening;
    int64_t payload = read_opening(&opening, args, given) && is_open(self) ? PyLong_AsLongLong(args[2]) : -1;
    if (payload < 0) return NULL;
    PythonWaiter python = waiter_of(self);
    Verdict verdict = agree(&self->host, &opening, payload, &python.waiter);
    take_gil(&python);
    return as_bool(verdict);
}

static PyObject *next_payload_start(SharedObject *self, PyObject *size) {
    Host *host = &self->host;
    int64_t bytes = PyLong_AsLongLong(size), call = host->calls + 1;
    if (PyErr_Occurred() || !is_open(self)) return NULL;
    return PyLong_FromLongLong((char *)mailbox_of(host, 0, call) - host->memory + payload_offset(host, call, bytes));
}

static PyObject *notes(SharedObject *self, PyObject *Py_UNUSED(ignored)) {
    PyObject *all = is_open(self) ? PyList_New(self->host.ranks) : NULL;
    for (int rank = 0; all && rank < self->host.ranks; rank++) {
        const Mailbox *mailbox = mailbox_of(&self->host, rank, self->host.calls);
        PyObject *note = PyBytes_FromStringAndSize(mailbox->note, mailbox->note_bytes);
        if (!note || PyList_SetItem(all, rank, note) < 0) Py_CLEAR(all);
    }
    return all;
}

static PyObject *tags(SharedObject *self, PyObject *Py_UNUSED(ignored)) {
    PyObject *all = is_open(self) ? PyList_New(self->host.ranks) : NULL;
    for (int rank = 0; all && rank < self->host.ranks; rank++) {
        PyObject *tag = PyLong_FromLongLong(mailbox_of(&self->host, rank, self->host.calls)->digest.tag);
        if (!tag || PyList_SetItem(all, rank, tag) < 0) Py_CLEAR(all);
    }
    return all;
}

static PyObject *try_send(SharedObject *self, PyObject *args) {
    PyObject *memory, *ranks;
    int64_t bytes;
    if (!PyArg_ParseTuple(args, "OO!", &memory, &PyTuple_Type, &ranks) || !is_open(self)) return NULL;
    int count = (int)PyTuple_Size(ranks), targets[count + 1];
    for (int i = 0; i < count; i++) targets[i] = (int)integer_at(ranks, i);
    const char *data = memory_of(memory, &bytes);
    if (!data || PyErr_Occurred()) return NULL;
    int blocker = try_send_copy(&self->host, data, bytes, targets, count);
    return blocker == READY ? Py_NewRef(Py_None) : PyLong_FromLong(blocker);
}

static PyObject *try_receive_from(SharedObject *self, PyObject *args) {
    int source;
    long long landing_offset;
    if (!PyArg_ParseTuple(args, "iL", &source, &landing_offset) || !is_open(self)) return NULL;
    const Location *location = try_receive(&self->host, source);
    if (!location || (location->where != IN_BUFFER && has_given_up(&self->host, source))) Py_RETURN_NONE;
    const char *data = read_message(&self->host, source, location, self->host.scratch + landing_offset);
    if (data) return PyMemoryView_FromMemory((char *)data, location->bytes, PyBUF_READ);
    if (has_given_up(&self->host, source)) Py_RETURN_NONE;
    return PyObject_CallFunction(self->cannot_read, "ii", source, errno);
}

static PyObject *try_release(SharedObject *self, PyObject *rank) {
    int source = (int)PyLong_AsLong(rank);
    const Location *location = !PyErr_Occurred() && is_open(self) ? try_receive(&self->host, source) : NULL;
    return PyErr_Occurred() ? NULL : PyBool_FromLong(location && release(&self->host, source, location));
}

static PyObject *set_running(SharedObject *self, PyObject *running) {
    if (running == Py_True) self->running = true;
    else end_call(self);
    Py_RETURN_NONE;
}

static PyObject *set_pids(SharedObject *self, PyObject *pids) {
    for (int rank = 0; rank < self->host.ranks; rank++) self->host.peers[rank].pid = (int)integer_at(pids, rank);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *calls_with(SharedObject *self, PyObject *method) {
    unsigned long index = PyLong_AsUnsignedLong(method);
    return PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(self->host.calls_by_method[index % METHODS]);
}

static PyObject *add_array(SharedObject *self, PyObject *args) {
    PyObject *mapping;
    long long number;
    if (!PyArg_ParseTuple(args, "LO!", &number, mapping_type, &mapping) || !is_open(self)) return NULL;
    HeldArray *held = PyMem_Malloc(sizeof(HeldArray));
    if (!held) return PyErr_NoMemory();
    *held = (HeldArray){{self->host.arrays, number}, Py_NewRef(mapping)};
    held->array.memory = memory_of(mapping, &held->array.bytes);
    self->host.arrays = &held->array;
    atomic_store((_Atomic char *)held->array.memory + self->host.rank, true);
    Py_RETURN_NONE;
}

/* None drops them all. */
static PyObject *drop_array(SharedObject *self, PyObject *number) {
    for (SharedArray *array = self->host.arrays; array; array = array->next)
        if (number == Py_None || array->number == PyLong_AsLongLong(number))
            self->has_dropped = ((HeldArray *)array)->dropped = true;
    if (!self->running) end_call(self);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *close_memory(SharedObject *self, PyObject *Py_UNUSED(ignored)) {
    self->running = false;
    Py_XDECREF(drop_array(self, Py_None));
    free(self->host.scratch);
    self->host.memory = self->host.scratch = NULL;
    Py_CLEAR(self->mapping);
    Py_CLEAR(self->idle);
    Py_CLEAR(self->cannot_read);
    Py_RETURN_NONE;
}

PyObject *share_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    long long fold_bytes, buffer_bytes, segment_bytes;
    Host host;
    if (!PyArg_ParseTuple(args, "iLLL", &host.ranks, &fold_bytes, &buffer_bytes, &segment_bytes)) return NULL;
    size_shares(&host, fold_bytes, buffer_bytes, segment_bytes);
    return PyLong_FromLongLong(host.share_bytes);
}

static PyObject *shared_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"mapping", "rank", "ranks", "fold_bytes", "buffer_bytes", "segment_bytes",
                            "spins", "probe", "idle", "cannot_read", NULL};
    int rank, ranks, spins;
    Probe probe;
    long long fold_bytes, buffer_bytes, segment_bytes;
    PyObject *mapping, *on_idle, *on_cannot_read;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!iiLLLi(KKii)OO", names, mapping_type, &mapping, &rank, &ranks,
                                     &fold_bytes, &buffer_bytes, &segment_bytes, &spins, &probe.function, &probe.comm,
                                     &probe.source, &probe.tag, &on_idle, &on_cannot_read))
        return NULL;
    SharedObject *self = (SharedObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->spins = spins, self->probe = probe, self->owner = getpid(), self->mapping = Py_NewRef(mapping);
    self->idle = Py_NewRef(on_idle), self->cannot_read = Py_NewRef(on_cannot_read);
    Host *host = &self->host;
    *host = (Host){memory_of(mapping, NULL), .rank = rank, .ranks = ranks, .methods = 1 << TWO_COPIES};
    size_shares(host, fold_bytes, buffer_bytes, segment_bytes);
    host->peers = PyMem_Calloc(ranks, sizeof(Peer));
    host->scratch = aligned_alloc(LINE_BYTES, host->buffer_bytes);
    if (host->peers && host->scratch) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void shared_dealloc(SharedObject *self) {
    Py_DECREF(close_memory(self, NULL));
    PyMem_Free(self->host.peers);
    free_object(self);
}

static PyMethodDef methods[] = {
    FASTCALL("run", run),
    FASTCALL("open", open_call),
    METHOD("next_payload_start", next_payload_start, METH_O),
    METHOD("notes", notes, METH_NOARGS),
    METHOD("tags", tags, METH_NOARGS),
    METHOD("try_send", try_send, METH_VARARGS),
    METHOD("try_receive", try_receive_from, METH_VARARGS),
    METHOD("try_release", try_release, METH_O),
    METHOD("set_running", set_running, METH_O),
    METHOD("set_pids", set_pids, METH_O),
    METHOD("calls_with", calls_with, METH_O),
    METHOD("add_array", add_array, METH_VARARGS),
    METHOD("drop_array", drop_array, METH_O),
    METHOD("close", close_memory, METH_NOARGS),
    {0},
};

#define FIELD(name, type) {#name, type, offsetof(SharedObject, host.name), READONLY}

static PyMemberDef members[] = {
    FIELD(calls, T_ULONGLONG), FIELD(messages, T_ULONGLONG), FIELD(sent_bytes, T_ULONGLONG),
    FIELD(share_bytes, T_LONGLONG), FIELD(waited_seconds, T_DOUBLE),
    FIELD(transferring, T_BOOL), {"mapping", T_OBJECT, offsetof(SharedObject, mapping), READONLY},
    {"methods", T_UINT, offsetof(SharedObject, host.methods)},
    {"keeps_segments", T_BOOL, offsetof(SharedObject, host.keeps_segments)}, {0},
};

PyType_Spec shared_memory_spec = {
    "ringcoll._native.SharedMemory", sizeof(SharedObject), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, shared_new}, {Py_tp_dealloc, shared_dealloc}, {Py_tp_methods, methods},
                    {Py_tp_members, members}, {0}},
};
