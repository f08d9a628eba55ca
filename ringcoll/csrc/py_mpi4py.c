/* The way in for mpi4py's buffer collectives, on numbers in the host's memory.
 *
 * mpi4py/_collectives.py is the twin. It takes all other calls, and words every error.
 */
#include "native.h"

typedef enum { BARRIER, ALLREDUCE, REDUCE_SCATTER_BLOCK, REDUCE_SCATTER, ALLGATHER, ALLGATHERV, ALLTOALL, ALLTOALLV, KINDS } Kind;
typedef enum { ASK_PYTHON, DECLINE, CARRY, FAIL } Choice;
typedef PyObject *FastCall(PyObject *, PyObject *const *, Py_ssize_t, PyObject *);

/* As mpi4py/_methods.py hands them over. They are kept for good. */
static struct { PyObject *function, *declining, *twin, *by_mpi, *parameters, *options; } methods[KINDS];
static PyObject *in_place, *datatypes, *ops, *sum, *counting, *nothing;
static PyTypeObject *datatype_type, *op_type, *hidden_type; /* the last may hold a device's address */
static PyObject *attachment_name, *place_name, *call_name, *handle_name;

/* One of a call's two buffers. It owns the array, and the two that have a number for each rank. */
typedef struct {
    PyArrayObject *array;
    PyArray_Descr *dtype;
    PyObject *counts, *displacements;
    int64_t itemsize, start, length; /* the last two count elements */
    PyObject *sizes, *offsets;       /* in bytes. The second is null if the blocks lie side by side. */
} Message;

/* What the ring is given. It owns all but the op. */
typedef struct {
    Message send, receive;
    PyObject *x, *out, *op, *sizes;
    int rank, ranks;
} Transfer;

static PyObject *entry_for(PyObject *table, PyObject *object) {
    PyObject *handle = PyObject_GetAttr(object, handle_name), *entry = handle ? PyDict_GetItem(table, handle) : NULL;
    Py_XDECREF(handle);
    return entry;
}

static bool is_sequence(PyObject *value) { return PyList_CheckExact(value) || PyTuple_CheckExact(value); }

static bool is_in_place(PyObject *spec) {
    return spec == Py_None || (is_sequence(spec) && Py_SIZE(spec) > 1 ? member_of(spec, 0) : spec) == in_place;
}

static PyArrayObject *array_of(PyObject *buffer) {
    if (PyArray_Check(buffer)) return (PyArrayObject *)Py_NewRef(buffer);
    bool is_on_host = PyObject_CheckBuffer(buffer) && !PyObject_TypeCheck(buffer, hidden_type);
    PyObject *view = is_on_host ? PyMemoryView_FromObject(buffer) : NULL;
    if (view) replace(&view, PyArray_FROM_O(view));
    return (PyArrayObject *)view;
}

static Choice read_spec(Message *self, PyObject *spec, bool is_vector, bool is_written) {
    self->counts = self->displacements = Py_None;
    if (is_sequence(spec)) {
        Py_ssize_t items = Py_SIZE(spec);
        PyObject *last = items < 2 || items > 4 ? Py_None : member_of(spec, items - 1);
        bool is_code = PyUnicode_CheckExact(last), is_typed = is_code || Py_TYPE(last) == datatype_type;
        if (!is_typed && items != 2) return ASK_PYTHON;
        PyObject *entry = is_code ? PyDict_GetItem(datatypes, last) : is_typed ? entry_for(datatypes, last) : NULL;
        if (is_typed && !entry) return is_code ? ASK_PYTHON : DECLINE;
        if (entry) self->dtype = (PyArray_Descr *)PyTuple_GetItem(entry, 0), self->itemsize = integer_at(entry, 1);
        if (items - is_typed > 1) self->counts = member_of(spec, 1);
        if (items == 4) self->displacements = member_of(spec, 2);
        else if (PyTuple_CheckExact(self->counts) || (!is_vector && PyList_CheckExact(self->counts))) {
            if (Py_SIZE(self->counts) != 2) return ASK_PYTHON;
            self->displacements = member_of(self->counts, 1), self->counts = member_of(self->counts, 0);
        }
        spec = member_of(spec, 0);
    }
    PyArrayObject *array = self->array = array_of(spec);
    if (!array || !PyArray_ISONESEGMENT(array) || !PyArray_ISNUMBER(array) || !PyArray_ISNOTSWAPPED(array) ||
        (is_written && !PyArray_ISWRITEABLE(array)))
        return ASK_PYTHON;
    if (!self->dtype) self->dtype = PyArray_DESCR(array), self->itemsize = PyArray_ITEMSIZE(array);
    return CARRY;
}

