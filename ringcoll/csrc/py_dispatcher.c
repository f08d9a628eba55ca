/* Dispatcher: the way in, and stage 3 of a plain call. The twins are _calls/dispatcher.py and `Runner.run`. */
#include "describe.h"
#include "float_mode.h"

typedef struct {
    PyObject_HEAD
    PyObject *queue, *refusals, *sinks, *origins, *in_order, *abandon, *runner, *arguments_type, *transfer, *memory;
    FarOpening far; /* unless there is `memory` */
    PyObject *function, *name, *failure;
    unsigned long inside;
    unsigned long long calls;
    Description description;
} Dispatcher;

PyObject *options_of(const Arguments *call) {
    PyObject *options = PyDict_New();
    for (Py_ssize_t i = 0; options && i < call->option_count; i++)
        if (PyDict_SetItem(options, PyTuple_GetItem(call->keywords, i), call->args[POSITIONAL + i]) < 0) Py_CLEAR(options);
    return options;
}

static PyObject *for_python(Dispatcher *self, const Arguments *call) {
    PyObject *const *args = call->args;
    return PyObject_CallFunction(self->arguments_type, "OOOON", args[FUNCTION], args[X], args[OUT], args[NAME], options_of(call));
}

static PyObject *take_exception(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

/* An Outcome of _calls/run.py. It takes over the reference. */
static PyObject *unpack(PyObject *outcome, PyObject **error) {
    enum { RESULT, ERROR };
    if (!outcome) return NULL;
    bool failed = PyTuple_GetItem(outcome, ERROR) != Py_None;
    PyObject *value = Py_XNewRef(PyTuple_GetItem(outcome, failed ? ERROR : RESULT));
    Py_DECREF(outcome);
    if (failed) *error = value;
    return failed ? NULL : value;
}

/* Python goes on from here with that method of its Runner, or with `reword` if there is an exception. */
static PyObject *hand_over(Dispatcher *self, const Arguments *call, const char *method, bool has_news, PyObject **error) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    const Vector *news = &self->description.news;
    if (PyErr_Occurred()) method = "reword";
    PyObject *detail = PyErr_Occurred() ? take_exception()
                       : has_news       ? PyBytes_FromStringAndSize(news->items, 8 * news->count)
                                        : Py_NewRef(Py_None);
    release_operands(&self->description.operands);
    PyObject *arguments = detail ? for_python(self, call) : NULL;
    PyObject *outcome = arguments ? PyObject_CallMethod(self->runner, method, "OO", arguments, detail) : NULL;
    Py_XDECREF(arguments);
    Py_XDECREF(detail);
    return unpack(outcome, error);
}

/* The work may outlive a call that fails, because MPI cannot cancel a send. */
static PyObject *work_for_python(Description *call) {
    PyObject *arrays = PyList_New(0);
    for (Side side = INPUT; side < SIDES; side++)
        for (Py_ssize_t i = 0; arrays && i < call->operands.sides[side].count; i++) {
            const Operand *operand = operand_at(&call->operands, side, i);
            if (PyList_Append(arrays, operand->buffer ? operand->buffer : operand->value) < 0) Py_CLEAR(arrays);
        }
    call->memory = (Vector){0};
    return new_work(&call->work, call->schedule, arrays);
}

/* Opens the call, and does its work if all ranks agree. One that is not bound only spreads its note. */
static Verdict run(Dispatcher *self, bool is_bound) {
    Description *call = &self->description;
    Opening opening = call->opening;
    if (!is_bound) opening.digest.call = 0;
    if (self->memory != Py_None) return run_in_shared_memory(self->memory, &opening, is_bound ? &call->work : NULL);

    if (!is_bound || call->work.schedule->folds) {
        Verdict verdict = open_over_mpi(&self->far, &opening, is_bound ? &call->work : NULL);
        return is_bound || verdict == GAVE_UP ? verdict : DISAGREED;
    }
    PyObject *work = work_for_python(call);
    Verdict verdict = work ? open_over_mpi(&self->far, &opening, NULL) : GAVE_UP;
    PyObject *done = verdict == AGREED ? PyObject_CallFunctionObjArgs(self->transfer, work, NULL) : NULL;
    Py_XDECREF(work), Py_XDECREF(done);
    return verdict == AGREED && !done ? GAVE_UP : verdict;
}

/* As `Function.leaves_to_mpi`, after an opening. */
static bool leaves_to_mpi(const Dispatcher *self) {
    const Host *host = self->memory == Py_None ? NULL : host_of(self->memory);
    uint64_t own = self->description.plan->tag, forms = 0;
    for (int rank = 0; own && rank < self->description.plans.ranks; rank++) {
        const Digest *digest = host ? &mailbox_of(host, rank, host->calls)->digest : (Digest *)(self->far.row + self->far.starts[rank]);
        uint64_t op = digest->tag & OP_BITS, earlier_op = forms & OP_BITS;
        if ((digest->tag ^ own) & ~(uint64_t)FORM_BITS || (op && earlier_op && op != earlier_op)) return false;
        forms |= digest->tag & FORM_BITS;
    }
    return forms;
}

