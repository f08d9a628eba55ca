/* The extension's entry point. _native.pyi has the signatures. */
#define IMPORTS_NUMPY
#include "shared.h"
#include "survey.h"

#include <sys/mman.h>
#include <unistd.h>

static PyObject *instruction_set(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    return PyUnicode_FromString(loops->name);
}

static PyObject *use_portable_loops(PyObject *Py_UNUSED(module), PyObject *portable) {
    choose_loops(portable == Py_True);
    Py_RETURN_NONE;
}

static PyObject *prefer_huge_pages(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long start, bytes;
    if (!PyArg_ParseTuple(args, "KK", &start, &bytes)) return NULL;
#ifdef MADV_HUGEPAGE
    uintptr_t skipped = -start % sysconf(_SC_PAGESIZE);
    if (bytes > skipped) madvise((void *)(uintptr_t)(start + skipped), bytes - skipped, MADV_HUGEPAGE);
#endif
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"instruction_set", instruction_set, METH_NOARGS, NULL},
    {"use_portable_loops", use_portable_loops, METH_O, NULL},
    {"prefer_huge_pages", prefer_huge_pages, METH_VARARGS, NULL},
    {"admit_torch", admit_torch, METH_VARARGS, NULL},
    {"share_bytes", share_bytes, METH_VARARGS, NULL},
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
    choose_loops(false);
    PyObject *module = PyModule_Create(&definition);
    if (module && !((program_type = add_type(module, &program_spec)) &&
                    (work_type = add_type(module, &work_spec)) && add_type(module, &replayer_spec) &&
                    add_type(module, &shared_spec)))
        Py_CLEAR(module);
    return module;
}
