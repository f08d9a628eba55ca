#include "fingerprint.h"

/* The parts of DLPack 1.x that are used here. */
typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;

typedef struct {
    uint32_t major, minor;
    void *previous, *allocate, *export_owned, *import_owned;
    int (*describe)(void *tensor, DLTensor *result);
} DLExchange;

enum { DL_CPU = 1, DL_COMPLEX = 5 };
enum { DEEPEST_NESTING = 32 };

/* From _arrays/torch_tensors.py, which says what to ask of a tensor besides what DLPack shows. */
static struct {
    PyObject *tensor, *parameter, *questions, *complex_questions, *modes, *mark_written;
    const DLExchange *exchange;
} torch;

PyObject *admit_torch(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule;
    __typeof__(torch) given;
    if (!PyArg_ParseTuple(args, "OOOO!O!OO", &capsule, &given.tensor, &given.parameter, &PyTuple_Type,
                          &given.questions, &PyTuple_Type, &given.complex_questions, &given.modes,
                          &given.mark_written))
        return NULL;
    if (torch.exchange || !PyCapsule_IsValid(capsule, "dlpack_exchange_api")) Py_RETURN_NONE;
    given.exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (given.exchange->major != 1 || !given.exchange->describe) Py_RETURN_NONE;
    Py_INCREF(args); /* which holds them all for good */
    torch = given;
    Py_RETURN_NONE;
}

static bool grow(void *pointer, Py_ssize_t *room, Py_ssize_t needed, size_t size) {
    void *grown = PyMem_Realloc(*(void **)pointer, 2 * needed * size);
    if (grown) *(void **)pointer = grown, *room = 2 * needed;
    return grown;
}

static inline int64_t *add_words(Fingerprint *self, Py_ssize_t count) {
    Py_ssize_t needed = self->word_count + count;
    if (needed > self->word_room && !grow(&self->words, &self->word_room, needed, sizeof(int64_t))) return NULL;
    self->word_count = needed;
    return self->words + needed - count;
}

/* Every entry starts with a type, so that no two sequences of entries look alike. */
static inline bool add_entry(Fingerprint *self, PyObject *value, int64_t fact) {
    int64_t *words = add_words(self, 2);
    if (words) words[0] = (intptr_t)Py_TYPE(value), words[1] = fact;
    return words;
}

static inline bool add_leaf(Fingerprint *self, Leaf leaf) {
    Py_ssize_t needed = self->leaf_count + 1;
    if (needed > self->leaf_room && !grow(&self->leaves, &self->leaf_room, needed, sizeof(Leaf))) {
        Py_DECREF(leaf.object);
        return false;
    }
    self->leaves[self->leaf_count++] = leaf;
    return true;
}

static inline bool is_sequence(PyObject *value) { return PyList_CheckExact(value) || PyTuple_CheckExact(value); }

static inline PyObject *member_of(PyObject *sequence, Py_ssize_t index) {
    return (PyList_CheckExact(sequence) ? PyList_GetItem : PyTuple_GetItem)(sequence, index);
}

static bool add_constant(Fingerprint *self, PyObject *value, bool by_identity, int depth) {
    if (PyUnicode_CheckExact(value)) return add_entry(self, value, PyObject_Hash(value));
    if (PyLong_CheckExact(value)) {
        int overflow;
        return add_entry(self, value, PyLong_AsLongLongAndOverflow(value, &overflow)) && !overflow;
    }
    if (!is_sequence(value)) return by_identity && add_entry(self, value, (intptr_t)value);
    Py_ssize_t count = PyObject_Size(value);
    for (Py_ssize_t i = 0; i < count; i++)
        if (depth == DEEPEST_NESTING || !add_constant(self, member_of(value, i), false, depth + 1)) return false;
    return add_entry(self, value, count);
}

