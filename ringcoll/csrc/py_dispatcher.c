/* Dispatcher: the twin of _calls/dispatcher.py, with a cache.
 *
 * A call whose fingerprint has a recipe runs that recipe's plan. Any other goes to Python, which
 * checks it, plans it, runs it and may hand back a recipe.
 */
#include "cache.h"
#include "float_mode.h"

/* The positional arguments of a call. Its options follow, by name. */
enum { FUNCTION, X, OUT, NAME, POSITIONAL, MOST_OPTIONS = 8 };

typedef struct {
    PyObject_HEAD
    PyObject *reasons_to_queue, *in_order, *perform, *run, *open, *memory, *abandon;
    PyObject *function, *name, *failure;
    unsigned long inside;
    unsigned long long calls;
    bool clears_later;
    Fingerprint print;
    Cache cache;
} Dispatcher;

typedef struct {
    PyObject *const *args;
    PyObject *keywords;
    Py_ssize_t option_count;
} Arguments;

static void replace(PyObject **place, PyObject *value) {
    PyObject *old = *place;
    *place = Py_NewRef(value);
    Py_XDECREF(old);
}

/* callable(function, x, out, name, options[, attempt]) */
static PyObject *forward(PyObject *callable, const Arguments *call, PyObject *attempt) {
    PyObject *const *args = call->args;
    PyObject *options = PyDict_New();
    for (Py_ssize_t i = 0; options && i < call->option_count; i++)
        if (PyDict_SetItem(options, PyTuple_GetItem(call->keywords, i), args[POSITIONAL + i]) < 0) Py_CLEAR(options);
    if (!options) return NULL;
    PyObject *result =
        PyObject_CallFunctionObjArgs(callable, args[FUNCTION], args[X], args[OUT], args[NAME], options, attempt, NULL);
    Py_DECREF(options);
    return result;
}

/* Sorting a large group's addresses would take longer than reducing it, and they seldom change. */
static bool are_separate(Entry *entry, const Fingerprint *print) {
    Py_ssize_t count = print->input_count, same = 0;
    if (count < 2 || print->leaf_count == count) return true;
    while (entry && same < 2 * count && entry->separate[same] == print->leaves[same].start) same++;
    if (same == 2 * count) return true;
    if (members_overlap(print->leaves, print->leaves + count, count)) return false;
    for (Py_ssize_t i = 0; entry && i < 2 * count; i++) entry->separate[i] = print->leaves[i].start;
    return true;
}

/* `how` is None, the (shape, dtype) of an array, or a function of the input. */
static PyObject *new_output(PyObject *how, PyObject *input) {
    if (!PyTuple_CheckExact(how))
        return how == Py_None ? Py_NewRef(how) : PyObject_CallFunctionObjArgs(how, input, NULL);
    PyObject *shape = PyTuple_GetItem(how, 0);
    npy_intp lengths[NPY_MAXDIMS];
    int ndim = (int)PyTuple_Size(shape);
    for (int i = 0; i < ndim; i++) lengths[i] = integer_at(shape, i);
    PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef(PyTuple_GetItem(how, 1));
    return PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, lengths, NULL, NULL, 0, NULL);
}

/* Of the leaves from `first` on. */
static PyObject *list_of(const Fingerprint *print, Py_ssize_t first) {
    PyObject *list = PyList_New(print->leaf_count - first);
    for (Py_ssize_t i = first; list && i < print->leaf_count; i++)
        PyList_SetItem(list, i - first, Py_NewRef(print->leaves[i].object));
    return list;
}

/* `outputs` is where they start among the leaves. New ones are in the plan's order already. */
static Verdict run(Dispatcher *self, const Entry *entry, uint64_t name, Py_ssize_t outputs) {
    const Plan *plan = &entry->plan;
    const Leaf *leaves = self->print.leaves;
    int64_t count = plan->layout->count;
    char *few[2 * 16];
    Work local = {plan->schedule, plan->layout, {few, few + 16}}, *work = &local;
    WorkObject *bound = NULL;
    if (count > 16 || self->memory == Py_None) {
        if (!(bound = new_work(plan, name, list_of(&self->print, 0)))) return GAVE_UP;
        work = &bound->work;
    }
    for (int64_t i = 0; i < count; i++) {
        Py_ssize_t index = leaf_index(entry, i);
        work->arrays[INPUT][i] = leaves[index].start;
        work->arrays[OUTPUT][i] = leaves[outputs + (entry->new_outputs == Py_None ? index : i)].start;
    }
    Verdict verdict;
    if (self->memory != Py_None) {
        Opening opening = plan->opening;
        opening.digest.name = name;
        verdict = run_in_shared_memory(self->memory, &opening, work);
    } else {
        /* A fold is nothing but its opening, and one Python frame is a tenth of its time. */
        PyObject *digest = PyBytes_FromStringAndSize((char *)&bound->opening.digest, sizeof(Digest));
        PyObject *agreed = !digest               ? NULL
                           : plan->schedule->folds ? PyObject_CallFunctionObjArgs(self->open, digest, plan->note, bound, NULL)
                                                   : PyObject_CallFunctionObjArgs(self->run, bound, NULL);
        Py_XDECREF(digest);
        Py_XDECREF(agreed);
        verdict = !agreed ? GAVE_UP : agreed == Py_True ? AGREED : DISAGREED;
    }
    Py_XDECREF((PyObject *)bound);
    return verdict;
}