/* -1 for anything but an integer, or for one so large that sums of them could overflow. */
static int64_t count_of(PyObject *value) {
    int overflow;
    int64_t count = PyLong_CheckExact(value) || PyArray_IsScalar(value, Integer) ? PyLong_AsLongLongAndOverflow(value, &overflow) : -1;
    return count < (int64_t)1 << 40 ? count : -1;
}

/* Of a sequence with one for each rank. */
static int64_t count_at(PyObject *counts, int rank, int ranks) {
    bool is_plain = is_sequence(counts) || PyRange_Check(counts) || PyArray_CheckExact(counts);
    PyObject *item = is_plain && PyObject_Size(counts) == ranks ? PySequence_GetItem(counts, rank) : NULL;
    int64_t count = item ? count_of(item) : -1;
    Py_XDECREF(item);
    return count;
}

static int64_t *new_lengths(PyObject **lengths, int ranks) {
    return (*lengths = PyArray_SimpleNew(1, &(npy_intp){ranks}, NPY_INT64)) ? array_data(*lengths) : NULL;
}

static int64_t bytes_in(PyArrayObject *array) {
    int64_t bytes = PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) bytes *= PyArray_DIM(array, axis);
    return bytes;
}

static bool holds(const Message *self, int64_t start, int64_t length) {
    return start >= 0 && length >= 0 && (start + length) * self->itemsize <= bytes_in(self->array);
}

static bool measure_blocks(Message *self, int blocks) {
    self->start = self->displacements == Py_None ? 0 : count_of(self->displacements);
    if (self->counts != Py_None) return holds(self, self->start, self->length = blocks * count_of(self->counts));
    int64_t bytes = bytes_in(self->array) - self->start * self->itemsize;
    self->length = bytes / self->itemsize;
    bool divides = self->length * self->itemsize == bytes && (blocks == 1 || !(self->length % blocks));
    return divides && holds(self, self->start, self->length);
}

static bool measure_vector(Message *self, int64_t *sizes, int ranks) {
    PyObject *counts = self->counts, *starts = self->displacements;
    int64_t room = bytes_in(self->array) / self->itemsize, each = count_of(counts), stride = count_of(starts), offsets[ranks];
    if (counts == Py_None && room * self->itemsize != bytes_in(self->array)) return false;
    bool has_gaps = false;
    for (int rank = 0; rank < ranks; rank++) {
        int64_t count = counts == Py_None ? room / ranks + (rank < room % ranks) : each >= 0 ? each : count_at(counts, rank, ranks);
        int64_t start = starts == Py_None ? self->length : stride >= 0 ? rank * stride : count_at(starts, rank, ranks);
        if (!holds(self, start, count)) return false;
        if (!self->length) self->start = start;
        has_gaps |= count && start != self->start + self->length;
        sizes[rank] = count * self->itemsize, offsets[rank] = start * self->itemsize, self->length += count;
    }
    return !has_gaps || (new_lengths(&self->offsets, ranks) && memcpy(array_data(self->offsets), offsets, sizeof offsets));
}

/* For a buffer with a block for each rank. */
static bool measure(Message *self, bool is_vector, int ranks) {
    int64_t *sizes = new_lengths(&self->sizes, ranks);
    if (!sizes || !(is_vector ? measure_vector(self, sizes, ranks) : measure_blocks(self, ranks))) return false;
    for (int rank = 0; !is_vector && rank < ranks; rank++) sizes[rank] = self->length / ranks * self->itemsize;
    return true;
}

/* Between the blocks of a buffer with gaps, and the same side by side. */
static void copy_blocks(const Message *self, PyObject *joined, bool joins, int ranks) {
    const int64_t *sizes = array_data(self->sizes), *offsets = array_data(self->offsets);
    char *next = array_data(joined), *data = PyArray_BYTES(self->array);
    for (int rank = 0; rank < ranks; next += sizes[rank++])
        memcpy(joins ? next : data + offsets[rank], joins ? data + offsets[rank] : next, sizes[rank]);
}