/* It takes over the reference to `array`. */
static bool add_array(Fingerprint *self, PyObject *value, PyArrayObject *array) {
    int ndim = PyArray_NDIM(array), type = PyArray_TYPE(array);
    int64_t bytes = PyArray_ITEMSIZE(array);
    bool plain = PyArray_ISCARRAY_RO(array) && add_entry(self, value, ndim << 1 | PyArray_ISWRITEABLE(array));
    int64_t *words = plain ? add_words(self, 1 + ndim) : NULL;
    if (words) {
        words[0] = PyTypeNum_ISNUMBER(type) ? type : (intptr_t)PyArray_DESCR(array);
        for (int i = 0; i < ndim; i++) bytes *= words[1 + i] = PyArray_DIM(array, i);
    }
    return add_leaf(self, (Leaf){(PyObject *)array, PyArray_DATA(array), bytes}) && words;
}

static bool describe_tensor(PyObject *tensor, DLTensor *view, Leaf *leaf) {
    if (torch.exchange->describe(tensor, view)) return PyErr_Clear(), false; /* it runs no Python code */
    if (view->device_type != DL_CPU || view->bits < 8) return false;
    int64_t count = 1;
    for (int i = view->ndim; i--; count *= view->shape[i])
        if (view->strides && view->shape[i] > 1 && view->strides[i] != count) return false;
    uintptr_t start = (uintptr_t)view->data + view->byte_offset;
    *leaf = (Leaf){tensor, (char *)start, count * (view->bits / 8), true};
    return (start || !count) && !(start & (view->bits / 8 - 1));
}

/* The answers, as bits; or -1. */
static int64_t ask(PyObject *questions, PyObject *tensor) {
    int64_t answers = 0;
    for (Py_ssize_t i = 0; i < PyTuple_Size(questions); i++) {
        PyObject *answer = PyObject_CallFunctionObjArgs(PyTuple_GetItem(questions, i), tensor, NULL);
        if (!answer) return -1;
        answers = answers << 1 | (answer != Py_False);
        Py_DECREF(answer);
    }
    return answers;
}

static bool add_tensor(Fingerprint *self, PyObject *tensor) {
    DLTensor view;
    Leaf leaf;
    int64_t answers = ask(torch.questions, tensor);
    if (answers < 0 || !describe_tensor(tensor, &view, &leaf)) return false;
    int64_t *words = add_entry(self, tensor, view.ndim) ? add_words(self, 3 + view.ndim) : NULL;
    if (!words) return false;
    for (int i = 0; i < view.ndim; i++) words[3 + i] = view.shape[i];
    words[0] = view.code << 8 | view.bits, words[1] = answers;
    words[2] = view.code == DL_COMPLEX ? ask(torch.complex_questions, tensor) : 0;
    self->has_tensors = true;
    Py_INCREF(tensor);
    return add_leaf(self, leaf) && words[2] >= 0;
}

static bool note_integer(Fingerprint *self, PyObject *value) {
    int overflow;
    int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    uint64_t magnitude = number < 0 ? -(uint64_t)number : (uint64_t)number;
    if (magnitude > self->largest_integer) self->largest_integer = magnitude;
    self->has_integers = true;
    return !overflow;
}

static bool add_value(Fingerprint *self, PyObject *value, int depth);

static bool add_member(Fingerprint *self, PyObject *member, int depth) {
    if (!member || depth == DEEPEST_NESTING) return false;
    Py_INCREF(member); /* asking torch lets other threads run */
    bool added = add_value(self, member, depth + 1);
    Py_DECREF(member);
    return added;
}

