#include "operands.h"

enum { DEEPEST_NESTING = 32 };

bool set_shape(Operands *self, Operand *operand, int ndim, const npy_intp *shape) {
    operand->ndim = ndim, operand->shape = self->dimensions.count;
    npy_intp *copy = EXTEND(&self->dimensions, ndim, npy_intp);
    if (copy) copy_words(copy, shape, ndim);
    return copy;
}

static PyObject *new_array(PyArray_Descr *dtype, int ndim, const npy_intp *shape) {
    return PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, NULL, NULL, 0, NULL);
}

/* NumPy's own conversion and cast would add a quarter to a call. */
static PyObject *array_of_number(const Operands *self, PyObject *number) {
    int overflow = 0, type = PyBool_Check(number) ? NPY_BOOL : NPY_INT64;
    bool is_float = PyFloat_CheckExact(number);
    int64_t integer = is_float ? 0 : PyLong_AsLongLongAndOverflow(number, &overflow);
    if (overflow || (integer < 0 ? -(uint64_t)integer : (uint64_t)integer) > self->most_integer) return NULL;
    type = is_float ? NPY_DOUBLE : self->integer_type < 0 ? type : self->integer_type;
    PyObject *array = new_array(PyArray_DescrFromType(type), 0, NULL);
    if (!array) return NULL;
    if (type == NPY_DOUBLE) *(double *)array_data(array) = is_float ? PyFloat_AsDouble(number) : (double)integer;
    else if (type == NPY_BOOL) *(bool *)array_data(array) = integer;
    else *(int64_t *)array_data(array) = integer;
    return array;
}

/* NPY_DOUBLE or NPY_INT64 for a list or tuple of nothing but floats, or nothing but ints; or -1. */
static int type_of_numbers(PyObject *value) {
    Py_ssize_t count = PyList_CheckExact(value) || PyTuple_CheckExact(value) ? Py_SIZE(value) : 0;
    PyTypeObject *type = count ? Py_TYPE(member_of(value, 0)) : NULL;
    int overflow = 0;
    for (Py_ssize_t i = 0; i < count && !overflow; i++) {
        if (Py_TYPE(member_of(value, i)) != type || (type != &PyFloat_Type && type != &PyLong_Type)) return -1;
        if (type == &PyLong_Type) PyLong_AsLongLongAndOverflow(member_of(value, i), &overflow);
    }
    return !count || overflow ? -1 : type == &PyFloat_Type ? NPY_DOUBLE : NPY_INT64;
}

static bool read_array(Operands *self, Operand *operand, bool is_written) {
    PyArrayObject *array = (PyArrayObject *)operand->value;
    PyArray_Descr *dtype = PyArray_DESCR(array);
    int flags = PyArray_FLAGS(array);
    if (!(flags & NPY_ARRAY_ALIGNED) || PyArray_ISBYTESWAPPED(array) || (is_written && !(flags & NPY_ARRAY_WRITEABLE)))
        return false;
    operand->type = PyTypeNum_ISNUMBER(dtype->type_num) && !PyDataType_METADATA(dtype) ? dtype->type_num : OTHER_TYPE;
    operand->itemsize = PyArray_ITEMSIZE(array), operand->data = PyArray_DATA(array);
    if (!(flags & NPY_ARRAY_C_CONTIGUOUS)) operand->view = Py_NewRef(operand->value);
    return set_shape(self, operand, PyArray_NDIM(array), PyArray_DIMS(array));
}

