/* Stage 2 of a call: C's copies of a ring's plans. _calls/plain.py hands each part over once. */
#pragma once

#include "operands.h"

typedef struct {
    PyObject *packed; /* the dtype for a root's note, or else the identity. Null until Python has been asked. */
    long long digest, itemsize, room;
    int loop_type, has_gaps;
} Kernel;

/* What has not been given is null. */
typedef struct {
    PyObject *function, *op, *wide, *exclusive;
    int64_t root;
} Signature;

enum { FORM_BITS = 0xFF, OP_BITS = 0xF0 }; /* as in _calls/functions.py */

enum { FOLD, DIRECT, RING, ALGORITHMS };

typedef struct {
    Signature signature;
    PyObject *object; /* Python's plan */
    long long digest, tag; /* the second is 0, unless it stands in for a method of mpi4py's */
    unsigned long long most_integer;
    int op, is_grouped, is_root, gives_identity, integer_type;
    int cuts, joins, flattens, only_root_reads, only_root_keeps; /* as in _calls/shapes.py */
    bool has_had_news, was_uneven; /* the second: the ranks' lengths differed, when they were last told */
    PyObject *schedules[ALGORITHMS], *other_dtype;
    const Schedule *compiled[ALGORITHMS];
    Kernel kernels[TYPE_NUMBERS];
} Plan;

enum { PLAN_SLOTS = 4096 };

typedef struct {
    PyObject *python; /* a PlainPlans */
    PyObject *per_host_arrays; /* the list in _arrays/per_host.py, borrowed */
    int rank, ranks, count;
    double fold_bytes, direct_bytes;
    Plan *slots[PLAN_SLOTS];
} Plans;

bool open_plans(Plans *self);
void clear_plans(Plans *self);
/* Null if its calls are never plain. The arguments are for Python, if it has to be asked. */
Plan *plan_for(Plans *self, Signature *signature, const Arguments *arguments);
const Kernel *ask_for_kernel(Plans *self, Plan *plan, const Operand *operand);
/* Its index in `schedules`, or -1 with an exception. */
int choose_schedule(Plans *self, Plan *plan, double payload_bytes, int64_t chunk_bytes);

/* It is valid until the next is asked for. */
static inline const Kernel *kernel_for(Plans *self, Plan *plan, const Operand *operand) {
    const Kernel *kernel = plan->kernels + operand->type;
    bool is_known = operand->type == OTHER_TYPE ? (PyObject *)PyArray_DESCR((PyArrayObject *)operand->value) == plan->other_dtype
                                                : kernel->packed != NULL;
    if (!is_known) kernel = ask_for_kernel(self, plan, operand);
    return kernel && kernel->itemsize == operand->itemsize ? kernel : NULL;
}