static bool add_value(Fingerprint *self, PyObject *value, int depth) {
    PyObject *type = (PyObject *)Py_TYPE(value);
    bool is_array = PyArray_CheckExact(value);
    if (is_array && (PyArray_IS_C_CONTIGUOUS((PyArrayObject *)value) || !self->converts))
        return add_array(self, value, (PyArrayObject *)Py_NewRef(value));
    if (type == torch.tensor || type == torch.parameter) return add_tensor(self, value);
    if (value == Py_None) return add_entry(self, value, 0) && add_leaf(self, (Leaf){Py_NewRef(value)});
    if (is_sequence(value)) {
        Py_ssize_t count = PyObject_Size(value);
        bool added = add_entry(self, value, count);
        for (Py_ssize_t i = 0; added && i < count; i++)
            added = i < PyObject_Size(value) && add_member(self, member_of(value, i), depth);
        return added;
    }
    if (PyDict_CheckExact(value)) {
        PyObject *key, *member;
        bool added = add_entry(self, value, PyDict_Size(value));
        for (Py_ssize_t at = 0; added && PyDict_Next(value, &at, &key, &member);)
            added = add_constant(self, key, false, 0) && add_member(self, member, depth);
        return added;
    }
    /* A strided array or a number, copied by NumPy just as Python would have it copied. */
    bool is_integer = PyLong_CheckExact(value) || PyBool_Check(value);
    bool is_number = is_integer || PyFloat_CheckExact(value) || PyComplex_CheckExact(value) ||
                     PyArray_CheckAnyScalarExact(value);
    if (!self->converts || !(is_array || is_number) || (is_integer && !note_integer(self, value))) return false;
    PyObject *copy = PyArray_FromAny(value, NULL, 0, 0, NPY_ARRAY_C_CONTIGUOUS, NULL);
    if (!copy || !add_array(self, value, (PyArrayObject *)copy)) return false;
    self->leaves[self->leaf_count - 1].is_integer = is_integer;
    return true;
}

static bool add_modes(Fingerprint *self) {
    PyObject *modes = PyObject_CallNoArgs(torch.modes);
    bool added = modes && add_constant(self, modes, false, 0);
    Py_XDECREF(modes);
    return added;
}

/* How each output lies against its own input. */
static bool add_offsets(Fingerprint *self) {
    Py_ssize_t count = self->input_count;
    int64_t *words = self->leaf_count == 2 * count ? add_words(self, count) : NULL;
    for (Py_ssize_t i = 0; words && i < count; i++) {
        const Leaf *input = self->leaves + i, *output = input + count;
        words[i] = overlap(input, output) ? (intptr_t)output->start - (intptr_t)input->start : INT64_MIN;
    }
    return words;
}

bool take_fingerprint(Fingerprint *self, PyObject *x, PyObject *out, PyObject *const *options, Py_ssize_t count) {
    self->word_count = self->largest_integer = 0;
    self->has_tensors = self->has_integers = false;
    self->converts = out == Py_None; /* a copy would hide an overlap */
    bool taken = true;
    for (Py_ssize_t i = 0; taken && i < count; i++) taken = add_constant(self, options[i], true, 0);
    taken = taken && add_value(self, x, 0);
    self->input_count = self->leaf_count;
    if (taken && out == x) {
        taken = add_entry(self, Py_True, 0);
        for (Py_ssize_t i = 0; taken && i < self->input_count; i++) {
            Py_INCREF(self->leaves[i].object);
            taken = add_leaf(self, self->leaves[i]);
        }
    } else if (taken && out != Py_None) {
        taken = add_value(self, out, 0) && add_offsets(self);
    }
    if (taken && self->has_tensors) taken = add_modes(self);
    return taken;
}

PyObject *known_by_identity(const Fingerprint *self, PyObject *const *options, Py_ssize_t count) {
    PyObject *objects = PyList_New(count);
    for (Py_ssize_t i = 0; objects && i < count; i++) PyList_SetItem(objects, i, Py_NewRef(options[i]));
    for (const Leaf *leaf = self->leaves; objects && leaf < self->leaves + self->leaf_count; leaf++) {
        PyArrayObject *array = (PyArrayObject *)leaf->object;
        /* A number is all there is to a numeric dtype. The others have fields, units or lengths. */
        if (PyArray_CheckExact(leaf->object) && !PyArray_ISNUMBER(array) &&
            PyList_Append(objects, (PyObject *)PyArray_DESCR(array)) < 0)
            Py_CLEAR(objects);
    }
    return objects;
}

