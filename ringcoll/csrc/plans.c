#include "plans.h"

bool open_plans(Plans *self) {
    PyObject *ring = PyObject_GetAttrString(self->python, "ring");
    bool read = ring && PyArg_ParseTuple(ring, "iiddO!", &self->rank, &self->ranks, &self->fold_bytes, &self->direct_bytes,
                                         &PyList_Type, &self->per_host_arrays);
    Py_XDECREF(ring);
    return read;
}

static void free_plan(Plan *plan) {
    PyObject *held[] = {plan->signature.function, plan->signature.op, plan->object, plan->other_dtype,
                        plan->schedules[FOLD], plan->schedules[DIRECT], plan->schedules[RING]};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) Py_XDECREF(held[i]);
    for (int type = 0; type < TYPE_NUMBERS; type++) Py_XDECREF(plan->kernels[type].packed);
    PyMem_Free(plan);
}

void clear_plans(Plans *self) {
    for (Plan **slot = self->slots; self->count; slot++)
        if (*slot) free_plan(*slot), *slot = NULL, self->count--;
}

static Plan *ask_for_plan(Plans *self, const Signature *signature, const Arguments *arguments) {
    PyObject *answer = PyObject_CallMethod(self->python, "plan", "ON", signature->function, options_of(arguments));
    Plan *plan = answer && answer != Py_None ? PyMem_Calloc(1, sizeof(Plan)) : NULL;
    if (plan) {
        PyArg_ParseTuple(answer, "OLLippppppppKi", &plan->object, &plan->digest, &plan->tag, &plan->op, &plan->is_grouped,
                         &plan->is_root, &plan->gives_identity, &plan->cuts, &plan->joins, &plan->flattens, &plan->only_root_reads,
                         &plan->only_root_keeps, &plan->most_integer, &plan->integer_type);
        plan->signature = *signature;
        Py_INCREF(signature->function), Py_XINCREF(signature->op), Py_XINCREF(plan->object);
    }
    Py_XDECREF(answer);
    return plan;
}

static inline Plan *find_plan(Plans *self, const Signature *signature, const Arguments *arguments) {
    uint64_t sum = (uintptr_t)signature->function + 3 * (uintptr_t)signature->op + signature->root;
    for (uint64_t at = mix(0, sum);; at++) {
        Plan **slot = self->slots + at % PLAN_SLOTS;
        if (*slot && !memcmp(&(*slot)->signature, signature, sizeof *signature)) return *slot;
        if (*slot) continue;
        /* Ops are told apart by identity, so one that is made anew for each call could fill the table. */
        if (self->count == PLAN_SLOTS / 2) return clear_plans(self), find_plan(self, signature, arguments);
        self->count += (*slot = ask_for_plan(self, signature, arguments)) != NULL;
        return *slot;
    }
}

Plan *plan_for(Plans *self, Signature *signature, const Arguments *arguments) {
    if (!signature->op || !PyUnicode_CheckExact(signature->op)) return find_plan(self, signature, arguments);
    Py_INCREF(signature->op);
    PyUnicode_InternInPlace(&signature->op);
    Plan *plan = find_plan(self, signature, arguments);
    Py_DECREF(signature->op);
    return plan;
}

const Kernel *ask_for_kernel(Plans *self, Plan *plan, const Operand *operand) {
    PyObject *dtype = operand->type == OTHER_TYPE ? Py_NewRef((PyObject *)PyArray_DESCR((PyArrayObject *)operand->value)) : NULL;
    PyObject *answer = PyObject_CallMethod(self->python, "kernel", "OO", plan->object, operand->value);
    Kernel read, *kernel = plan->kernels + operand->type;
    bool is_plain = answer && answer != Py_None &&
                    PyArg_ParseTuple(answer, "LiLLpS", &read.digest, &read.loop_type, &read.itemsize, &read.room,
                                     &read.has_gaps, &read.packed);
    if (is_plain) {
        Py_XDECREF(kernel->packed);
        Py_INCREF(read.packed);
        *kernel = read;
        if (dtype) replace(&plan->other_dtype, Py_NewRef(dtype));
    }
    Py_XDECREF(answer);
    Py_XDECREF(dtype);
    return is_plain ? kernel : NULL;
}

int choose_schedule(Plans *self, Plan *plan, double payload_bytes, int64_t chunk_bytes) {
    int algorithm = payload_bytes <= self->fold_bytes ? FOLD : chunk_bytes <= self->direct_bytes ? DIRECT : RING;
    if (!plan->compiled[algorithm]) {
        replace(plan->schedules + algorithm, PyObject_CallMethod(self->python, "schedule", "Oi", plan->object, algorithm));
        plan->compiled[algorithm] = compiled_schedule(plan->schedules[algorithm]);
    }
    return plan->compiled[algorithm] ? algorithm : -1;
}
