/* torch tensors as operands. DLPack's C interface shows their memory, so nothing links to torch. */
#include "operands.h"

#include <sys/mman.h>
#include <unistd.h>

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

enum { DL_CPU = 1, DL_UNSIGNED = 1, DL_COMPLEX = 5, DL_BOOL = 6 };

/* NumPy asks for huge pages from this size on; torch never does, and its page faults cost more than
 * the collective. */
enum { HUGE_PAGES_FROM_BYTES = 4 << 20 };

/* From _arrays/torch_tensors.py. */
static struct {
    PyObject *tensor, *parameter, *requires_grad, *is_grad_enabled, *is_neg, *is_conj, *has_names, *is_odd;
    PyObject *may_record, *empty_like, *new_empty, *mark_written;
    const DLExchange *exchange;
} torch;

PyObject *admit_torch(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords) {
    static char *names[] = {"exchange", "tensor", "parameter", "requires_grad", "is_grad_enabled", "is_neg", "is_conj",
                            "has_names", "is_odd", "may_record", "empty_like", "new_empty", "mark_written", NULL};
    PyObject *capsule;
    __typeof__(torch) given;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|$OOOOOOOOOOOOO", names, &capsule, &given.tensor, &given.parameter,
                                     &given.requires_grad, &given.is_grad_enabled, &given.is_neg, &given.is_conj,
                                     &given.has_names, &given.is_odd, &given.may_record, &given.empty_like,
                                     &given.new_empty, &given.mark_written))
        return NULL;
    if (torch.exchange || !PyCapsule_IsValid(capsule, "dlpack_exchange_api")) Py_RETURN_NONE;
    given.exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (given.exchange->major != 1 || !given.exchange->describe) Py_RETURN_NONE;
    if (!PyDict_Copy(keywords)) return NULL; /* which holds them all for good */
    torch = given;
    Py_RETURN_NONE;
}

void prefer_huge_pages(uintptr_t start, uint64_t bytes) {
#ifdef MADV_HUGEPAGE
    if (bytes < HUGE_PAGES_FROM_BYTES) return;
    uintptr_t skipped = -start % sysconf(_SC_PAGESIZE);
    madvise((void *)(start + skipped), bytes - skipped, MADV_HUGEPAGE);
#endif
}

bool is_tensor(PyObject *value) {
    return (PyObject *)Py_TYPE(value) == torch.tensor || (PyObject *)Py_TYPE(value) == torch.parameter;
}

/* Whether the answer is False. `tensor` may be null. */
static bool denies(PyObject *question, PyObject *tensor) {
    PyObject *answer = PyErr_Occurred() ? NULL : PyObject_CallFunctionObjArgs(question, tensor, NULL);
    Py_XDECREF(answer);
    return answer == Py_False;
}

/* The number of elements, or -1 if it is not plain. It runs no Python code. */
static int64_t look_at(PyObject *tensor, DLTensor *view, char **data, bool *is_strided) {
    if (torch.exchange->describe(tensor, view)) return PyErr_Clear(), -1;
    int64_t count = 1;
    for (int axis = view->ndim; axis--; count *= view->shape[axis])
        *is_strided |= view->strides && view->shape[axis] > 1 && view->strides[axis] != count;
    *is_strided &= count > 0;
    *data = (char *)((uintptr_t)view->data + view->byte_offset);
    bool is_plain = view->device_type == DL_CPU && view->code <= DL_BOOL && view->bits >= 8 && view->lanes == 1 &&
                    view->ndim <= MOST_AXES && (view->data || !count) && !((uintptr_t)*data & (view->bits / 8 - 1));
    return is_plain ? count : -1;
}

bool read_tensor(Operands *self, Operand *operand) {
    PyObject *tensor = operand->value;
    DLTensor view;
    bool is_strided = false;
    if (!self->has_tensors && !denies(torch.may_record, NULL)) return false;
    self->has_tensors = true;
    if (!(denies(torch.requires_grad, tensor) || denies(torch.is_grad_enabled, NULL)) || !denies(torch.is_neg, tensor) ||
        (torch.has_names != Py_None && !denies(torch.has_names, tensor)) ||
        look_at(tensor, &view, &operand->data, &is_strided) < 0 || !set_shape(self, operand, view.ndim, view.shape))
        return false;
    int size = __builtin_ctz(view.bits / 8);
    operand->itemsize = view.bits / 8, operand->type = TORCH_TYPES + 5 * view.code + size;
    if (is_strided) {
        static const int types[] = {NPY_UINT8, NPY_UINT16, NPY_UINT32, NPY_UINT64, NPY_CDOUBLE};
        npy_intp strides[MOST_AXES];
        for (int axis = 0; axis < view.ndim; axis++) strides[axis] = view.strides[axis] * operand->itemsize;
        operand->view = PyArray_NewFromDescr(&PyArray_Type, PyArray_DescrFromType(types[size]), view.ndim,
                                             shape_of(self, operand), strides, operand->data, NPY_ARRAY_WRITEABLE, NULL);
    }
    /* DLPack shows integers of a few bits as bytes, and a view of freed storage as its offset from null. */
    bool is_in_doubt = (view.bits == 8 && view.code <= DL_UNSIGNED) || !((uint64_t)operand->data >> 40);
    if (is_in_doubt && !denies(torch.is_odd, tensor)) return false;
    return (!is_strided || operand->view) && (view.code != DL_COMPLEX || denies(torch.is_conj, tensor));
}

bool make_tensor(Operands *self, Operand *output, const Operand *input, int ndim, const npy_intp *shape) {
    bool is_like = input->data && !input->view && ndim == input->ndim, is_strided = false;
    int64_t count = 1;
    for (int axis = 0; axis < ndim; axis++) {
        is_like = is_like && shape[axis] == shape_of(self, input)[axis];
        count *= shape[axis];
    }
    PyObject *lengths = is_like ? NULL : PyArray_IntTupleFromIntp(ndim, shape);
    if (is_like || lengths)
        output->value = PyObject_CallFunctionObjArgs(is_like ? torch.empty_like : torch.new_empty, input->value, lengths, NULL);
    Py_XDECREF(lengths);
    DLTensor view;
    if (!output->value || !is_tensor(output->value) || look_at(output->value, &view, &output->data, &is_strided) != count ||
        is_strided || view.bits / 8 != input->itemsize)
        return false;
    prefer_huge_pages((uintptr_t)output->data, count * input->itemsize);
    return true;
}

bool mark_written(const Operand *outputs, Py_ssize_t count) {
    PyObject *tensors = PyList_New(0);
    for (Py_ssize_t i = 0; tensors && i < count; i++)
        if (outputs[i].kind == TENSOR && PyList_Append(tensors, outputs[i].value) < 0) Py_CLEAR(tensors);
    PyObject *done = tensors ? PyObject_CallFunctionObjArgs(torch.mark_written, tensors, NULL) : NULL;
    Py_XDECREF(tensors);
    Py_XDECREF(done);
    return done;
}