static PyObject *view_of(PyArrayObject *array, int type, int64_t offset, npy_intp length) {
    if (PyArray_CheckExact(array) && PyArray_TYPE(array) == type && PyArray_NDIM(array) == 1 && PyArray_DIM(array, 0) == length)
        return Py_NewRef((PyObject *)array);
    PyObject *view = PyArray_NewFromDescr(&PyArray_Type, PyArray_DescrFromType(type), 1, &length, NULL, PyArray_BYTES(array) + offset,
                                          PyArray_FLAGS(array) & NPY_ARRAY_WRITEABLE, NULL);
    if (view && PyArray_SetBaseObject((PyArrayObject *)view, Py_NewRef((PyObject *)array)) < 0) Py_CLEAR(view);
    return view;
}

static PyObject *elements_of(const Message *self) {
    return view_of(self->array, self->dtype->type_num, self->start * self->itemsize, self->length);
}

/* A copy, if the buffer has gaps. */
static PyObject *bytes_of(const Message *self, int ranks) {
    npy_intp bytes = self->length * self->itemsize;
    if (!self->offsets) return view_of(self->array, NPY_UINT8, self->start * self->itemsize, bytes);
    PyObject *joined = PyArray_SimpleNew(1, &bytes, NPY_UINT8);
    if (joined) copy_blocks(self, joined, true, ranks);
    return joined;
}

/* With no `send`, the call is in place. */
static Choice read_reduction(Transfer *self, Kind kind, Message *send, Message *receive, PyObject *counts, PyObject *op) {
    if (op && Py_TYPE(op) != op_type) return ASK_PYTHON;
    PyObject *entry = op ? entry_for(ops, op) : sum;
    if (!entry || !(integer_at(entry, 1) >> receive->dtype->type_num & 1)) return DECLINE;
    self->op = PyTuple_GetItem(entry, 0);
    Message *input = send ? send : receive;
    int blocks = kind == REDUCE_SCATTER_BLOCK ? self->ranks : 1;
    if (input->dtype->type_num != receive->dtype->type_num || !measure_blocks(input, blocks) || (send && !measure_blocks(receive, 1)))
        return ASK_PYTHON;
    if (kind == REDUCE_SCATTER && (counts || !send)) {
        int64_t *sizes = counts ? new_lengths(&self->sizes, self->ranks) : NULL, rest = input->length;
        for (int rank = 0; sizes && rank < self->ranks; rest -= sizes[rank++])
            if ((sizes[rank] = count_at(counts, rank, self->ranks)) < 0) return ASK_PYTHON;
        if (!sizes || rest || (send && receive->length != sizes[self->rank])) return ASK_PYTHON;
    } else if (kind != REDUCE_SCATTER && send && send->length != blocks * receive->length) {
        return ASK_PYTHON;
    }
    self->x = elements_of(input);
    self->out = send ? elements_of(receive) : Py_XNewRef(kind == ALLREDUCE ? self->x : Py_None);
    return CARRY;
}

static Choice read_exchange(Transfer *self, Kind kind, Message *send, Message *receive) {
    bool is_vector = kind == ALLGATHERV || kind == ALLTOALLV, gathers = kind < ALLTOALL;
    if (!measure(receive, is_vector, self->ranks)) return ASK_PYTHON;
    if (send && !(gathers ? measure_blocks(send, 1) : measure(send, is_vector, self->ranks))) return ASK_PYTHON;
    self->out = receive->offsets ? Py_NewRef(Py_None) : bytes_of(receive, self->ranks);
    self->sizes = Py_XNewRef((send ? send : receive)->sizes);
    if (send || !gathers) {
        self->x = bytes_of(send ? send : receive, self->ranks);
        /* An all-to-all would write blocks that it has not yet sent. */
        if (self->x && !send && !receive->offsets) replace(&self->x, PyArray_NewCopy((PyArrayObject *)self->x, NPY_CORDER));
        return CARRY;
    }
    int64_t offset = receive->start * receive->itemsize, *sizes = array_data(receive->sizes);
    for (int rank = 0; rank < self->rank; rank++) offset += sizes[rank];
    if (receive->offsets) offset = ((int64_t *)array_data(receive->offsets))[self->rank];
    self->x = view_of(receive->array, NPY_UINT8, offset, sizes[self->rank]);
    return CARRY;
}