static PyObject *deliver(Dispatcher *self, const Entry *entry, const Arguments *call, Py_ssize_t outputs) {
    const Fingerprint *print = &self->print;
    bool fresh = entry->new_outputs != Py_None;
    if (!fresh && print->has_tensors && !mark_written(print->leaves + outputs, print->input_count)) return NULL;
    PyObject *x = call->args[X], *value;
    if (fresh && (PyList_CheckExact(x) || PyTuple_CheckExact(x) || PyDict_CheckExact(x))) value = list_of(print, outputs);
    else value = Py_NewRef(fresh ? print->leaves[outputs].object : call->args[OUT]);
    if (entry->deliver == Py_None) return value;
    PyObject *result = value ? PyObject_CallFunctionObjArgs(entry->deliver, value, NULL) : NULL;
    Py_XDECREF(value);
    return result;
}

/* Null if Python must take the call. Unless it has been `opened`, no other rank knows of it yet. */
static PyObject *repeat(Dispatcher *self, const Entry *entry, const Arguments *call, bool *opened) {
    Fingerprint *print = &self->print;
    uint64_t name = 0;
    if (call->args[NAME] != Py_None) {
        Py_ssize_t size;
        const char *text = PyUnicode_AsUTF8AndSize(call->args[NAME], &size);
        if (!text) return PyErr_Clear(), NULL; /* Python says what is wrong, or copes */
        name = hash_bytes(text, size);
    }
    if (print->largest_integer > entry->most_integer || !cast_integers(print, entry->integer_dtype)) return NULL;
    Py_ssize_t given = print->leaf_count, outputs = entry->new_outputs == Py_None ? print->input_count : given;
    bool made = true;
    for (Py_ssize_t i = 0; made && entry->new_outputs != Py_None && i < print->input_count; i++)
        made = add_output(print, new_output(PyList_GetItem(entry->new_outputs, i), print->leaves[leaf_index(entry, i)].object));
    if (made) {
        *opened = true;
        if (run(self, entry, name, outputs) == AGREED) return deliver(self, entry, call, outputs);
    }
    while (print->leaf_count > given) Py_DECREF(print->leaves[--print->leaf_count].object);
    return NULL;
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

/* The fields of an Outcome, in _calls/executor.py. It takes over the reference. */
enum { RESULT, ERROR, RECIPE };

static PyObject *unpack(PyObject *outcome, PyObject **error) {
    if (!outcome) return NULL;
    bool failed = PyTuple_GetItem(outcome, ERROR) != Py_None;
    PyObject *value = Py_XNewRef(PyTuple_GetItem(outcome, failed ? ERROR : RESULT));
    Py_DECREF(outcome);
    if (failed) *error = value;
    return failed ? NULL : value;
}

/* An error that leaves the ranks in step is put in `error`. One that is raised breaks the ring. */
static PyObject *dispatch(Dispatcher *self, const Arguments *call, PyObject **error) {
    PyObject *options[1 + MOST_OPTIONS] = {call->args[FUNCTION]};
    memcpy(options + 1, call->args + POSITIONAL, call->option_count * sizeof(PyObject *));
    Fingerprint *print = &self->print;
    bool known = take_fingerprint(print, call->args[X], call->args[OUT], options, 1 + call->option_count);
    Entry *entry = known ? find_entry(&self->cache, print) : NULL;
    known = known && are_separate(entry, print);
    bool opened = false;
    PyObject *result = known && entry ? repeat(self, entry, call, &opened) : NULL;
    if (result) note_service(&self->cache, entry);
    if (result || (PyErr_Occurred() && (opened || !PyErr_ExceptionMatches(PyExc_Exception)))) return result;

    /* An exception so far may be a signal handler's, which Python would not meet a second time. */
    PyObject *attempt = PyErr_Occurred() ? take_exception() : PyBool_FromLong(opened);
    PyObject *outcome = forward(self->perform, call, attempt);
    Py_DECREF(attempt);
    PyObject *recipe = outcome ? PyTuple_GetItem(outcome, RECIPE) : Py_None;
    if (recipe != Py_None && known && (entry || is_worth_keeping(&self->cache, print))) {
        PyObject *held = known_by_identity(print, options, 1 + call->option_count);
        if (!held || !add_entry_for(&self->cache, print, recipe, held)) Py_CLEAR(outcome);
        Py_XDECREF(held);
    }
    return unpack(outcome, error);
}

static void raise_error(PyObject *error) {
    PyErr_Restore(Py_NewRef((PyObject *)Py_TYPE(error)), error, PyException_GetTraceback(error));
}

/* Another signal may interrupt `abandon`. The failure is then kept for the next call to report. */
static bool report(Dispatcher *self, PyObject *failure) {
    PyObject *done = PyObject_CallFunctionObjArgs(self->abandon, failure, NULL);
    if (!done && !self->failure) self->failure = Py_NewRef(failure);
    Py_XDECREF(done);
    return done;
}

static bool report_kept_failure(Dispatcher *self) {
    PyObject *failure = self->failure;
    self->failure = NULL;
    bool done = !failure || report(self, failure);
    Py_XDECREF(failure);
    return done;
}

static PyObject *fail(Dispatcher *self) {
    PyObject *error = take_exception();
    self->clears_later = true;
    if (!report(self, error)) Py_CLEAR(error);
    return error;
}

static bool parse(Arguments *call, PyObject *const *args, Py_ssize_t given, PyObject *keywords) {
    *call = (Arguments){args, keywords, keywords ? PyTuple_Size(keywords) : 0};
    return has_arguments(given, POSITIONAL) && (call->option_count <= MOST_OPTIONS || PyErr_BadArgument());
}

static PyObject *enter_with(Dispatcher *self, const Arguments *call) {
    PyObject *error = NULL, *result = NULL;
    self->inside = PyThread_get_thread_ident();
    self->calls++;
    replace(&self->function, call->args[FUNCTION]);
    replace(&self->name, call->args[NAME]);
    fenv_t callers_mode;
    bool switched = use_default_float_mode(&callers_mode);
    if (report_kept_failure(self)) result = dispatch(self, call, &error);
    if (switched) fesetenv(&callers_mode);
    if (!result && !error) error = fail(self);
    release_leaves(&self->print);
    if (self->clears_later) clear_cache(&self->cache);
    self->clears_later = false;
    self->inside = 0;
    if (error) raise_error(error);
    return result;
}

static PyObject *enter_in_order(Dispatcher *self, const Arguments *call) {
    PyObject *error = NULL, *result = unpack(forward(self->in_order, call, NULL), &error);
    if (!result && !error) error = fail(self);
    if (error) raise_error(error);
    return result;
}

static bool must_queue(Dispatcher *self) {
    for (Py_ssize_t i = 0; i < Py_SIZE(self->reasons_to_queue); i++)
        if (PyObject_Size(PyTuple_GetItem(self->reasons_to_queue, i))) return true;
    return self->inside;
}

/* Under the GIL, looking and entering are one step. A lock would cost a third of a small call. */
static PyObject *call(Dispatcher *self, PyObject *const *args, Py_ssize_t given, PyObject *keywords) {
    Arguments arguments;
    if (!parse(&arguments, args, given, keywords)) return NULL;
    return must_queue(self) ? enter_in_order(self, &arguments) : enter_with(self, &arguments);
}

static PyObject *enter(Dispatcher *self, PyObject *const *args, Py_ssize_t given, PyObject *keywords) {
    Arguments arguments;
    if (!parse(&arguments, args, given, keywords)) return NULL;
    return self->inside ? enter_in_order(self, &arguments) : enter_with(self, &arguments);
}

static PyObject *clear(Dispatcher *self, PyObject *Py_UNUSED(ignored)) {
    if (self->inside) self->clears_later = true;
    else clear_cache(&self->cache);
    Py_RETURN_NONE;
}

static PyObject *dispatcher_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"reasons_to_queue", "in_order", "perform", "abandon", "run", "open", "memory", NULL};
    PyObject *reasons, *in_order, *on_miss, *abandon, *run_work, *open, *memory;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!OOOOOO", names, &PyTuple_Type, &reasons, &in_order, &on_miss,
                                     &abandon, &run_work, &open, &memory))
        return NULL;
    Dispatcher *self = (Dispatcher *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->reasons_to_queue = Py_NewRef(reasons), self->in_order = Py_NewRef(in_order), self->perform = Py_NewRef(on_miss);
    self->abandon = Py_NewRef(abandon), self->run = Py_NewRef(run_work), self->memory = Py_NewRef(memory);
    self->open = Py_NewRef(open);
    return (PyObject *)self;
}

/* The callbacks refer back to the communicator that owns this. */
#define EACH_REFERENCE(action)                                                                     \
    action(self->reasons_to_queue); action(self->in_order); action(self->perform);                 \
    action(self->memory); action(self->abandon); action(self->function); action(self->name);       \
    action(self->failure); action(self->open); action(self->run)

static int traverse(Dispatcher *self, visitproc visit, void *arg) {
    EACH_REFERENCE(Py_VISIT);
    return 0;
}

static int drop_references(Dispatcher *self) {
    clear_cache(&self->cache);
    EACH_REFERENCE(Py_CLEAR);
    return 0;
}

static void dispatcher_dealloc(Dispatcher *self) {
    PyObject_GC_UnTrack(self);
    drop_references(self);
    PyMem_Free(self->print.words);
    PyMem_Free(self->print.leaves);
    free_object(self);
}

static PyMethodDef methods[] = {
    METHOD("call", call, METH_FASTCALL | METH_KEYWORDS),
    METHOD("enter", enter, METH_FASTCALL | METH_KEYWORDS),
    METHOD("clear", clear, METH_NOARGS),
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
