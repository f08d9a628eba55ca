/* Work: work.c as the protocol in _kernels/work.py describes it. */
#include "native.h"

PyTypeObject *work_type;

/* Below this, letting go of the GIL and getting it back would be a large part of the time. */
enum { RELEASE_GIL_FROM_BYTES = 64 << 10 };

WorkObject *new_work(const Plan *plan, uint64_t name, PyObject *arrays) {
    WorkObject *self = arrays ? (WorkObject *)PyType_GenericAlloc(work_type, 0) : NULL;
    if (!self) {
        Py_XDECREF(arrays);
        return NULL;
    }
    int64_t count = plan->layout->count;
    char **pointers = PyMem_Malloc((2 * count + 1) * sizeof(char *));
    self->plan = Py_NewRef(plan->object), self->arrays = arrays;
    if (!pointers) {
        Py_DECREF(self);
        return (WorkObject *)PyErr_NoMemory();
    }
    self->opening = plan->opening;
    self->opening.digest.name = name;
    self->work = (Work){plan->schedule, plan->layout, {pointers, pointers + count}};
    return self;
}

static bool point_at(Work *work, Side side, PyObject *arrays) {
    for (int64_t i = 0; i < work->layout->count; i++) {
        PyObject *array = PyList_GetItem(arrays, i);
        if (!array) return false;
        if (array != Py_None && !(PyArray_Check(array) && PyArray_ISCARRAY_RO((PyArrayObject *)array))) {
            PyErr_SetString(PyExc_TypeError, "expected contiguous, aligned, native-endian arrays");
            return false;
        }
        work->arrays[side][i] = array == Py_None ? NULL : array_data(array);
    }
    return true;
}

PyObject *bind_work(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    enum { PLAN, INPUTS, OUTPUTS, NAME, ARGUMENTS };
    Plan plan;
    if (!has_arguments(given, ARGUMENTS) || !read_plan(args[PLAN], &plan)) return NULL;
    uint64_t name = PyLong_AsLongLong(args[NAME]);
    WorkObject *self = new_work(&plan, name, PyTuple_Pack(2, args[INPUTS], args[OUTPUTS]));
    if (self && !(point_at(&self->work, INPUT, args[INPUTS]) && point_at(&self->work, OUTPUT, args[OUTPUTS])))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void work_dealloc(WorkObject *self) {
    PyMem_Free(self->work.arrays[INPUT]);
    Py_XDECREF(self->plan);
    Py_XDECREF(self->arrays);
    free_object(self);
}

static PyObject *digest(WorkObject *self, void *Py_UNUSED(closure)) {
    return PyBytes_FromStringAndSize((char *)&self->opening.digest, sizeof(Digest));
}

static PyObject *pack(WorkObject *self, PyObject *memory) {
    const Layout *layout = self->work.layout;
    char *payload = memory_of(memory, NULL);
    if (!payload) return NULL;
    if (!self->work.schedule->sends_payload) return PyLong_FromLong(0);
    work_pack(&self->work, payload, false);
    return PyLong_FromLongLong(layout->payload_starts[layout->sides[INPUT].chunks]);
}

static PyObject *fold(WorkObject *self, PyObject *const *args, Py_ssize_t given) {
    const char *payloads[self->work.schedule->ranks];
    char *memory = has_arguments(given, 2) ? memory_of(args[0], NULL) : NULL;
    for (int rank = 0; memory && rank < self->work.schedule->ranks; rank++) {
        PyObject *start = PyList_GetItem(args[1], rank);
        if (!start) return NULL;
        payloads[rank] = memory + PyLong_AsLongLong(start);
    }
    if (PyErr_Occurred()) return NULL;
    work_fold(&self->work, payloads);
    Py_RETURN_NONE;
}

static PyObject *segments(WorkObject *self, PyObject *Py_UNUSED(ignored)) {
    const Schedule *schedule = self->work.schedule;
    PyObject *counts = PyList_New(schedule->step_count);
    for (int i = 0; counts && i < schedule->step_count; i++) {
        PyObject *count = PyLong_FromLongLong(segments_of(&self->work, schedule->steps + i));
        if (!count || PyList_SetItem(counts, i, count) < 0) Py_CLEAR(counts);
    }
    return counts;
}

static const Step *parse_move(const Work *work, PyObject *const *args, int64_t *segment) {
    int64_t index = PyLong_AsLongLong(args[0]);
    *segment = PyLong_AsLongLong(args[1]);
    if (PyErr_Occurred()) return NULL;
    if (index >= 0 && index < work->schedule->step_count && *segment >= 0 &&
        *segment < segments_of(work, work->schedule->steps + index))
        return work->schedule->steps + index;
    PyErr_SetString(PyExc_IndexError, "no such step or segment");
    return NULL;
}

static PyObject *apply(WorkObject *self, PyObject *const *args, Py_ssize_t given) {
    int64_t segment;
    const Step *step = has_arguments(given, 4) ? parse_move(&self->work, args, &segment) : NULL;
    if (!step) return NULL;
    const char *received[step->source_count];
    for (int i = 0, next = 0; i < step->source_count; i++) {
        if (step->sources[i].rank == OWN_INPUT) continue;
        PyObject *message = PyList_GetItem(args[2], next++);
        if (!message || !(received[i] = memory_of(message, NULL))) return NULL;
    }
    char *outgoing = memory_of(args[3], NULL);
    if (PyErr_Occurred()) return NULL;
    const Fusion *sides = self->work.layout->sides;
    bool large = larger(sides[INPUT].longest_chunk, sides[OUTPUT].longest_chunk) >= RELEASE_GIL_FROM_BYTES;
    PyThreadState *state = large ? PyEval_SaveThread() : NULL;
    int64_t filled = work_apply(&self->work, step, segment, received, outgoing);
    if (state) PyEval_RestoreThread(state);
    return PyLong_FromLongLong(filled);
}

static PyObject *contiguous(WorkObject *self, PyObject *const *args, Py_ssize_t given) {
    int64_t segment, bytes;
    const Step *step = has_arguments(given, 2) ? parse_move(&self->work, args, &segment) : NULL;
    if (!step) return NULL;
    Side side = step->reads_input && step->source_count == 1 ? INPUT : OUTPUT;
    char *start = side == INPUT || step->place != NOWHERE
                      ? work_contiguous(&self->work, step, segment, side, &bytes) : NULL;
    return start ? PyMemoryView_FromMemory(start, bytes, PyBUF_READ) : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    METHOD("pack", pack, METH_O), METHOD("segments", segments, METH_NOARGS),
    FASTCALL("fold", fold), FASTCALL("apply", apply), FASTCALL("contiguous", contiguous), {0},
};

static PyMemberDef members[] = {{"plan", T_OBJECT, offsetof(WorkObject, plan), READONLY}, {0}};
static PyGetSetDef properties[] = {{"digest", (getter)digest}, {0}};

PyType_Spec work_spec = {
    "ringcoll._native.Work", sizeof(WorkObject), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){{Py_tp_dealloc, work_dealloc}, {Py_tp_methods, methods}, {Py_tp_members, members},
                    {Py_tp_getset, properties}, {0}},
};
