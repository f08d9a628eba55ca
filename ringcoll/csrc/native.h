/* What the files that face Python share. */
#pragma once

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

#include "hash.h"
#include "run.h"

/* Python 3.12's leaves out the new reference, which 3.11 needs from the same abi3 wheel. */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

/* In place of the format "y#", which fails on 3.11 and 3.12 in a wheel that a later Python has built. */
static inline PyObject *new_bytes(const void *data, Py_ssize_t bytes) { return PyBytes_FromStringAndSize(data, bytes); }

#define FASTCALL(name, function) {name, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL}
#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

enum { MOST_AXES = 64 }; /* of a NumPy array */

/* The arguments of `call`: these four, and then its options by name. */
enum { FUNCTION, X, OUT, NAME, POSITIONAL };

typedef struct {
    PyObject *const *args;
    PyObject *keywords;
    Py_ssize_t option_count;
} Arguments;

extern PyType_Spec schedule_spec, work_spec, shared_memory_spec, mapping_spec, dispatcher_spec;
extern PyTypeObject *schedule_type, *work_type, *mapping_type;

/* As a dict. */
PyObject *options_of(const Arguments *arguments);
/* Borrowed from a Schedule of _algorithms/schedule.py. Null comes with an exception. */
const Schedule *compiled_schedule(PyObject *schedule);
/* A Work for Python. It takes over the layout's memory, and the reference to what holds the arrays. */
PyObject *new_work(const Work *work, PyObject *schedule, PyObject *arrays);
const Work *work_of(PyObject *object);
/* `memory` is a SharedMemory. With no work, it only opens the call. GAVE_UP comes with an exception. */
Verdict run_in_shared_memory(PyObject *memory, const Opening *opening, const Work *work);
const Host *host_of(PyObject *memory);

/* The parts of an MpiOpening. Its bound method keeps the memory alive. */
typedef struct {
    PyObject *exchange;
    char *row;
    const int64_t *starts;
} FarOpening;

/* With a work, it folds that. GAVE_UP comes with an exception. */
Verdict open_over_mpi(const FarOpening *far, const Opening *opening, const Work *work);
void prefer_huge_pages(uintptr_t start, uint64_t bytes);

PyObject *read_blocks(PyObject *module, PyObject *const *args, Py_ssize_t given);
PyObject *mpi4py_methods(PyObject *module, PyObject *args);
PyObject *share_bytes(PyObject *module, PyObject *args);
PyObject *admit_torch(PyObject *module, PyObject *args, PyObject *keywords);
PyObject *exact_add(PyObject *module, PyObject *args);
PyObject *exact_round(PyObject *module, PyObject *args);
PyObject *adasum_dots(PyObject *module, PyObject *args);
PyObject *adasum_root(PyObject *module, PyObject *args);

/* False for text with surrogates, which Python copes with. */
static inline bool hash_text(PyObject *text, uint64_t *hash) {
    Py_ssize_t size;
    const char *bytes = PyUnicode_AsUTF8AndSize(text, &size);
    if (bytes) *hash = mix_bytes(mix(HASH_START, size), bytes, size);
    else PyErr_Clear();
    return bytes;
}

/* It takes over the reference to `value`. */
static inline void replace(PyObject **place, PyObject *value) {
    PyObject *old = *place;
    *place = value;
    Py_XDECREF(old);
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

/* Of an exact list or tuple. */
static inline PyObject *member_of(PyObject *sequence, Py_ssize_t index) {
    return (PyList_CheckExact(sequence) ? PyList_GetItem : PyTuple_GetItem)(sequence, index);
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
