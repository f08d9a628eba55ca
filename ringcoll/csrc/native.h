/* What the files that face Python share. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL ringcoll_numpy_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/ndarrayobject.h>
#include <stdlib.h>
#include <string.h>

#include "work.h"

/* Below this, letting go of the GIL and getting it back would be a large part of the time. */
enum { RELEASE_GIL_FROM_BYTES = 64 << 10 };

#define FASTCALL(name, function) {name, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL}

typedef struct {
    PyObject_HEAD
    PyObject *tables; /* owns what the schedule points into */
    Schedule schedule;
} ProgramObject;

typedef struct {
    PyObject_HEAD
    PyObject *owners; /* the program and the tensors */
    Work work;
} WorkObject;

extern PyType_Spec program_spec, work_spec, replayer_spec;
extern PyTypeObject *program_type, *work_type;

/* A Work whose pointers the caller fills in. */
WorkObject *new_work(ProgramObject *program, PyObject *inputs, PyObject *outputs);

PyObject *adasum_dots(PyObject *module, PyObject *args);
PyObject *adasum_root(PyObject *module, PyObject *args);

static inline void *array_data(PyObject *array) { return PyArray_DATA((PyArrayObject *)array); }

static inline void free_object(void *object) {
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}

static inline bool has_arguments(Py_ssize_t given, Py_ssize_t expected) {
    if (given != expected) PyErr_Format(PyExc_TypeError, "expected %zd arguments", expected);
    return given == expected;
}
