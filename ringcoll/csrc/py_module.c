/* The extension's entry point. _native.pyi has the signatures. */
#define IMPORTS_NUMPY
#include "native.h"

#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

static PyObject *instruction_set(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    return PyUnicode_FromString(loops->name);
}

static PyObject *use_loops(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    return PyArg_ParseTuple(args, "z", &name) ? PyBool_FromLong(choose_loops(name)) : NULL;
}

static PyObject *advise(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long start, bytes;
    if (!PyArg_ParseTuple(args, "KK", &start, &bytes)) return NULL;
    prefer_huge_pages(start, bytes);
    Py_RETURN_NONE;
}

/* A Python built against an old glibc, as conda-forge's are, has no os.memfd_create. */
static PyObject *anonymous_file(PyObject *Py_UNUSED(module), PyObject *text) {
    const char *name = PyUnicode_AsUTF8AndSize(text, NULL);
    if (!name) return NULL;
    long file = -1;
    errno = ENOSYS;
#ifdef SYS_memfd_create
    file = syscall(SYS_memfd_create, name, 1 /* MFD_CLOEXEC */);
#endif
    return file < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(file);
}

static PyObject *hash_of_bytes(PyObject *Py_UNUSED(module), PyObject *text) {
    int64_t size = 0;
    const char *bytes = memory_of(text, &size);
    return PyErr_Occurred() ? NULL : PyLong_FromLongLong((int64_t)mix_bytes(HASH_START, bytes, size));
}

static PyObject *read_word_of_process(PyObject *Py_UNUSED(module), PyObject *args) {
    int pid;
    unsigned long long address, word;
    if (!PyArg_ParseTuple(args, "iK", &pid, &address)) return NULL;
    if (!read_process(pid, address, (char *)&word, sizeof word)) return PyErr_SetFromErrno(PyExc_OSError);
    return PyLong_FromUnsignedLongLong(word);
}

static PyMethodDef functions[] = {
    {"instruction_set", instruction_set, METH_NOARGS, NULL},
    {"use_loops", use_loops, METH_VARARGS, NULL},
    {"prefer_huge_pages", advise, METH_VARARGS, NULL},
    {"anonymous_file", anonymous_file, METH_O, NULL},
    {"hash_bytes", hash_of_bytes, METH_O, NULL},
    {"read_word_of_process", read_word_of_process, METH_VARARGS, NULL},
    FASTCALL("read_blocks", read_blocks),
    METHOD("admit_torch", admit_torch, METH_VARARGS | METH_KEYWORDS),
    {"mpi4py_methods", mpi4py_methods, METH_VARARGS, NULL},
    {"share_bytes", share_bytes, METH_VARARGS, NULL},
    {"exact_add", exact_add, METH_VARARGS, NULL},
    {"exact_round", exact_round, METH_VARARGS, NULL},
    {"adasum_dots", adasum_dots, METH_VARARGS, NULL},
    {"adasum_root", adasum_root, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "ringcoll._native", .m_size = -1, .m_methods = functions,
};

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

PyMODINIT_FUNC PyInit__native(void) {
    import_array();
    choose_loops(NULL);
    PyObject *module = PyModule_Create(&definition);
    if (module && !((schedule_type = add_type(module, &schedule_spec)) && (work_type = add_type(module, &work_spec)) &&
                    (mapping_type = add_type(module, &mapping_spec)) && add_type(module, &shared_memory_spec) &&
                    add_type(module, &dispatcher_spec)))
        Py_CLEAR(module);
    return module;
}
