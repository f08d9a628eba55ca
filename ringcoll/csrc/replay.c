/* Replayer: repeats a call that Python has already checked and planned.
 *
 * It decides nothing. Whatever it does not recognise goes to the engine in _collectives/engine.py,
 * which gives the same result, or the error, more slowly.
 */
#include "shared.h"
#include "survey.h"

/* The fields of Arguments in _collectives/arguments.py. */
enum { INPUT, OUTPUT, FIRST_OPTION, ARGUMENT_COUNT = 10 };
enum { OPTION_COUNT = ARGUMENT_COUNT - FIRST_OPTION };

enum { BUCKETS = 1024 };

typedef struct Recording {
    struct Recording *next;
    uint64_t hash;
    PyObject *options[OPTION_COUNT];
    PyObject *job, *makers;
    ProgramObject *program;
    Py_ssize_t input_words, output_words;
    char **separate; /* the inputs' and outputs' addresses when they were last found separate */
    int64_t signatures[]; /* the inputs', then the outputs' */
} Recording;

typedef struct {
    PyObject_HEAD
    PyObject *perform, *run, *recover, *gate_array, *queued, *shared;
    uint64_t *gate;
    unsigned long long calls;
    Survey inputs, outputs;
    Recording *buckets[BUCKETS];
} Replayer;

static inline bool compared_by_value(PyObject *option) {
    return PyUnicode_CheckExact(option) || PyLong_CheckExact(option) || PyTuple_CheckExact(option);
}

static inline uint64_t mix(uint64_t hash, uint64_t word) {
    return (hash << 23 | hash >> 41) * 5 + word;
}

static uint64_t hash_call(PyObject *const *args, const Survey *inputs) {
    uint64_t hash = 0;
    for (int i = FIRST_OPTION; i < ARGUMENT_COUNT; i++) {
        Py_hash_t word = compared_by_value(args[i]) ? PyObject_Hash(args[i]) : (Py_hash_t)args[i];
        if (word == -1) PyErr_Clear();
        hash = mix(hash, word);
    }
    for (Py_ssize_t i = 0; i < inputs->words; i++) hash = mix(hash, inputs->signature[i]);
    return hash * 0x9E3779B97F4A7C15u;
}

static inline Recording **bucket(Replayer *self, uint64_t hash) {
    return self->buckets + (hash >> 40) % BUCKETS;
}

static inline bool has_signature(const Survey *tensors, const int64_t *signature, Py_ssize_t words) {
    return tensors->words == words && !memcmp(tensors->signature, signature, words * sizeof(int64_t));
}

static bool same_options(PyObject *const *recorded, PyObject *const *given) {
    for (int i = 0; i < OPTION_COUNT; i++) {
        if (recorded[i] == given[i]) continue;
        if (Py_TYPE(recorded[i]) != Py_TYPE(given[i]) || !compared_by_value(given[i])) return false;
        if (PyObject_RichCompareBool(recorded[i], given[i], Py_EQ) != 1) {
            PyErr_Clear();
            return false;
        }
    }
    return true;
}

static Recording *find(Replayer *self, PyObject *const *args, uint64_t hash) {
    Recording *each = *bucket(self, hash);
    while (each && !(each->hash == hash && same_options(each->options, args + FIRST_OPTION) &&
                     has_signature(&self->inputs, each->signatures, each->input_words)))
        each = each->next;
    return each;
}

static PyObject *allocate_one(const int64_t *words, PyObject *input, PyObject *maker) {
    if (words[0] == TORCH_TENSOR) return PyObject_CallFunctionObjArgs(maker, input, NULL);
    if (!PyArray_CheckExact(input)) return NULL; /* recorded with a tensor in and an array out */
    npy_intp shape[NPY_MAXDIMS];
    for (int i = 0; i < words[2]; i++) shape[i] = words[3 + i];
    PyArray_Descr *dtype = PyArray_DESCR((PyArrayObject *)input);
    Py_INCREF((PyObject *)dtype);
    return PyArray_NewFromDescr(&PyArray_Type, dtype, (int)words[2], shape, NULL, NULL, 0, NULL);
}

static PyObject *allocate(const Recording *recording, PyObject *inputs) {
    const int64_t *words = recording->signatures + recording->input_words;
    int64_t count = *words++;
    if (count == ONE_TENSOR) return allocate_one(words, inputs, PyList_GetItem(recording->makers, 0));
    bool list = PyList_CheckExact(inputs);
    PyObject *outputs = list ? PyList_New(count) : PyTuple_New(count);
    for (int64_t i = 0; outputs && i < count; i++, words += 3 + words[2]) {
        PyObject *input = tensor_at(inputs, i);
        PyObject *output = input ? allocate_one(words, input, PyList_GetItem(recording->makers, i)) : NULL;
        if (!output) Py_CLEAR(outputs);
        else (list ? PyList_SetItem : PyTuple_SetItem)(outputs, i, output);
    }
    return outputs;
}