/* An error that leaves the ranks in step is put in `error`. One that is raised breaks the ring. */
static PyObject *dispatch(Dispatcher *self, const Arguments *arguments, PyObject **error) {
    Description *call = &self->description;
    if (!describe(call, arguments)) return hand_over(self, arguments, "run", false, error);
    bool has_note = call->opening.note_bytes, has_news = false, is_bound = guess_news(call) && bind_call(call, true);
    bool needs_news = call->plan->joins || call->lacks_input;
    if (!is_bound && (!needs_news || PyErr_Occurred())) return hand_over(self, arguments, "run", false, error);
    Verdict verdict = run(self, is_bound);
    if (verdict == DISAGREED && has_note) {
        has_news = read_news(call, self->memory == Py_None ? NULL : host_of(self->memory), self->runner);
        if (PyErr_Occurred()) return NULL;
        if (has_news && !bind_call(call, false)) return hand_over(self, arguments, "run", true, error);
        if (has_news) verdict = run(self, true);
    }
    if (verdict == DISAGREED && leaves_to_mpi(self)) return Py_NewRef(Py_NotImplemented);
    if (verdict == DISAGREED) return hand_over(self, arguments, "explain", has_news, error);
    return verdict == AGREED ? deliver(call, arguments->args[OUT]) : NULL;
}

/* As `raise` does, this chains it to the exception that the caller is handling. */
static void raise_error(PyObject *error) {
    PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_DECREF(error);
}

/* Another signal may interrupt `abandon`. The failure is then kept for the next call to report. */
static bool report(Dispatcher *self, PyObject *failure) {
    PyObject *done = PyObject_CallFunctionObjArgs(self->abandon, failure, NULL);
    if (!done && !self->failure) self->failure = Py_NewRef(failure);
    Py_XDECREF(done);
    return done;
}

static PyObject *fail(Dispatcher *self) {
    PyObject *error = take_exception();
    if (!report(self, error)) Py_CLEAR(error);
    return error;
}

static bool parse(Arguments *call, PyObject *const *args, Py_ssize_t given, PyObject *keywords) {
    *call = (Arguments){args, keywords, keywords ? PyTuple_Size(keywords) : 0};
    return has_arguments(given, POSITIONAL);
}

/* It does `mark_in_step` on its errors: the others have heard of each, or else of the broken ring. */
static PyObject *enter_with(Dispatcher *self, const Arguments *call) {
    PyObject *error = NULL, *result = NULL;
    self->inside = PyThread_get_thread_ident();
    self->calls++;
    replace(&self->function, Py_NewRef(call->args[FUNCTION]));
    replace(&self->name, Py_NewRef(call->args[NAME]));
    fenv_t callers_mode;
    bool switched = use_default_float_mode(&callers_mode);
    PyObject *kept = self->failure;
    self->failure = NULL;
    if (!kept) result = dispatch(self, call, &error);
    else if (report(self, kept)) result = hand_over(self, call, "run", false, &error); /* which refuses it */
    Py_XDECREF(kept);
    if (switched) fesetenv(&callers_mode);
    if (!result && !error) error = fail(self);
    release_description(&self->description);
    self->inside = 0;
    PyObject *fields = error ? PyObject_GenericGetDict(error, NULL) : NULL;
    if (fields) PyDict_SetItemString(fields, "_in_step", Py_True), Py_DECREF(fields);
    if (error) raise_error(error);
    return result;
}

static PyObject *enter_in_order(Dispatcher *self, const Arguments *call) {
    PyObject *error = NULL, *arguments = for_python(self, call);
    PyObject *result = unpack(arguments ? PyObject_CallFunctionObjArgs(self->in_order, arguments, NULL) : NULL, &error);
    Py_XDECREF(arguments);
    if (!result && !error) error = fail(self);
    if (error) raise_error(error);
    return result;
}

/* Whether the first in the queue is a submitted call that this thread is running. */
static bool runs_task_here(Dispatcher *self) {
    static PyObject *name;
    PyObject *first = name || (name = PyUnicode_InternFromString("runner")) ? PySequence_GetItem(self->queue, 0) : NULL;
    PyObject *thread = first ? PyObject_GetAttr(first, name) : NULL;
    bool is_here = thread && PyLong_AsUnsignedLong(thread) == PyThread_get_thread_ident();
    Py_XDECREF(first), Py_XDECREF(thread);
    return is_here;
}

