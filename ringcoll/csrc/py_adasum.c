/* Adasum's dot products and result. _kernels/adasum.py explains the tree, and is the twin. */
#include "native.h"

enum { BLOCK = 512 };

typedef struct {
    const char **leaves;
    const double (*weights)[2];
    Py_ssize_t leaf_count;
    size_t length;
    int type;
} Tree;

static bool read_tree(Tree *tree, PyObject *leaves, PyObject *weights) {
    tree->leaf_count = PyList_Size(leaves);
    tree->leaves = PyMem_Malloc(tree->leaf_count * sizeof(char *));
    if (!tree->leaves) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < tree->leaf_count; i++)
        tree->leaves[i] = array_data(PyList_GetItem(leaves, i));
    tree->length = PyArray_SIZE((PyArrayObject *)PyList_GetItem(leaves, 0));
    tree->weights = array_data(weights);
    return true;
}

static size_t block_length(const Tree *tree, size_t at) {
    return tree->length - at < BLOCK ? tree->length - at : BLOCK;
}

static const char *leaf(const Tree *tree, Py_ssize_t index, size_t at) {
    return tree->leaves[index] + at * scalar_bytes[tree->type];
}

/* Pairs of float32 leaves are read where they lie, which halves the time of the commonest case. */
static bool is_float_pair(const Tree *tree, Py_ssize_t first, Py_ssize_t span) {
    return tree->type == F32 && span == 2 && first + 1 < tree->leaf_count;
}

static void node(const Tree *tree, Py_ssize_t first, Py_ssize_t span, size_t at, double *result) {
    size_t n = block_length(tree, at);
    if (span == 1) {
        loops->to_doubles(result, leaf(tree, first, at), n, tree->type);
        return;
    }
    Py_ssize_t middle = first + span / 2;
    if (is_float_pair(tree, first, span)) {
        loops->blend_floats(result, leaf(tree, first, at), leaf(tree, middle, at), n,
                            tree->weights[middle]);
        return;
    }
    node(tree, first, span / 2, at, result);
    if (middle >= tree->leaf_count) return;
    _Alignas(64) double right[BLOCK];
    node(tree, middle, span / 2, at, right);
    loops->blend_doubles(result, result, right, n, tree->weights[middle]);
}

PyObject *adasum_dots(PyObject *Py_UNUSED(module), PyObject *args) {
    Tree tree;
    PyObject *leaves, *weights;
    Py_ssize_t first, span;
    if (!PyArg_ParseTuple(args, "O!iO!nn", &PyList_Type, &leaves, &tree.type, &PyArray_Type,
                          &weights, &first, &span) ||
        !read_tree(&tree, leaves, weights))
        return NULL;
    double sums[3][DOT_LANES] = {{0}};
    Py_BEGIN_ALLOW_THREADS
    size_t done = is_float_pair(&tree, first, 2 * span) ? tree.length / DOT_LANES * DOT_LANES : 0;
    if (done) loops->dots_of_floats(sums, leaf(&tree, first, 0), leaf(&tree, first + 1, 0), done);
    for (size_t at = done; at < tree.length; at += BLOCK) {
        _Alignas(64) double a[BLOCK], b[BLOCK];
        node(&tree, first, span, at, a);
        node(&tree, first + span, span, at, b);
        size_t n = block_length(&tree, at);
        for (; n % DOT_LANES; n++) a[n] = b[n] = 0;
        loops->dots_of_doubles(sums, a, b, n);
    }
    Py_END_ALLOW_THREADS
    PyMem_Free(tree.leaves);
    for (int row = 0; row < 3; row++)
        for (int lane = 1; lane < DOT_LANES; lane++) sums[row][0] += sums[row][lane];
    return Py_BuildValue("ddd", sums[0][0], sums[1][0], sums[2][0]);
}

PyObject *adasum_root(PyObject *Py_UNUSED(module), PyObject *args) {
    Tree tree;
    PyObject *leaves, *weights, *output;
    Py_ssize_t span;
    if (!PyArg_ParseTuple(args, "O!iO!nO!", &PyList_Type, &leaves, &tree.type, &PyArray_Type,
                          &weights, &span, &PyArray_Type, &output) ||
        !read_tree(&tree, leaves, weights))
        return NULL;
    char *result = array_data(output);
    Py_BEGIN_ALLOW_THREADS
    size_t done = is_float_pair(&tree, 0, span) ? tree.length : 0;
    if (done)
        loops->blend_floats_to_floats(result, tree.leaves[0], tree.leaves[1], done, tree.weights[1]);
    for (size_t at = done; at < tree.length; at += BLOCK) {
        _Alignas(64) double root[BLOCK];
        node(&tree, 0, span, at, root);
        loops->from_doubles(result + at * scalar_bytes[tree.type], root, block_length(&tree, at),
                            tree.type);
    }
    Py_END_ALLOW_THREADS
    PyMem_Free(tree.leaves);
    Py_RETURN_NONE;
}