bool add_output(Fingerprint *self, PyObject *output) {
    DLTensor view;
    Leaf leaf = {output};
    if (!output) return false;
    if (PyArray_Check(output)) {
        leaf.start = array_data(output);
    } else if (output != Py_None && !(torch.exchange && describe_tensor(output, &view, &leaf))) {
        Py_DECREF(output);
        return false;
    }
    return add_leaf(self, leaf) || PyErr_NoMemory();
}

bool cast_integers(Fingerprint *self, PyObject *dtype) {
    for (Py_ssize_t i = 0; self->has_integers && dtype != Py_None && i < self->input_count; i++) {
        Leaf *leaf = self->leaves + i;
        if (!leaf->is_integer || (PyObject *)PyArray_DESCR((PyArrayObject *)leaf->object) == dtype) continue;
        /* NumPy's own cast would add a quarter to the call. */
        int64_t number = leaf->bytes == 1 ? *leaf->start : *(int64_t *)leaf->start;
        PyObject *cast = PyArray_Empty(0, NULL, (PyArray_Descr *)Py_NewRef(dtype), false);
        if (!cast) return false;
        if (PyArray_ISFLOAT((PyArrayObject *)cast)) *(double *)array_data(cast) = (double)number;
        else *(int64_t *)array_data(cast) = number;
        Py_DECREF(leaf->object);
        *leaf = (Leaf){cast, array_data(cast), PyArray_ITEMSIZE((PyArrayObject *)cast)};
    }
    return true;
}

void release_leaves(Fingerprint *self) {
    while (self->leaf_count) Py_DECREF(self->leaves[--self->leaf_count].object);
}

bool mark_written(const Leaf *leaves, Py_ssize_t count) {
    PyObject *tensors = PyList_New(0);
    for (Py_ssize_t i = 0; tensors && i < count; i++)
        if (leaves[i].is_tensor && PyList_Append(tensors, leaves[i].object) < 0) Py_CLEAR(tensors);
    PyObject *done = tensors ? PyObject_CallFunctionObjArgs(torch.mark_written, tensors, NULL) : NULL;
    Py_XDECREF(tensors);
    Py_XDECREF(done);
    return done;
}

typedef struct {
    uintptr_t start, end;
    bool written;
} Span;

static Span span_of(const Leaf *leaf, bool written) {
    return (Span){(uintptr_t)leaf->start, (uintptr_t)leaf->start + leaf->bytes, written};
}

static int by_start(const void *left, const void *right) {
    uintptr_t a = ((const Span *)left)->start, b = ((const Span *)right)->start;
    return (a > b) - (a < b);
}

bool members_overlap(const Leaf *inputs, const Leaf *outputs, Py_ssize_t count) {
    Span *spans = PyMem_Malloc(2 * count * sizeof(Span)), *end = spans;
    if (!spans) return true;
    for (Py_ssize_t i = 0; i < count; i++) {
        Span read = span_of(inputs + i, false), written = span_of(outputs + i, true);
        if (overlap(inputs + i, outputs + i)) {
            if (read.start < written.start) written.start = read.start;
            if (read.end > written.end) written.end = read.end;
        } else if (inputs[i].bytes) {
            *end++ = read;
        }
        if (outputs[i].bytes) *end++ = written;
    }
    qsort(spans, end - spans, sizeof(Span), by_start);
    uintptr_t written_until = 0, used_until = 0;
    const Span *span = spans;
    for (; span < end && span->start >= (span->written ? used_until : written_until); span++) {
        if (span->written) written_until = span->end;
        if (span->end > used_until) used_until = span->end;
    }
    bool found = span < end;
    PyMem_Free(spans);
    return found;
}
