/* What the files that face Python share. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL ringcoll_numpy_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/ndarrayobject.h>
#include <stdlib.h>
#include <string.h>

#include "run.h"

/* Python 3.12's leaves out the new reference, which 3.11 needs from the same abi3 wheel. */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

#define FASTCALL(name, function) {name, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL}
#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

/* A Plan of _kernels/work.py. The pointers are borrowed from `object`. */
typedef struct {
    PyObject *object, *note;
    const Schedule *schedule;
    const Layout *layout;
    Opening opening;
} Plan;

typedef struct {
    PyObject_HEAD
    PyObject *plan, *arrays;
    Opening opening;
    Work work;
} WorkObject;

extern PyType_Spec schedule_spec, layout_spec, work_spec, shared_memory_spec, mapping_spec, dispatcher_spec;
extern PyTypeObject *schedule_type, *layout_type, *work_type, *mapping_type;

bool read_plan(PyObject *object, Plan *plan);
/* A Work whose pointers the caller fills in. It takes over the reference to `arrays`. */
WorkObject *new_work(const Plan *plan, uint64_t name, PyObject *arrays);
/* `memory` is a SharedMemory. GAVE_UP comes with an exception. */
Verdict run_in_shared_memory(PyObject *memory, const Opening *opening, const Work *work);

PyObject *bind_work(PyObject *module, PyObject *const *args, Py_ssize_t given);
PyObject *write_block(PyObject *module, PyObject *const *args, Py_ssize_t given);
PyObject *read_blocks(PyObject *module, PyObject *const *args, Py_ssize_t given);
PyObject *share_bytes(PyObject *module, PyObject *args);
PyObject *admit_torch(PyObject *module, PyObject *args);
PyObject *adasum_dots(PyObject *module, PyObject *args);
PyObject *adasum_root(PyObject *module, PyObject *args);

/* FNV-1a. _extension.py has the twin. */
static inline uint64_t hash_bytes(const char *bytes, Py_ssize_t size) {
    uint64_t hash = 0xCBF29CE484222325u;
    for (Py_ssize_t i = 0; i < size; i++) hash = (hash ^ (uint8_t)bytes[i]) * 0x100000001B3u;
    return hash;
}

static inline void *array_data(PyObject *array) { return PyArray_DATA((PyArrayObject *)array); }

/* Null for None. The caller's reference keeps the memory in place. */
static inline char *memory_of(PyObject *memory, int64_t *bytes) {
    Py_buffer view;
    if (memory == Py_None || PyObject_GetBuffer(memory, &view, PyBUF_SIMPLE) < 0) return NULL;
    PyBuffer_Release(&view);
    if (bytes) *bytes = view.len;
    return view.buf;
}

static inline int64_t integer_at(PyObject *tuple, Py_ssize_t index) {
    PyObject *item = PyTuple_GetItem(tuple, index);
    return item ? PyLong_AsLongLong(item) : -1;
}

static inline void free_object(void *object) {
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}

static inline bool has_arguments(Py_ssize_t given, Py_ssize_t expected) {
    if (given != expected) PyErr_Format(PyExc_TypeError, "expected %zd arguments", expected);
    return given == expected;
}