static Choice read_call(Transfer *self, Kind kind, PyObject *comm, PyObject *const *given) {
    if (kind == BARRIER) return self->x = Py_NewRef(nothing), self->out = Py_NewRef(Py_None), CARRY;
    if (!given[0] || !given[1]) return ASK_PYTHON;
    if (kind != ALLREDUCE) {
        PyObject *place = PyObject_GetAttr(comm, place_name);
        if (!place) return ASK_PYTHON;
        self->rank = integer_at(place, 0), self->ranks = integer_at(place, 1);
        Py_DECREF(place);
    }
    Message *send = is_in_place(given[0]) ? NULL : &self->send, *receive = &self->receive;
    if (!send && kind == REDUCE_SCATTER_BLOCK && is_sequence(given[0])) return DECLINE;
    Choice choice = read_spec(receive, given[1], kind == ALLGATHERV || kind == ALLTOALLV, true);
    if (choice == CARRY && send) choice = read_spec(send, given[0], kind == ALLTOALLV, false);
    if (choice != CARRY) return choice;
    if (kind >= ALLGATHER) return read_exchange(self, kind, send, receive);
    PyObject *counts = kind == REDUCE_SCATTER && given[2] != Py_None ? given[2] : NULL;
    return read_reduction(self, kind, send, receive, counts, given[kind == REDUCE_SCATTER ? 3 : 2]);
}

/* `call` is a Dispatcher's. The options' names are the method's own. */
static PyObject *on_ring(PyObject *call, PyObject *function, PyObject *x, PyObject *out, PyObject *names, PyObject *first, PyObject *second) {
    PyObject *args[] = {function, x, out, Py_None, first, second};
    return ((FastCall *)(void (*)(void))PyCFunction_GetFunction(call))(PyCFunction_GetSelf(call), args, POSITIONAL, names);
}

/* NotImplemented, on all ranks, if the call is MPI's after all. */
static PyObject *run_transfer(Transfer *self, Kind kind, PyObject *call) {
    if (kind == REDUCE_SCATTER && !self->sizes) {
        PyObject *own = PyLong_FromLongLong(PyArray_DIM((PyArrayObject *)self->out, 0));
        self->sizes = own ? on_ring(call, counting, own, Py_None, NULL, NULL, NULL) : NULL;
        Py_XDECREF(own);
        if (!self->sizes || self->sizes == Py_NotImplemented) return Py_XNewRef(self->sizes);
    }
    PyObject *first = self->op ? self->op : self->receive.sizes;
    PyObject *result = on_ring(call, methods[kind].function, self->x, self->out, methods[kind].options, first, self->sizes);
    if (!result || result == Py_NotImplemented) return result;
    if (self->receive.offsets) copy_blocks(&self->receive, result, false, self->ranks);
    /* A reduce-scatter in place leaves its result at the start of the buffer. */
    if (self->op && self->out == Py_None) memcpy(array_data(self->x), array_data(result), bytes_in((PyArrayObject *)result));
    Py_DECREF(result);
    Py_RETURN_NONE;
}

/* Each parameter's argument, or null. */
static bool sort_arguments(PyObject **given, PyObject *parameters, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    if (count > Py_SIZE(parameters)) return false;
    for (Py_ssize_t i = 0; i < count; i++) given[i] = args[i];
    for (Py_ssize_t i = 0; keywords && i < Py_SIZE(keywords); i++) {
        Py_ssize_t at = count;
        while (at < Py_SIZE(parameters) && PyTuple_GetItem(parameters, at) != PyTuple_GetItem(keywords, i)) at++;
        if (at == Py_SIZE(parameters)) return false;
        given[at] = args[count + i];
    }
    return true;
}