/* Under the GIL, looking and entering are one step. A lock would cost a third of a small call. */
static PyObject *call(Dispatcher *self, PyObject *const *args, Py_ssize_t given, PyObject *keywords) {
    Arguments arguments;
    if (!parse(&arguments, args, given, keywords)) return NULL;
    /* A traced call is timed in Python, and a callback's is told from others by its name. */
    bool is_queued = PyObject_Size(self->queue), is_watched = Py_SIZE(self->sinks) || PyDict_Size(self->origins);
    bool may_start = !self->inside && !Py_SIZE(self->refusals) && !is_watched && (!is_queued || runs_task_here(self));
    return may_start ? enter_with(self, &arguments) : enter_in_order(self, &arguments);
}

static PyObject *enter(Dispatcher *self, PyObject *const *args, Py_ssize_t given, PyObject *keywords) {
    Arguments arguments;
    if (!parse(&arguments, args, given, keywords)) return NULL;
    return self->inside ? enter_in_order(self, &arguments) : enter_with(self, &arguments);
}

/* For tests: the digest, the note and the work of a plain call, given the news; or None. */
static PyObject *describe_only(Dispatcher *self, PyObject *const *args, Py_ssize_t given, PyObject *keywords) {
    Description *call = &self->description;
    Arguments arguments;
    int64_t bytes;
    const char *news = parse(&arguments, args + 1, given - 1, keywords) ? memory_of(args[0], &bytes) : NULL;
    PyObject *answer = NULL;
    if (news && describe(call, &arguments) && append_words(&call->news, news, bytes / 8) && bind_call(call, false))
        answer = Py_BuildValue("NNN", new_bytes(&call->opening.digest, sizeof(Digest)),
                               new_bytes(call->opening.note, call->opening.note_bytes), work_for_python(call));
    release_description(call);
    return answer || PyErr_Occurred() ? answer : Py_NewRef(Py_None);
}

/* The callbacks refer back to the communicator that owns this. */
#define EACH_GIVEN(action)                                                                                \
    action(self->in_order); action(self->abandon); action(self->runner); action(self->queue);             \
    action(self->refusals); action(self->sinks); action(self->origins); action(self->arguments_type);     \
    action(self->transfer); action(self->far.exchange); action(self->memory); action(self->description.plans.python)
#define EACH_REFERENCE(action) EACH_GIVEN(action); action(self->function); action(self->name); action(self->failure)

static PyObject *dispatcher_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Dispatcher *self = (Dispatcher *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    PyObject *row, *starts;
    bool parsed = PyArg_ParseTuple(args, "OOOOO!O!O!OOOO(OOO)", &self->in_order, &self->abandon, &self->runner, &self->queue,
                                   &PyList_Type, &self->refusals, &PyList_Type, &self->sinks, &PyDict_Type, &self->origins,
                                   &self->description.plans.python, &self->arguments_type, &self->transfer, &self->memory,
                                   &self->far.exchange, &row, &starts);
    EACH_GIVEN(Py_XINCREF);
    if (parsed) self->far.row = memory_of(row, NULL), self->far.starts = (int64_t *)memory_of(starts, NULL);
    if (!parsed || PyErr_Occurred() || !open_plans(&self->description.plans)) Py_CLEAR(self);
    return (PyObject *)self;
}

static int traverse(Dispatcher *self, visitproc visit, void *arg) {
    EACH_REFERENCE(Py_VISIT);
    return 0;
}

static int drop_references(Dispatcher *self) {
    EACH_REFERENCE(Py_CLEAR);
    return 0;
}

static void dispatcher_dealloc(Dispatcher *self) {
    PyObject_GC_UnTrack(self);
    drop_references(self);
    free_description(&self->description);
    free_object(self);
}

static PyMethodDef methods[] = {
    METHOD("call", call, METH_FASTCALL | METH_KEYWORDS),
    METHOD("enter", enter, METH_FASTCALL | METH_KEYWORDS),
    METHOD("describe", describe_only, METH_FASTCALL | METH_KEYWORDS),
    {0},
};

#define FIELD(name, type) {#name, type, offsetof(Dispatcher, name), READONLY}

static PyMemberDef members[] = {
    FIELD(inside, T_ULONG), FIELD(calls, T_ULONGLONG), FIELD(function, T_OBJECT), FIELD(name, T_OBJECT), {0},
};

PyType_Spec dispatcher_spec = {
    "ringcoll._native.Dispatcher", sizeof(Dispatcher), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    (PyType_Slot[]){{Py_tp_new, dispatcher_new}, {Py_tp_dealloc, dispatcher_dealloc},
                    {Py_tp_traverse, traverse}, {Py_tp_clear, drop_references},
                    {Py_tp_methods, methods}, {Py_tp_members, members}, {0}},
};
