/* Schedule and Layout: a plan's two halves, read from Python's records into C's. */
#include "native.h"

PyTypeObject *schedule_type, *layout_type;

typedef struct {
    PyObject_HEAD
    Schedule schedule;
    CopyCosts read_costs[64];
} ScheduleObject;

typedef struct {
    PyObject_HEAD
    Layout layout;
    long long payload_bytes, longest_chunk;
} LayoutObject;

static bool read_step(Step *step, PyObject *fields) {
    PyObject *sources, *targets;
    if (!PyArg_ParseTuple(fields, "iippO!O!", &step->chunk, &step->place, &step->is_partial,
                          &step->is_complete, &PyTuple_Type, &sources, &PyTuple_Type, &targets))
        return false;
    step->source_count = (int)PyTuple_Size(sources), step->target_count = (int)PyTuple_Size(targets);
    Source *each = PyMem_Malloc(step->source_count * sizeof(Source) + step->target_count * sizeof(int));
    if (!(step->sources = each)) return PyErr_NoMemory();
    for (int i = 0; i < step->source_count; i++, each++) {
        if (!PyArg_ParseTuple(PyTuple_GetItem(sources, i), "ipp", &each->rank, &each->is_partial, &each->ends_sum))
            return false;
        step->reads_input |= each->rank == OWN_INPUT;
    }
    step->targets = (int *)each;
    for (int i = 0; i < step->target_count; i++) ((int *)each)[i] = (int)integer_at(targets, i);
    return !PyErr_Occurred();
}

static PyObject *schedule_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"steps", "walk", "window", "ranks", "segment_bytes", "folds", "sends_payload",
                            "unsent_chunk", NULL};
    PyObject *steps, *walk;
    Schedule read = {0};
    long long segment_bytes;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!O!iiLppi", names, &PyList_Type, &steps, &PyTuple_Type,
                                     &walk, &read.window, &read.ranks, &segment_bytes, &read.folds,
                                     &read.sends_payload, &read.unsent_chunk))
        return NULL;
    ScheduleObject *self = (ScheduleObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    Step *step = PyMem_Calloc(PyList_Size(steps) + 1, sizeof(Step));
    Move *move = PyMem_Calloc(PyTuple_Size(walk) + 1, sizeof(Move));
    read.segment_bytes = segment_bytes, read.steps = step, read.walk = move, read.read_costs = self->read_costs;
    bool fine = (step && move) || PyErr_NoMemory();
    while (fine && read.step_count < PyList_Size(steps))
        fine = read_step(step++, PyList_GetItem(steps, read.step_count++));
    for (; fine && read.move_count < PyTuple_Size(walk); move++)
        fine = PyArg_ParseTuple(PyTuple_GetItem(walk, read.move_count++), "ii", &move->step, &move->segment);
    self->schedule = read;
    if (!fine) Py_CLEAR(self);
    return (PyObject *)self;
}

static void schedule_dealloc(ScheduleObject *self) {
    for (int i = 0; i < self->schedule.step_count; i++) PyMem_Free((void *)self->schedule.steps[i].sources);
    PyMem_Free((void *)self->schedule.steps);
    PyMem_Free((void *)self->schedule.walk);
    free_object(self);
}

/* The fields of a tensor and of its parts, in _kernels/kernel.py and _algorithms/layout.py. */
enum { TENSOR_KERNEL, TENSOR_CUTS };
enum { KERNEL_TYPE, KERNEL_ITEMSIZE, KERNEL_ROOM };
enum { CUT_ROWS, CUT_LENGTHS, CUT_UNIT };

static PyObject *lengths_of(PyObject *tensor, Side side) {
    PyObject *cut = PyTuple_GetItem(tensor, TENSOR_CUTS + side);
    return cut ? PyTuple_GetItem(cut, CUT_LENGTHS) : NULL;
}