static PyObject *forward(PyObject *function, PyObject *comm, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    PyObject *positional = PyTuple_New(count + 1), *named = keywords ? PyDict_New() : NULL;
    for (Py_ssize_t i = 0; positional && i <= count; i++) PyTuple_SetItem(positional, i, Py_NewRef(i ? args[i - 1] : comm));
    for (Py_ssize_t i = 0; named && i < Py_SIZE(keywords); i++)
        if (PyDict_SetItem(named, PyTuple_GetItem(keywords, i), args[count + i]) < 0) Py_CLEAR(named);
    PyObject *result = positional && (named || !keywords) ? PyObject_Call(function, positional, named) : NULL;
    Py_XDECREF(positional), Py_XDECREF(named);
    return result;
}

static void release_message(Message *self) {
    Py_XDECREF((PyObject *)self->array), Py_XDECREF(self->sizes), Py_XDECREF(self->offsets);
}

static PyObject *carry(Kind kind, PyObject *comm, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    PyObject *attachment = PyObject_GetAttr(comm, attachment_name), *given[4] = {0}, *result = NULL;
    PyObject *call = attachment ? PyObject_GetAttr(attachment, call_name) : NULL;
    Transfer transfer = {0};
    bool is_plain = call && PyCFunction_Check(call) && sort_arguments(given, methods[kind].parameters, args, count, keywords);
    Choice choice = is_plain ? read_call(&transfer, kind, comm, given) : ASK_PYTHON;
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear(), choice = ASK_PYTHON; /* to meet it again */
    else if (PyErr_Occurred()) choice = FAIL;
    if (choice == CARRY) result = run_transfer(&transfer, kind, call);
    if (choice == DECLINE && (result = on_ring(call, methods[kind].declining, nothing, Py_None, NULL, NULL, NULL)))
        replace(&result, Py_NewRef(Py_NotImplemented));
    release_message(&transfer.send), release_message(&transfer.receive);
    Py_XDECREF(transfer.x), Py_XDECREF(transfer.out), Py_XDECREF(transfer.sizes);
    Py_XDECREF(call), Py_XDECREF(attachment);
    if (choice != ASK_PYTHON && result != Py_NotImplemented) return result;
    Py_XDECREF(result);
    return forward(choice == ASK_PYTHON ? methods[kind].twin : methods[kind].by_mpi, comm, args, count, keywords);
}

#define EACH_METHOD(action)                                                                                            \
    action(Barrier, BARRIER) action(Allreduce, ALLREDUCE) action(Reduce_scatter_block, REDUCE_SCATTER_BLOCK)           \
    action(Reduce_scatter, REDUCE_SCATTER) action(Allgather, ALLGATHER) action(Allgatherv, ALLGATHERV)                 \
    action(Alltoall, ALLTOALL) action(Alltoallv, ALLTOALLV)
#define DEFINE(name, kind)                                                                               \
    static PyObject *name(PyObject *comm, PyObject *const *args, Py_ssize_t count, PyObject *keywords) { \
        return carry(kind, comm, args, count, keywords);                                                 \
    }
#define LIST(name, kind) [kind] = METHOD(#name, name, METH_FASTCALL | METH_KEYWORDS),

EACH_METHOD(DEFINE)
static PyMethodDef definitions[] = {EACH_METHOD(LIST)};

/* Given a row for each method's name, it gives each name a method that any class can have. */
PyObject *mpi4py_methods(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *rows, *made;
    if (!PyArg_ParseTuple(Py_NewRef(args), "(OOOOOOOOO)(UUUU)O!", &in_place, &hidden_type, &datatype_type, &datatypes, &op_type,
                          &ops, &sum, &counting, &nothing, &attachment_name, &place_name, &call_name, &handle_name,
                          &PyDict_Type, &rows) ||
        !(made = PyDict_New()))
        return NULL;
    for (Kind kind = 0; made && kind < KINDS; kind++) {
        PyObject *row = PyDict_GetItemString(rows, definitions[kind].ml_name), *method = NULL;
        if (PyArg_ParseTuple(row ? row : nothing, "OOOOO!O!s", &methods[kind].function, &methods[kind].declining, &methods[kind].twin,
                             &methods[kind].by_mpi, &PyTuple_Type, &methods[kind].parameters, &PyTuple_Type, &methods[kind].options,
                             &definitions[kind].ml_doc))
            method = PyDescr_NewMethod(&PyBaseObject_Type, definitions + kind);
        if (!method || PyDict_SetItemString(made, definitions[kind].ml_name, method) < 0) Py_CLEAR(made);
        Py_XDECREF(method);
    }
    return made;
}