bool read_value(Operands *self, PyObject *value, Side side, uint64_t place) {
    Operand *operand = EXTEND(self->sides + side, 1, Operand);
    if (!operand) return false;
    /* Zeroing it whole would be a string instruction, which takes a twentieth of a small call. */
    operand->value = operand->view = operand->buffer = NULL, operand->place = place, operand->kind = ARRAY;
    if (PyArray_CheckExact(value) || is_tensor(value)) {
        operand->value = Py_NewRef(value), operand->kind = PyArray_CheckExact(value) ? ARRAY : TENSOR;
        self->non_numbers++;
    } else if (self->is_written[OUTPUT]) {
        return false;
    } else if (PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyBool_Check(value)) {
        operand->value = array_of_number(self, value), operand->kind = PYTHON_VALUE;
    } else if (PyComplex_CheckExact(value) || PyArray_CheckAnyScalarExact(value)) {
        operand->value = PyArray_IsScalar(value, Number) ? PyArray_FromScalar(value, NULL) : PyArray_FROM_O(value);
        operand->kind = PyComplex_CheckExact(value) ? PYTHON_VALUE : NUMPY_SCALAR;
    } else if (type_of_numbers(value) >= 0) {
        operand->value = PyArray_FromAny(value, PyArray_DescrFromType(type_of_numbers(value)), 1, 1, 0, NULL);
    }
    bool is_written = self->is_written[side];
    if (!operand->value || !(operand->kind == TENSOR ? read_tensor(self, operand) : read_array(self, operand, is_written)))
        return false;

    PyArrayObject *view = (PyArrayObject *)operand->view;
    const npy_intp *shape = shape_of(self, operand);
    if (!view) {
        int64_t bytes = operand->itemsize;
        for (int axis = 0; axis < operand->ndim; axis++) bytes *= shape[axis];
        operand->span = (Span){(uintptr_t)operand->data, (uintptr_t)operand->data + bytes};
        return true;
    }
    if (!span_of_strided(&operand->span, operand->data, operand->ndim, shape, PyArray_STRIDES(view), operand->itemsize) &&
        is_written)
        return false;
    if (side == INPUT && (operand->buffer = PyArray_NewCopy(view, NPY_CORDER))) operand->data = array_data(operand->buffer);
    return side == OUTPUT || operand->buffer;
}

static bool has_plain_repr(PyObject *key) { return PyUnicode_CheckExact(key) || PyLong_CheckExact(key); }

static bool hash_key(PyObject *key, uint64_t *hash) {
    if (PyUnicode_CheckExact(key)) return hash_text(key, hash);
    bool is_plain = has_plain_repr(key) || PyTuple_CheckExact(key);
    for (Py_ssize_t i = 0; is_plain && PyTuple_CheckExact(key) && i < PyTuple_Size(key); i++)
        is_plain = has_plain_repr(PyTuple_GetItem(key, i));
    PyObject *text = is_plain ? PyObject_Repr(key) : NULL;
    is_plain = text && hash_text(text, hash);
    Py_XDECREF(text);
    *hash = ~*hash;
    return is_plain;
}

static inline bool is_container(PyObject *value) { return PyList_CheckExact(value) || PyTuple_Check(value) || PyDict_Check(value); }

static bool read_node(Operands *self, PyObject *value, PyObject *key, Side side, uint64_t place, int depth);

/* Of an exact container, which other threads may change while torch is asked or an array is copied. */
static bool read_members(Operands *self, PyObject *value, Py_ssize_t *count, Side side, uint64_t place, int depth) {
    bool is_dict = PyDict_CheckExact(value), is_plain = depth < DEEPEST_NESTING;
    Py_ssize_t leaves = self->sides[side].count;
    PyObject *key = NULL, *member;
    for (Py_ssize_t at = 0; is_plain && (is_dict ? PyDict_Next(value, &at, &key, &member) : *count < Py_SIZE(value)); ++*count) {
        uint64_t step = *count;
        if (!is_dict) member = member_of(value, *count);
        Py_INCREF(member), Py_XINCREF(key);
        is_plain = (!is_dict || hash_key(key, &step)) && read_node(self, member, key, side, mix(place, step), depth + 1);
        Py_DECREF(member), Py_XDECREF(key);
    }
    self->has_keys |= is_dict && self->sides[side].count > leaves;
    return is_plain;
}