static bool read_tensor(const Layout *layout, Tensor *tensor, PyObject *fields, int64_t *starts) {
    PyObject *kernel = PyTuple_GetItem(fields, TENSOR_KERNEL);
    if (!kernel) return false;
    int64_t itemsize = integer_at(kernel, KERNEL_ITEMSIZE);
    bool as_bytes = layout->op == COPY;
    tensor->type = (int)integer_at(kernel, KERNEL_TYPE);
    tensor->itemsize = as_bytes ? 1 : itemsize;
    tensor->room = as_bytes ? 1 : integer_at(kernel, KERNEL_ROOM);
    for (Side side = INPUT; side < SIDES; side++) {
        PyObject *lengths = lengths_of(fields, side), *cut = PyTuple_GetItem(fields, TENSOR_CUTS + side);
        if (!lengths) return false;
        int64_t unit = integer_at(cut, CUT_UNIT) * (as_bytes ? itemsize : 1);
        tensor->cuts[side] = (Cut){integer_at(cut, CUT_ROWS), starts};
        *starts++ = 0;
        for (int64_t chunk = 0; chunk < layout->sides[side].chunks; chunk++, starts++)
            *starts = starts[-1] + integer_at(lengths, chunk) * unit;
    }
    return !PyErr_Occurred();
}

static PyObject *layout_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *tensors = PyTuple_GetItem(args, 0);
    Layout layout = {.count = tensors ? PyList_Size(tensors) : -1, .op = (int)integer_at(args, 1)};
    int64_t chunks = 0;
    for (Side side = INPUT; side < SIDES && !PyErr_Occurred(); side++) {
        PyObject *lengths = layout.count ? lengths_of(PyList_GetItem(tensors, 0), side) : NULL;
        chunks += layout.sides[side].chunks = lengths ? PyTuple_Size(lengths) : 1;
    }
    LayoutObject *self = PyErr_Occurred() ? NULL : (LayoutObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    int64_t count = layout.count, words = count * (2 * chunks + SIDES) + chunks;
    layout.tensors = self->layout.tensors = PyMem_Malloc(count * sizeof(Tensor) + words * sizeof(int64_t));
    bool fine = layout.tensors || PyErr_NoMemory();
    int64_t *next = fine ? (int64_t *)(layout.tensors + count) : NULL;
    for (int64_t i = 0; fine && i < count; i++, next += chunks + SIDES)
        fine = read_tensor(&layout, layout.tensors + i, PyList_GetItem(tensors, i), next);
    if (!fine) {
        Py_DECREF(self);
        return NULL;
    }
    layout.sides[INPUT].ends = next;
    layout.sides[OUTPUT].ends = next + count * layout.sides[INPUT].chunks;
    layout.payload_starts = next + count * chunks;
    fuse(&layout);
    self->layout = layout;
    self->payload_bytes = payload_bytes(&layout);
    self->longest_chunk = larger(layout.sides[INPUT].longest_chunk, layout.sides[OUTPUT].longest_chunk);
    return (PyObject *)self;
}

static void layout_dealloc(LayoutObject *self) {
    PyMem_Free(self->layout.tensors);
    free_object(self);
}

bool read_plan(PyObject *object, Plan *plan) {
    enum { SCHEDULE, LAYOUT, DIGEST, NOTE };
    static PyObject *compiled;
    if (!compiled && !(compiled = PyUnicode_InternFromString("compiled"))) return false;
    PyObject *note = PyTuple_GetItem(object, NOTE);
    PyObject *schedule = note ? PyObject_GetAttr(PyTuple_GetItem(object, SCHEDULE), compiled) : NULL;
    if (!schedule) return false;
    Py_DECREF(schedule); /* which Python's schedule keeps */
    PyObject *layout = PyTuple_GetItem(object, LAYOUT);
    if (Py_TYPE(schedule) != schedule_type || Py_TYPE(layout) != layout_type || !PyBytes_Check(note) ||
        PyBytes_Size(note) > NOTE_BYTES) {
        PyErr_SetString(PyExc_TypeError, "expected a compiled plan");
        return false;
    }
    Opening opening = {{integer_at(object, DIGEST)}, PyBytes_AsString(note), PyBytes_Size(note)};
    *plan = (Plan){object, note, &((ScheduleObject *)schedule)->schedule, &((LayoutObject *)layout)->layout, opening};
    return !PyErr_Occurred();
}

PyType_Spec schedule_spec = {
    "ringcoll._native.Schedule", sizeof(ScheduleObject), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, schedule_new}, {Py_tp_dealloc, schedule_dealloc}, {0}},
};

static PyMemberDef layout_members[] = {
    {"payload_bytes", T_LONGLONG, offsetof(LayoutObject, payload_bytes), READONLY},
    {"longest_chunk", T_LONGLONG, offsetof(LayoutObject, longest_chunk), READONLY},
    {0},
};

PyType_Spec layout_spec = {
    "ringcoll._native.Layout", sizeof(LayoutObject), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, layout_new}, {Py_tp_dealloc, layout_dealloc},
                    {Py_tp_members, layout_members}, {0}},
};
