/* The twins of the functions in _transport/mpi/blocks.py. */
#include "native.h"

typedef struct {
    Digest digest;
    int64_t payload_end, note_end;
} Header;

static int64_t block_bytes(const Header *header) { return sizeof(Header) + aligned(header->note_end, sizeof(Header)); }

PyObject *write_block(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    enum { ROW, DIGEST, NOTE, PAYLOAD_BYTES, ARGUMENTS };
    char *digest, *note;
    Py_ssize_t digest_bytes, note_bytes;
    Header *header = has_arguments(given, ARGUMENTS) ? (Header *)memory_of(args[ROW], NULL) : NULL;
    if (!header || PyBytes_AsStringAndSize(args[DIGEST], &digest, &digest_bytes) < 0 ||
        PyBytes_AsStringAndSize(args[NOTE], &note, &note_bytes) < 0 ||
        (header->payload_end = PyLong_AsLongLong(args[PAYLOAD_BYTES])) < 0)
        return NULL;
    memcpy(&header->digest, digest, sizeof(Digest));
    memcpy((char *)(header + 1) + header->payload_end, note, note_bytes);
    header->note_end = header->payload_end + note_bytes;
    return PyLong_FromLongLong(block_bytes(header));
}

PyObject *read_blocks(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    enum { ROW, START, RANKS, STARTS, ARGUMENTS };
    const char *row = has_arguments(given, ARGUMENTS) ? memory_of(args[ROW], NULL) : NULL;
    if (!row) return NULL;
    int64_t start = PyLong_AsLongLong(args[START]), sign = 1;
    for (Py_ssize_t i = 0, count = PyList_Size(args[RANKS]); i < count; i++) {
        PyObject *place = PyLong_FromLongLong(start);
        if (!place || PyList_SetItem(args[STARTS], PyLong_AsSsize_t(PyList_GetItem(args[RANKS], i)), place) < 0) return NULL;
        if (memcmp(row + start, row, sizeof(Digest))) sign = -1;
        start += block_bytes((const Header *)(row + start));
    }
    return PyLong_FromLongLong(sign * start);
}
