/* Program and Work: work.c as the protocols of _kernels/__init__.py describe it. */
#include "native.h"

PyTypeObject *program_type, *work_type;

#define ROWS(array, Row) (PyArray_NBYTES((PyArrayObject *)(array)) / (Py_ssize_t)sizeof(Row))

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *packings, *types, *regions, *segments, *stages, *folds, *order;
    PyTypeObject *array = &PyArray_Type;
    long long segment_bytes, payload_bytes, window;
    int op;
    if (!PyArg_ParseTuple(args, "O!O!O!O!O!O!O!LLLi", array, &packings, array, &types, array,
                          &regions, array, &segments, array, &stages, array, &folds, array, &order,
                          &segment_bytes, &payload_bytes, &window, &op))
        return NULL;
    ProgramObject *self = (ProgramObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->tables = Py_NewRef(args);
    self->schedule = (Schedule){
        .packings = array_data(packings), .tensor_count = ROWS(packings, Packing),
        .types = array_data(types),       .regions = array_data(regions),
        .segments = array_data(segments), .chunk_count = ROWS(segments, int64_t),
        .stages = array_data(stages),     .stage_count = ROWS(stages, Stage),
        .folds = array_data(folds),       .fold_count = ROWS(folds, Fold),
        .order = array_data(order),       .rank_count = ROWS(order, int64_t),
        .segment_bytes = segment_bytes,   .payload_bytes = payload_bytes,
        .window = window,                 .op = op,
    };
    self->schedule.output_bytes = count_output_bytes(&self->schedule);
    return (PyObject *)self;
}

static void program_dealloc(ProgramObject *self) {
    Py_XDECREF(self->tables);
    free_object(self);
}

WorkObject *new_work(ProgramObject *program, PyObject *inputs, PyObject *outputs) {
    WorkObject *self = (WorkObject *)PyType_GenericAlloc(work_type, 0);
    if (!self) return NULL;
    int64_t count = program->schedule.tensor_count;
    char **pointers = self->work.inputs = PyMem_Calloc(2 * count + 1, sizeof(char *));
    self->owners = pointers ? PyTuple_Pack(3, program, inputs, outputs) : PyErr_NoMemory();
    if (!self->owners) {
        Py_DECREF(self);
        return NULL;
    }
    self->work = (Work){&program->schedule, pointers, pointers + count};
    return self;
}

static bool point_at(char **pointers, PyObject *arrays, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        PyObject *array = PyList_GetItem(arrays, i);
        if (!array) return false;
        if (!PyArray_Check(array) || !PyArray_ISCARRAY_RO((PyArrayObject *)array)) {
            PyErr_SetString(PyExc_TypeError, "expected contiguous, aligned, native-endian arrays");
            return false;
        }
        pointers[i] = array_data(array);
    }
    return true;
}

static PyObject *program_bind(ProgramObject *self, PyObject *const *args, Py_ssize_t given) {
    WorkObject *bound = has_arguments(given, 2) ? new_work(self, args[0], args[1]) : NULL;
    int64_t count = self->schedule.tensor_count;
    if (bound && !(point_at(bound->work.inputs, args[0], count) &&
                   point_at(bound->work.outputs, args[1], count)))
        Py_CLEAR(bound);
    return (PyObject *)bound;
}

static void work_dealloc(WorkObject *self) {
    PyMem_Free(self->work.inputs);
    Py_XDECREF(self->owners);
    free_object(self);
}

/* Null for None. The caller's reference to the memoryview keeps the memory in place. */
static char *memory_of(PyObject *memory) {
    Py_buffer view;
    if (memory == Py_None || PyObject_GetBuffer(memory, &view, PyBUF_SIMPLE) < 0) return NULL;
    PyBuffer_Release(&view);
    return view.buf;
}

static PyObject *pack(WorkObject *self, PyObject *memory) {
    char *payload = memory_of(memory);
    if (PyErr_Occurred()) return NULL;
    work_pack(&self->work, payload, false);
    Py_RETURN_NONE;
}

static PyObject *fold(WorkObject *self, PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 3)) return NULL;
    char *payloads = memory_of(args[0]);
    int64_t stride = PyLong_AsLongLong(args[1]), first_rank = PyLong_AsLongLong(args[2]);
    if (PyErr_Occurred()) return NULL;
    work_fold(&self->work, payloads, stride, first_rank);
    Py_RETURN_NONE;
}

static const Stage *parse_move(const Schedule *schedule, PyObject *const *args, int64_t *segment) {
    int64_t index = PyLong_AsLongLong(args[0]);
    *segment = PyLong_AsLongLong(args[1]);
    if (PyErr_Occurred()) return NULL;
    if (index >= 0 && index < schedule->stage_count && *segment >= 0 &&
        *segment < schedule->segments[schedule->stages[index].chunk])
        return schedule->stages + index;
    PyErr_SetString(PyExc_IndexError, "no such stage or segment");
    return NULL;
}

static PyObject *apply(WorkObject *self, PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 4)) return NULL;
    const Schedule *schedule = self->work.schedule;
    char *received = memory_of(args[2]), *outgoing = memory_of(args[3]);
    int64_t segment;
    const Stage *stage = parse_move(schedule, args, &segment);
    if (!stage) return NULL;
    PyThreadState *state =
        schedule->output_bytes >= RELEASE_GIL_FROM_BYTES ? PyEval_SaveThread() : NULL;
    int64_t filled = work_apply(&self->work, stage, segment, received, outgoing);
    if (state) PyEval_RestoreThread(state);
    return PyLong_FromLongLong(filled);
}

static PyObject *unpacked(WorkObject *self, PyObject *const *args, Py_ssize_t given) {
    int64_t segment, bytes;
    const Stage *stage = has_arguments(given, 2) ? parse_move(self->work.schedule, args, &segment) : NULL;
    if (!stage) return NULL;
    char *start = work_unpacked(&self->work, stage, segment, &bytes);
    return start ? PyMemoryView_FromMemory(start, bytes, PyBUF_READ) : Py_NewRef(Py_None);
}

static PyMethodDef program_methods[] = {FASTCALL("bind", program_bind), {0}};

static PyMethodDef work_methods[] = {
    {"pack", (PyCFunction)pack, METH_O, NULL},
    FASTCALL("fold", fold),
    FASTCALL("apply", apply),
    FASTCALL("unpacked", unpacked),
    {0},
};

PyType_Spec program_spec = {
    "ringcoll._native.Program", sizeof(ProgramObject), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, program_new}, {Py_tp_dealloc, program_dealloc},
                    {Py_tp_methods, program_methods}, {0}},
};

PyType_Spec work_spec = {
    "ringcoll._native.Work", sizeof(WorkObject), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){{Py_tp_dealloc, work_dealloc}, {Py_tp_methods, work_methods}, {0}},
};