/* Sorting a large group's addresses would take longer than reducing it, and they seldom change. */
static bool still_separate(const Survey *inputs, const Survey *outputs, char **known) {
    size_t bytes = inputs->count * sizeof(char *);
    if (inputs->count < 2) return outputs_are_separate(inputs, outputs);
    if (!memcmp(known, inputs->starts, bytes) && !memcmp(known + inputs->count, outputs->starts, bytes))
        return true;
    if (!outputs_are_separate(inputs, outputs)) return false;
    memcpy(known, inputs->starts, bytes);
    memcpy(known + inputs->count, outputs->starts, bytes);
    return true;
}

/* The outputs, surveyed; or null, with no exception set, if the engine must look at the call. */
static PyObject *outputs_for(Replayer *self, const Recording *recording, PyObject *const *args) {
    bool fresh = args[OUTPUT] == Py_None;
    PyObject *outputs = fresh ? allocate(recording, args[INPUT]) : Py_NewRef(args[OUTPUT]);
    if (outputs && survey(&self->outputs, outputs, true) &&
        has_signature(&self->outputs, recording->signatures + recording->input_words,
                      recording->output_words) &&
        (fresh || still_separate(&self->inputs, &self->outputs, recording->separate)))
        return outputs;
    PyErr_Clear();
    Py_XDECREF(outputs);
    return NULL;
}

static PyObject *as_tuple(PyObject *const *args) {
    PyObject *tuple = PyTuple_New(ARGUMENT_COUNT);
    for (int i = 0; tuple && i < ARGUMENT_COUNT; i++) PyTuple_SetItem(tuple, i, Py_NewRef(args[i]));
    return tuple;
}

static Verdict run(Replayer *self, const Recording *recording, PyObject *inputs, PyObject *outputs) {
    if (self->shared != Py_None) {
        Work work = {&recording->program->schedule, self->inputs.starts, self->outputs.starts};
        return run_job((SharedObject *)self->shared, recording->job, &work, false);
    }
    WorkObject *bound = new_work(recording->program, inputs, outputs);
    if (!bound) return GAVE_UP;
    for (Py_ssize_t i = 0; i < self->inputs.count; i++) {
        bound->work.inputs[i] = self->inputs.starts[i];
        bound->work.outputs[i] = self->outputs.starts[i];
    }
    PyObject *agreed = PyObject_CallFunctionObjArgs(self->run, recording->job, bound, NULL);
    Py_DECREF(bound);
    Py_XDECREF(agreed);
    return !agreed ? GAVE_UP : agreed == Py_True ? AGREED : DISAGREED;
}

/* Has the engine finish a call in which the ranks disagreed, or an exception was raised. */
static PyObject *recover(Replayer *self, PyObject *const *args) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (type) PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    PyObject *result = PyObject_CallFunction(self->recover, "NO", as_tuple(args), type ? error : Py_None);
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return result;
}

static PyObject *snapshot(PyObject *tensors) {
    return PyList_CheckExact(tensors) ? PyList_AsTuple(tensors) : Py_NewRef(tensors);
}

/* Null with no exception set if the call is not one to replay. */
static PyObject *replay(Replayer *self, PyObject *const *args) {
    if (!survey(&self->inputs, args[INPUT], false)) return NULL;
    const Recording *recording = find(self, args, hash_call(args, &self->inputs));
    PyObject *outputs = recording ? outputs_for(self, recording, args) : NULL;
    if (!outputs) return NULL;
    self->calls++;
    /* Another thread may change the caller's lists meanwhile. */
    PyObject *held = snapshot(args[INPUT]), *written = snapshot(outputs), *result = NULL;
    if (held && written && run(self, recording, held, written) == AGREED) {
        if (args[OUTPUT] == Py_None || note_written(written, self->outputs.count))
            result = Py_NewRef(outputs);
    } else {
        result = recover(self, args);
    }
    Py_XDECREF(held);
    Py_XDECREF(written);
    Py_DECREF(outputs);
    return result;
}

/* The GIL makes looking and taking one step. A lock would cost a third of a small call. */
static bool take_turn(Replayer *self) {
    if (*self->gate || PyObject_Size(self->queued)) return false;
    *self->gate = PyThread_get_thread_ident();
    return true;
}

