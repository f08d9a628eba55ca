/* The way in for mpi4py's buffer collectives, on exact arrays whose blocks lie side by side.
 *
 * mpi4py/_collectives.py is the twin. It takes all other calls, and words every error.
 */
#include "native.h"

typedef enum { BARRIER, ALLREDUCE, REDUCE_SCATTER_BLOCK, REDUCE_SCATTER, ALLGATHER, ALLGATHERV, ALLTOALL, ALLTOALLV, KINDS } Kind;
typedef enum { ASK_PYTHON, DECLINE, CARRY } Choice;
typedef PyObject *FastCall(PyObject *, PyObject *const *, Py_ssize_t, PyObject *);

/* As mpi4py/_methods.py hands them over. They are kept for good. */
static struct { PyObject *function, *declining, *twin, *by_mpi, *parameters, *options; } methods[KINDS];
static PyObject *in_place, *datatypes, *ops, *sum, *counting, *nothing;
static PyTypeObject *datatype_type, *op_type;
static PyObject *attachment_name, *place_name, *call_name, *handle_name;

/* One of a call's two buffers. All its references are borrowed. */
typedef struct {
    PyArrayObject *array;
    PyArray_Descr *dtype;
    PyObject *counts, *displacements;
    int64_t itemsize, start, length; /* the last two count elements */
} Message;

/* What the ring is given. It owns all but the op. */
typedef struct {
    PyObject *x, *out, *op, *sizes, *arriving;
    int rank, ranks;
} Transfer;

static PyObject *entry_for(PyObject *table, PyObject *object) {
    PyObject *handle = PyObject_GetAttr(object, handle_name), *entry = handle ? PyDict_GetItem(table, handle) : NULL;
    Py_XDECREF(handle);
    return entry;
}

static bool is_sequence(PyObject *value) { return PyList_CheckExact(value) || PyTuple_CheckExact(value); }

static Choice read_message_spec(Message *self, PyObject *spec, bool is_vector, bool is_written) {
    *self = (Message){.counts = Py_None, .displacements = Py_None};
    if (is_sequence(spec)) {
        Py_ssize_t items = Py_SIZE(spec);
        PyObject *last = items < 2 || items > 4 ? NULL : member_of(spec, items - 1);
        bool is_typed = last && Py_TYPE(last) == datatype_type;
        if (!is_typed && items != 2) return ASK_PYTHON;
        PyObject *entry = is_typed ? entry_for(datatypes, last) : NULL;
        if (is_typed && !entry) return DECLINE;
        if (entry) self->dtype = (PyArray_Descr *)PyTuple_GetItem(entry, 0), self->itemsize = integer_at(entry, 1);
        if (items - is_typed > 1) self->counts = member_of(spec, 1);
        if (items == 4) self->displacements = member_of(spec, 2);
        else if (PyTuple_CheckExact(self->counts) || (!is_vector && PyList_CheckExact(self->counts))) {
            if (Py_SIZE(self->counts) != 2) return ASK_PYTHON;
            self->displacements = member_of(self->counts, 1), self->counts = member_of(self->counts, 0);
        }
        spec = member_of(spec, 0);
    }
    PyArrayObject *array = self->array = (PyArrayObject *)spec;
    if (!PyArray_CheckExact(spec) || !PyArray_ISONESEGMENT(array) || !PyArray_ISNUMBER(array) || !PyArray_ISNOTSWAPPED(array) ||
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

static int64_t count_at(PyObject *counts, int rank, int ranks) {
    bool is_plain = is_sequence(counts) || (PyArray_CheckExact(counts) && PyArray_NDIM((PyArrayObject *)counts) == 1);
    PyObject *item = is_plain && PyObject_Size(counts) == ranks ? PySequence_GetItem(counts, rank) : NULL;
    int64_t count = item ? count_of(item) : -1;
    Py_XDECREF(item);
    return count;
}

static int64_t bytes_in(PyArrayObject *array) {
    int64_t bytes = PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) bytes *= PyArray_DIM(array, axis);
    return bytes;
}

static bool fits(const Message *self) {
    return self->start >= 0 && self->length >= 0 && (self->start + self->length) * self->itemsize <= bytes_in(self->array);
}

static bool measure_blocks(Message *self, int blocks) {
    self->start = self->displacements == Py_None ? 0 : count_of(self->displacements);
    if (self->counts != Py_None) return self->length = blocks * count_of(self->counts), fits(self);
    int64_t bytes = bytes_in(self->array) - self->start * self->itemsize;
    self->length = bytes / self->itemsize;
    return self->length * self->itemsize == bytes && (blocks == 1 || !(self->length % blocks)) && fits(self);
}

/* It makes `lengths`: each rank's count times `unit`. */
static bool measure(Message *self, bool is_vector, int64_t unit, int ranks, PyObject **lengths) {
    if (!(is_vector || measure_blocks(self, ranks)) || !(*lengths = PyArray_SimpleNew(1, &(npy_intp){ranks}, NPY_INT64))) return false;
    for (int rank = 0; rank < ranks; rank++) {
        int64_t count = is_vector ? count_at(self->counts, rank, ranks) : self->length / ranks;
        if (count < 0) return false;
        ((int64_t *)array_data(*lengths))[rank] = count * unit;
        if (is_vector && count && self->displacements != Py_None) {
            int64_t start = count_at(self->displacements, rank, ranks);
            if (!self->length) self->start = start;
            if (start != self->start + self->length) return false;
        }
        if (is_vector) self->length += count;
    }
    return fits(self);
}

static PyObject *view_of(PyArrayObject *array, int type, int64_t offset, npy_intp length) {
    if (PyArray_TYPE(array) == type && PyArray_NDIM(array) == 1 && PyArray_DIM(array, 0) == length) return Py_NewRef((PyObject *)array);
    PyObject *view = PyArray_NewFromDescr(&PyArray_Type, PyArray_DescrFromType(type), 1, &length, NULL, PyArray_BYTES(array) + offset,
                                          PyArray_FLAGS(array) & NPY_ARRAY_WRITEABLE, NULL);
    if (view && PyArray_SetBaseObject((PyArrayObject *)view, Py_NewRef((PyObject *)array)) < 0) Py_CLEAR(view);
    return view;
}

static PyObject *elements_of(const Message *self) {
    return view_of(self->array, self->dtype->type_num, self->start * self->itemsize, self->length);
}

static PyObject *bytes_of(const Message *self) {
    return view_of(self->array, NPY_UINT8, self->start * self->itemsize, self->length * self->itemsize);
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
        Message cut = {input->array, .counts = counts ? counts : Py_None, .displacements = Py_None};
        if (!measure(&cut, true, 1, self->ranks, &self->sizes) || cut.length != input->length ||
            (send && receive->length != ((int64_t *)array_data(self->sizes))[self->rank]))
            return ASK_PYTHON;
    } else if (kind != REDUCE_SCATTER && send && send->length != blocks * receive->length) {
        return ASK_PYTHON;
    }
    self->x = elements_of(input);
    self->out = send ? elements_of(receive) : Py_XNewRef(kind == ALLREDUCE ? self->x : Py_None);
    return CARRY;
}

