#include "survey.h"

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

static PyObject *tensor_type, *parameter_type, *requires_grad, *may_hide_more, *mark_written;
static const DLExchange *torch_exchange;

PyObject *admit_torch(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *tensor, *parameter, *capsule, *hides, *marks;
    if (!PyArg_ParseTuple(args, "OOOOO", &tensor, &parameter, &capsule, &hides, &marks)) return NULL;
    if (torch_exchange || !PyCapsule_IsValid(capsule, "dlpack_exchange_api")) Py_RETURN_NONE;
    const DLExchange *exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (exchange->major != 1 || !exchange->describe) Py_RETURN_NONE;
    if (!(requires_grad = PyUnicode_InternFromString("requires_grad"))) return NULL;
    may_hide_more = Py_NewRef(hides), mark_written = Py_NewRef(marks);
    tensor_type = Py_NewRef(tensor);
    parameter_type = Py_NewRef(parameter);
    torch_exchange = exchange;
    Py_RETURN_NONE;
}

static bool resize(void *pointer, Py_ssize_t words) {
    void *larger = PyMem_Realloc(*(void **)pointer, words * sizeof(int64_t));
    if (larger) *(void **)pointer = larger;
    return larger;
}

static inline int64_t *add_words(Survey *result, Py_ssize_t count) {
    if (result->words + count > result->word_room) {
        if (!resize(&result->signature, 2 * (result->words + count))) return NULL;
        result->word_room = 2 * (result->words + count);
    }
    result->words += count;
    return result->signature + result->words - count;
}

static bool survey_array(Survey *result, PyArrayObject *array, bool writable, Py_ssize_t index) {
    if (!(writable ? PyArray_ISCARRAY(array) : PyArray_ISCARRAY_RO(array))) return false;
    int ndim = PyArray_NDIM(array);
    int64_t *words = add_words(result, 3 + ndim), bytes = PyArray_ITEMSIZE(array);
    if (!words) return false;
    words[0] = NUMPY_ARRAY, words[1] = PyArray_TYPE(array), words[2] = ndim;
    for (int i = 0; i < ndim; i++) bytes *= words[3 + i] = PyArray_DIM(array, i);
    result->starts[index] = PyArray_DATA(array);
    result->sizes[index] = bytes;
    return true;
}

static bool is_false(PyObject *answer) {
    Py_XDECREF(answer);
    return answer == Py_False;
}

static bool survey_torch(Survey *result, PyObject *tensor, Py_ssize_t index) {
    DLTensor view;
    if (!is_false(PyObject_CallNoArgs(may_hide_more)) ||
        !is_false(PyObject_GetAttr(tensor, requires_grad)) ||
        torch_exchange->describe(tensor, &view) || view.device_type != DL_CPU || view.bits < 8)
        return false;
    int64_t *words = add_words(result, 3 + view.ndim), count = 1;
    if (!words) return false;
    words[0] = TORCH_TENSOR, words[1] = view.code << 8 | view.bits, words[2] = view.ndim;
    for (int i = view.ndim; i--; count *= view.shape[i]) {
        if (view.strides && view.shape[i] > 1 && view.strides[i] != count) return false;
        words[3 + i] = view.shape[i];
    }
    /* DLPack hides lazy conjugation and negation. */
    if (view.code == DL_COMPLEX && !is_false(PyObject_CallMethod(tensor, "is_conj", NULL)))
        return false;
    if (!is_false(PyObject_CallMethod(tensor, "is_neg", NULL))) return false;
    uintptr_t start = (uintptr_t)view.data + view.byte_offset;
    result->starts[index] = (char *)start;
    result->sizes[index] = count * (view.bits / 8);
    return (start || !count) && !(start & (view.bits / 8 - 1));
}

PyObject *tensor_at(PyObject *tensors, Py_ssize_t index) {
    return PyList_CheckExact(tensors)    ? PyList_GetItem(tensors, index)
           : PyTuple_CheckExact(tensors) ? PyTuple_GetItem(tensors, index)
                                         : tensors;
}

bool survey(Survey *result, PyObject *tensors, bool writable) {
    bool group = PyList_CheckExact(tensors) || PyTuple_CheckExact(tensors);
    Py_ssize_t count = result->count = group ? PyObject_Size(tensors) : 1;
    if (count > result->tensor_room) {
        if (!resize(&result->starts, count) || !resize(&result->sizes, count)) return false;
        result->tensor_room = count;
    }
    result->words = 0;
    if (!add_words(result, 1)) return false;
    result->signature[0] = group ? count : ONE_TENSOR;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *tensor = tensor_at(tensors, i);
        PyObject *type = tensor ? (PyObject *)Py_TYPE(tensor) : Py_None;
        bool plain = type == (PyObject *)&PyArray_Type
                         ? survey_array(result, (PyArrayObject *)tensor, writable, i)
                         : (type == tensor_type || type == parameter_type) &&
                               survey_torch(result, tensor, i);
        if (!plain) {
            PyErr_Clear();
            return false;
        }
    }
    return true;
}

bool note_written(PyObject *tensors, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *tensor = tensor_at(tensors, i);
        if (PyArray_CheckExact(tensor)) continue;
        PyObject *done = PyObject_CallFunctionObjArgs(mark_written, tensor, NULL);
        if (!done) return false;
        Py_DECREF(done);
    }
    return true;
}

typedef struct {
    uintptr_t start, end;
    bool written;
} Span;

static int by_start(const void *left, const void *right) {
    uintptr_t a = ((const Span *)left)->start, b = ((const Span *)right)->start;
    return (a > b) - (a < b);
}

/* Whether each output is exactly its own input, or else overlaps no input and no other output. */
bool outputs_are_separate(const Survey *inputs, const Survey *outputs) {
    Span pair[2], *spans = inputs->count > 1 ? PyMem_Malloc(inputs->count * sizeof pair) : pair;
    if (!spans) return false;
    size_t count = 0;
    for (Py_ssize_t i = 0; i < inputs->count; i++) {
        uintptr_t from = (uintptr_t)inputs->starts[i], to = (uintptr_t)outputs->starts[i];
        if (outputs->sizes[i]) spans[count++] = (Span){to, to + outputs->sizes[i], true};
        if (inputs->sizes[i] && (from != to || inputs->sizes[i] != outputs->sizes[i]))
            spans[count++] = (Span){from, from + inputs->sizes[i], false};
    }
    if (spans == pair)
        return count < 2 || pair[0].end <= pair[1].start || pair[1].end <= pair[0].start;
    bool separate = true;
    qsort(spans, count, sizeof(Span), by_start);
    uintptr_t written_until = 0, used_until = 0;
    for (Span *span = spans; separate && span < spans + count; span++) {
        separate = span->start >= (span->written ? used_until : written_until);
        if (span->written) written_until = span->end;
        if (span->end > used_until) used_until = span->end;
    }
    PyMem_Free(spans);
    return separate;
}

void free_survey(Survey *survey) {
    PyMem_Free(survey->signature);
    PyMem_Free(survey->starts);
    PyMem_Free(survey->sizes);
}
