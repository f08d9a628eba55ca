/* exact.c for Python. exact/_accumulators.py has the twins, and says what they take. */
#include "native.h"

#include "exact.h"
#include "float_mode.h"

/* Below this many terms, taking the GIL back could take longer than the sum. */
enum { RELEASES_GIL_FROM = 1 << 14 };

static Accumulators accumulators_of(PyArrayObject *array, int low, int high) {
    return (Accumulators){PyArray_DATA(array), PyArray_STRIDE(array, 0) / (ptrdiff_t)sizeof(int64_t), PyArray_DIM(array, 1), low, high};
}

static Table table_of(PyArrayObject *array) {
    if ((PyObject *)array == Py_None) return (Table){0};
    return (Table){PyArray_DATA(array), PyArray_STRIDE(array, 0), PyArray_NDIM(array) > 1 ? PyArray_STRIDE(array, 1) : 0};
}

PyObject *exact_add(PyObject *Py_UNUSED(module), PyObject *args) {
    PyArrayObject *words, *x, *y;
    int type, sign;
    if (!PyArg_ParseTuple(args, "O!O!Oii", &PyArray_Type, &words, &PyArray_Type, &x, &y, &type, &sign)) return NULL;
    Accumulators sums = accumulators_of(words, 0, 0);
    Table tables[] = {table_of(x), table_of(y)};
    ptrdiff_t rows = PyArray_DIM(x, 0);
    PyThreadState *released = rows * sums.columns >= RELEASES_GIL_FROM ? PyEval_SaveThread() : NULL;
    fenv_t mode;
    bool has_switched = use_default_float_mode(&mode);
    accumulate(&sums, tables[0], tables[1], rows, type, sign);
    if (has_switched) fesetenv(&mode);
    if (released) PyEval_RestoreThread(released);
    return Py_BuildValue("ii", sums.low, sums.high);
}

PyObject *exact_round(PyObject *Py_UNUSED(module), PyObject *args) {
    PyArrayObject *words, *results;
    int low, high, type;
    unsigned long long divisor;
    if (!PyArg_ParseTuple(args, "O!iiO!iK", &PyArray_Type, &words, &low, &high, &PyArray_Type, &results, &type, &divisor))
        return NULL;
    Accumulators sums = accumulators_of(words, low, high);
    for (ptrdiff_t column = 0; column < sums.columns; column++) {
        uint64_t bits = round_sum(&sums, column, type, divisor);
        void *result = PyArray_GETPTR1(results, column);
        if (type == F64) memcpy(result, &bits, 8);
        else if (type == F32) memcpy(result, &(uint32_t){bits}, 4);
        else memcpy(result, &(uint16_t){bits}, 2);
    }
    Py_RETURN_NONE;
}