static Choice read_exchange(Transfer *self, Kind kind, Message *send, Message *receive) {
    bool is_vector = kind == ALLGATHERV || kind == ALLTOALLV, gathers = kind < ALLTOALL;
    if (!measure(receive, is_vector, receive->itemsize, self->ranks, &self->arriving) || !(self->out = bytes_of(receive)))
        return ASK_PYTHON;
    if (send) {
        if (!(gathers ? measure_blocks(send, 1) : measure(send, is_vector, send->itemsize, self->ranks, &self->sizes))) return ASK_PYTHON;
        self->x = bytes_of(send);
    } else if (gathers) {
        int64_t offset = 0, *lengths = array_data(self->arriving);
        for (int rank = 0; rank < self->rank; rank++) offset += lengths[rank];
        self->x = view_of((PyArrayObject *)self->out, NPY_UINT8, offset, lengths[self->rank]);
    } else {
        self->x = PyArray_NewCopy((PyArrayObject *)self->out, NPY_CORDER), self->sizes = Py_NewRef(self->arriving);
    }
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
    Message messages[2], *send = given[0] == in_place ? NULL : messages, *receive = messages + 1;
    Choice choice = read_message_spec(receive, given[1], kind == ALLGATHERV || kind == ALLTOALLV, true);
    if (choice == CARRY && send) choice = read_message_spec(send, given[0], kind == ALLTOALLV, false);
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
    PyObject *first = self->op ? self->op : self->arriving;
    PyObject *result = on_ring(call, methods[kind].function, self->x, self->out, methods[kind].options, first, self->sizes);
    if (!result || result == Py_NotImplemented) return result;
    /* A reduce-scatter in place leaves its result at the start of the buffer. */
    if (kind != BARRIER && self->out == Py_None) memcpy(array_data(self->x), array_data(result), bytes_in((PyArrayObject *)result));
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

static PyObject *carry(Kind kind, PyObject *comm, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    PyObject *attachment = PyObject_GetAttr(comm, attachment_name), *given[4] = {0}, *result = NULL;
    PyObject *call = attachment ? PyObject_GetAttr(attachment, call_name) : NULL;
    Transfer transfer = {0};
    bool is_plain = call && PyCFunction_Check(call) && sort_arguments(given, methods[kind].parameters, args, count, keywords);
    Choice choice = is_plain ? read_call(&transfer, kind, comm, given) : ASK_PYTHON;
    if (PyErr_Occurred()) PyErr_Clear(), choice = ASK_PYTHON;
    if (choice == CARRY) result = run_transfer(&transfer, kind, call);
    if (choice == DECLINE && (result = on_ring(call, methods[kind].declining, nothing, Py_None, NULL, NULL, NULL)))
        replace(&result, Py_NewRef(Py_NotImplemented));
    Py_XDECREF(transfer.x), Py_XDECREF(transfer.out), Py_XDECREF(transfer.sizes), Py_XDECREF(transfer.arriving);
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
    if (!PyArg_ParseTuple(Py_NewRef(args), "(OOOOOOOO)(UUUU)O!", &in_place, &datatype_type, &datatypes, &op_type, &ops, &sum, &counting,
                          &nothing, &attachment_name, &place_name, &call_name, &handle_name, &PyDict_Type, &rows) ||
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
