/* A call's plain values: exact arrays, tensors and numbers, and lists, tuples and dicts of those.
 *
 * Here and in describe.h, false without an exception means "not plain: ask Python".
 */
#pragma once

#include "vector.h"

/* As in _arrays/operands.py. */
typedef enum { ARRAY, PYTHON_VALUE, NUMPY_SCALAR, TENSOR } Kind;

/* A number for each dtype that needs no more description: NumPy's own, and then DLPack's. */
enum { TORCH_TYPES = NPY_HALF + 1, OTHER_TYPE = TORCH_TYPES + 7 * 5, TYPE_NUMBERS };

typedef struct {
    PyObject *value;  /* an array or a tensor. A number has become an array. */
    PyObject *view;   /* of the value, if that is strided */
    PyObject *buffer; /* which then stands in for it */
    char *data;       /* of the buffer, or else the value */
    Span span;        /* of the value */
    uint64_t place;   /* as in _arrays/containers.py */
    Py_ssize_t shape; /* where it is in `dimensions` */
    int64_t itemsize;
    int16_t ndim, kind, type, loop_type, room; /* the last two are its kernel's */
} Operand;

/* A container or a leaf of x, in the order found. */
typedef struct {
    PyTypeObject *container;
    PyObject *key, *maker; /* the second, if it is a subclass of that type */
    Py_ssize_t members;
} Node;

typedef struct {
    PyObject *python; /* the ring's PlainPlans, borrowed */
    Vector sides[SIDES], dimensions, nodes;
    /* How Python's ints travel, as in _calls/python_values.py. */
    uint64_t most_integer;
    int integer_type;
    Py_ssize_t non_numbers;
    bool is_written[SIDES], has_keys, has_tensors, keeps_nodes;
} Operands;

static inline Operand *operand_at(const Operands *self, Side side, Py_ssize_t index) {
    return (Operand *)self->sides[side].items + index;
}

static inline const npy_intp *shape_of(const Operands *self, const Operand *operand) {
    return (const npy_intp *)self->dimensions.items + operand->shape;
}

bool set_shape(Operands *self, Operand *operand, int ndim, const npy_intp *shape);
bool read_value(Operands *self, PyObject *value, Side side, uint64_t place);
bool read_group(Operands *self, PyObject *group, Side side);
/* Gives `output` new memory of this shape, and of the same kind and dtype as `input`. */
bool make_output(Operands *self, Operand *output, const Operand *input, int ndim, const npy_intp *shape);
/* The new outputs, in containers like those of x. */
PyObject *rebuild(Operands *self);
void release_side(Operands *self, Side side);
void release_operands(Operands *self);

/* In tensors.c. */
bool is_tensor(PyObject *value);
bool read_tensor(Operands *self, Operand *operand);
bool make_tensor(Operands *self, Operand *output, const Operand *input, int ndim, const npy_intp *shape);
/* Tells autograd that the tensors among these have been written. */
bool mark_written(const Operand *outputs, Py_ssize_t count);