static bool read_node(Operands *self, PyObject *value, PyObject *key, Side side, uint64_t place, int depth) {
    Py_ssize_t index = self->nodes.count, non_numbers = self->non_numbers, count = 0;
    Node *node = self->keeps_nodes ? EXTEND(&self->nodes, 1, Node) : &(Node){0};
    if (!node) return false;
    *node = (Node){.key = self->keeps_nodes ? Py_XNewRef(key) : NULL};
    if (PyArray_CheckExact(value) || !is_container(value) || (depth && type_of_numbers(value) >= 0))
        return read_value(self, value, side, place);

    PyObject *unwrapped = NULL;
    if (!PyList_CheckExact(value) && !PyTuple_CheckExact(value) && !PyDict_CheckExact(value)) {
        unwrapped = PyObject_CallMethod(self->python, "unwrap", "(O)", value);
        if (!unwrapped || unwrapped == Py_None) return Py_XDECREF(unwrapped), false;
        value = PyTuple_GetItem(unwrapped, 0);
        if (self->keeps_nodes) node->maker = Py_NewRef(PyTuple_GetItem(unwrapped, 1));
    }
    node->container = Py_TYPE(value);
    self->non_numbers += unwrapped || PyDict_CheckExact(value);
    bool is_plain = read_members(self, value, &count, side, place, depth);
    Py_XDECREF(unwrapped);
    if (self->keeps_nodes) ((Node *)self->nodes.items)[index].members = count;
    /* Within a group, a list of nothing but numbers is one array. */
    return is_plain && (!depth || self->non_numbers > non_numbers);
}

bool read_group(Operands *self, PyObject *group, Side side) {
    return is_container(group) && read_node(self, group, NULL, side, HASH_START, 0);
}

bool make_output(Operands *self, Operand *output, const Operand *input, int ndim, const npy_intp *shape) {
    PyObject *like = output->view ? output->view : input->value;
    if (!output->view && input->kind == TENSOR) return make_tensor(self, output, input, ndim, shape);
    PyObject *array = new_array((PyArray_Descr *)Py_NewRef((PyObject *)PyArray_DESCR((PyArrayObject *)like)), ndim, shape);
    if (!array) return false;
    replace(output->view ? &output->buffer : &output->value, array);
    output->data = array_data(array);
    return PyArray_ITEMSIZE((PyArrayObject *)array) == input->itemsize; /* another thread may have set its dtype */
}

static PyObject *build(Operands *self, const Node **node, Py_ssize_t *leaf) {
    const Node *own = (*node)++;
    if (!own->container) {
        Kind kind = operand_at(self, INPUT, *leaf)->kind;
        PyArrayObject *result = (PyArrayObject *)operand_at(self, OUTPUT, (*leaf)++)->value;
        if (kind == ARRAY || kind == TENSOR || PyArray_NDIM(result)) return Py_NewRef((PyObject *)result);
        return kind == PYTHON_VALUE ? PyArray_GETITEM(result, PyArray_DATA(result)) : PyArray_ToScalar(PyArray_DATA(result), result);
    }
    bool is_dict = own->container == &PyDict_Type && !own->maker, is_list = own->container == &PyList_Type || own->maker;
    PyObject *container = is_dict ? PyDict_New() : (is_list ? PyList_New : PyTuple_New)(own->members);
    for (Py_ssize_t i = 0; container && i < own->members; i++) {
        PyObject *key = (*node)->key, *member = build(self, node, leaf);
        if (!member || (is_dict ? PyDict_SetItem(container, key, member) : (is_list ? PyList_SetItem : PyTuple_SetItem)(container, i, member)) < 0)
            Py_CLEAR(container);
        if (is_dict) Py_XDECREF(member);
    }
    if (container && own->maker) replace(&container, PyObject_CallFunctionObjArgs(own->maker, container, NULL));
    return container;
}

PyObject *rebuild(Operands *self) {
    const Node *node = self->nodes.count ? self->nodes.items : &(Node){0};
    return build(self, &node, &(Py_ssize_t){0});
}

void release_side(Operands *self, Side side) {
    while (self->sides[side].count) {
        Operand *operand = operand_at(self, side, --self->sides[side].count);
        Py_XDECREF(operand->value);
        Py_XDECREF(operand->view);
        Py_XDECREF(operand->buffer);
    }
}

void release_operands(Operands *self) {
    release_side(self, INPUT);
    release_side(self, OUTPUT);
    while (self->nodes.count) {
        Node *node = (Node *)self->nodes.items + --self->nodes.count;
        Py_XDECREF(node->key), Py_XDECREF(node->maker);
    }
    self->dimensions.count = 0;
    self->has_keys = self->has_tensors = false;
}
