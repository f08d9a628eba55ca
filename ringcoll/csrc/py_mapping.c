/* Mapping: a shared file's memory. Python's mmap would hold a file descriptor for each. */
#include "native.h"

#include <sys/mman.h>

PyTypeObject *mapping_type;

typedef struct {
    PyObject_HEAD
    void *memory;
    Py_ssize_t bytes;
} MappingObject;

static PyObject *mapping_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int file;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "in", &file, &bytes)) return NULL;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    MappingObject *self = (MappingObject *)PyType_GenericAlloc(type, 0);
    if (self) self->memory = memory, self->bytes = bytes;
    else munmap(memory, bytes);
    return (PyObject *)self;
}

static void mapping_dealloc(MappingObject *self) {
    munmap(self->memory, self->bytes);
    free_object(self);
}

static int get_buffer(MappingObject *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->memory, self->bytes, false, flags);
}

PyType_Spec mapping_spec = {
    "ringcoll._native.Mapping", sizeof(MappingObject), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, mapping_new}, {Py_tp_dealloc, mapping_dealloc},
                    {Py_bf_getbuffer, get_buffer}, {0}},
};