static PyObject *call(Replayer *self, PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, ARGUMENT_COUNT)) return NULL;
    if (take_turn(self)) {
        PyObject *result = replay(self, args);
        *self->gate = 0;
        if (result || PyErr_Occurred()) return result;
    }
    PyObject *arguments = as_tuple(args);
    PyObject *result = arguments ? PyObject_CallObject(self->perform, arguments) : NULL;
    Py_XDECREF(arguments);
    return result;
}

/* record(arguments, results, job, program, makers) -> bytes used. Call it during a turn. */
static PyObject *record(Replayer *self, PyObject *given) {
    PyObject *arguments, *results, *job, *program, *makers, *args[ARGUMENT_COUNT];
    if (!PyArg_ParseTuple(given, "O!OOO!O!", &PyTuple_Type, &arguments, &results, &job, program_type,
                          &program, &PyList_Type, &makers))
        return NULL;
    for (int i = 0; i < ARGUMENT_COUNT; i++)
        if (!(args[i] = PyTuple_GetItem(arguments, i))) return NULL;
    if (!survey(&self->inputs, args[INPUT], false) || !survey(&self->outputs, results, true))
        return PyLong_FromLong(0);
    const Survey *inputs = &self->inputs, *outputs = &self->outputs;
    uint64_t hash = hash_call(args, inputs);
    if (find(self, args, hash)) return PyLong_FromLong(0);
    size_t words = inputs->words + outputs->words;
    size_t bytes = sizeof(Recording) + words * sizeof(int64_t) + 2 * inputs->count * sizeof(char *);
    Recording *recording = PyMem_Calloc(1, bytes);
    if (!recording) return PyErr_NoMemory();
    *recording = (Recording){
        .next = *bucket(self, hash), .hash = hash,
        .job = Py_NewRef(job), .makers = Py_NewRef(makers),
        .program = (ProgramObject *)Py_NewRef(program),
        .input_words = inputs->words, .output_words = outputs->words,
        .separate = (char **)(recording->signatures + words),
    };
    for (int i = 0; i < OPTION_COUNT; i++) recording->options[i] = Py_NewRef(args[FIRST_OPTION + i]);
    memcpy(recording->signatures, inputs->signature, inputs->words * sizeof(int64_t));
    memcpy(recording->signatures + inputs->words, outputs->signature, outputs->words * sizeof(int64_t));
    *bucket(self, hash) = recording;
    return PyLong_FromSize_t(bytes);
}

static PyObject *forget(Replayer *self, PyObject *Py_UNUSED(ignored)) {
    for (Recording **head = self->buckets; head < self->buckets + BUCKETS; head++)
        for (Recording *recording; (recording = *head); PyMem_Free(recording)) {
            *head = recording->next;
            for (int i = 0; i < OPTION_COUNT; i++) Py_DECREF(recording->options[i]);
            Py_DECREF(recording->job);
            Py_DECREF(recording->makers);
            Py_DECREF(recording->program);
        }
    Py_RETURN_NONE;
}

static PyObject *calls(Replayer *self, PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromUnsignedLongLong(self->calls);
}

static PyObject *replayer_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *perform, *run, *recover, *gate, *queued, *shared;
    if (!PyArg_ParseTuple(args, "OOOO!OO", &perform, &run, &recover, &PyArray_Type, &gate, &queued,
                          &shared))
        return NULL;
    Replayer *self = (Replayer *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->perform = Py_NewRef(perform), self->run = Py_NewRef(run);
    self->recover = Py_NewRef(recover), self->gate_array = Py_NewRef(gate);
    self->queued = Py_NewRef(queued);
    self->shared = Py_NewRef(shared), self->gate = array_data(gate);
    return (PyObject *)self;
}

static void replayer_dealloc(Replayer *self) {
    Py_DECREF(forget(self, NULL));
    PyObject *held[] = {self->perform, self->run, self->recover, self->gate_array, self->queued,
                        self->shared};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) Py_DECREF(held[i]);
    free_survey(&self->inputs);
    free_survey(&self->outputs);
    free_object(self);
}

static PyMethodDef methods[] = {
    FASTCALL("call", call),
    {"record", (PyCFunction)record, METH_VARARGS, NULL},
    {"forget", (PyCFunction)forget, METH_NOARGS, NULL},
    {"calls", (PyCFunction)calls, METH_NOARGS, NULL},
    {0},
};

PyType_Spec replayer_spec = {
    "ringcoll._native.Replayer", sizeof(Replayer), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, replayer_new}, {Py_tp_dealloc, replayer_dealloc},
                    {Py_tp_methods, methods}, {0}},
};
