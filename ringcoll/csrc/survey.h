/* Reads the type, shape and address of plain tensors without running Python code for each. */
#pragma once

#include "native.h"

enum { NUMPY_ARRAY, TORCH_TENSOR };

/* The first word of a signature. */
enum { ONE_TENSOR = -1 };

/* A signature is the tensor count or ONE_TENSOR, then for each tensor: library, dtype, ndim and
 * the dimensions. Equal signatures need the same plan. */
typedef struct {
    int64_t *signature;
    char **starts;
    int64_t *sizes;
    Py_ssize_t words, count, word_room, tensor_room;
} Survey;

/* False, with no exception set, unless `tensors` is a C-contiguous array or CPU tensor that needs
 * no conversion, or a list or tuple of them. */
bool survey(Survey *result, PyObject *tensors, bool writable);
PyObject *tensor_at(PyObject *tensors, Py_ssize_t index);
bool note_written(PyObject *tensors, Py_ssize_t count);
bool outputs_are_separate(const Survey *inputs, const Survey *outputs);
void free_survey(Survey *survey);

PyObject *admit_torch(PyObject *module, PyObject *args);
