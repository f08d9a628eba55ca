/* Applies a call's plan to its shapes and its memory, and gives back its result. */
#include "describe.h"

#include <math.h>

/* From this size on, a second opening costs less than a hundredth of a call. */
enum { MOST_GUESSED_BYTES = 1 << 20 };

/* The lengths that arrive from the ranks, for one tensor. */
typedef struct {
    const int64_t *first;
    int64_t stride;
} Arriving;

static Arriving arriving_for(const Description *self, const Split *split, int64_t index) {
    const int64_t *news = self->news.items;
    return (Arriving){news + (split->cut == split->joined ? self->plans.rank : index), self->note.count - 1};
}

static inline int64_t product(const npy_intp *shape, int from, int to) {
    uint64_t count = 1;
    while (from < to) count *= shape[from++];
    return count;
}

/* Along `axis`, into the split's chunks or else those that arrive. With no axis, it is one chunk. */
static inline void set_cut(Cut *cut, const npy_intp *shape, int ndim, int axis, int64_t unit, int ranks,
                           const Split *split, Arriving arriving) {
    int64_t *starts = cut->starts;
    cut->rows = product(shape, 0, axis);
    unit *= product(shape, axis + 1, ndim);
    starts[0] = 0, starts[1] = unit;
    for (int rank = 0; axis != ANY && rank < ranks; rank++)
        starts[rank + 1] = starts[rank] + unit * (split ? chunk_length(split, rank) : arriving.first[rank * arriving.stride]);
}

static bool give_output(Description *self, const Operand *x, Operand *out, int ndim, const npy_intp *shape) {
    if (!self->has_out) return make_output(&self->operands, out, x, ndim, shape);
    const npy_intp *given = shape_of(&self->operands, out);
    bool fits = out->ndim == ndim, is_whole = !self->plan->cuts && !self->plan->joins;
    for (int axis = 0; fits && axis < ndim; axis++) fits = given[axis] == shape[axis];
    if (!fits || !out->view) return fits;
    if (out == x) return is_whole;
    if (!is_whole || !x->buffer || x->kind != out->kind) return make_output(&self->operands, out, x, ndim, shape);
    /* These read each element before they write it, so the copy of the input can take the result.
     * A tensor's copy holds its bits as integers, which NumPy would convert for an array. */
    replace(&out->buffer, Py_NewRef(x->buffer));
    out->data = x->data;
    return true;
}

static inline bool bind_tensor(Description *self, int64_t index, int64_t *guessed_bytes, bool is_laid_out) {
    const Plan *plan = self->plan;
    const Operand *x = operand_in_order(self, INPUT, index);
    int ranks = self->plans.ranks;
    Split split;
    split_of(self, x, &split);
    Arriving arriving = plan->joins ? arriving_for(self, &split, index) : (Arriving){0};
    npy_intp shape[MOST_AXES];
    copy_words(shape, split.shape, split.ndim);
    if (plan->cuts) shape[split.cut] = chunk_length(&split, self->plans.rank);
    if (plan->joins) shape[split.joined] = 0;
    for (int rank = 0; plan->joins && rank < ranks; rank++) {
        int64_t length = arriving.first[rank * arriving.stride];
        if (self->arriving.count && length != ((int64_t *)self->arriving.items)[rank]) return false;
        if (__builtin_add_overflow(shape[split.joined], length, shape + split.joined)) return false;
    }
    int64_t elements = product(shape, 0, split.ndim);
    if (guessed_bytes && (*guessed_bytes += elements * x->itemsize) > MOST_GUESSED_BYTES) return false;

    Operand *out = NULL;
    if (self->has_out) out = operand_in_order(self, self->output_side, index);
    else if (self->operands.sides[OUTPUT].count) out = operand_at(&self->operands, OUTPUT, x - operand_at(&self->operands, INPUT, 0));
    if (out && !give_output(self, x, out, split.ndim, shape)) return false;
    self->work.arrays[INPUT][index] = x->data, self->work.arrays[OUTPUT][index] = out ? out->data : NULL;
    if (is_laid_out) return true;

    Tensor *tensor = self->layout.tensors + index;
    int64_t unit = plan->op == COPY ? x->itemsize : 1; /* what is only moved is moved as bytes */
    tensor->type = x->loop_type, tensor->itemsize = plan->op == COPY ? 1 : x->itemsize, tensor->room = x->room;
    if (plan->flattens) {
        Split flat = {.share = elements / ranks, .extra = elements % ranks};
        set_cut(tensor->cuts + INPUT, NULL, 1, 0, unit, ranks, &flat, arriving);
        tensor->cuts[OUTPUT] = tensor->cuts[INPUT];
    } else {
        set_cut(tensor->cuts + INPUT, split.shape, split.ndim, split.cut, unit, ranks, &split, arriving);
        set_cut(tensor->cuts + OUTPUT, shape, split.ndim, split.joined, unit, ranks, NULL, arriving);
    }
    return true;
}

/* Whether the output is exactly its input, or the one is this rank's chunk of the other. */
static bool is_in_place(const Description *self, const Operand *x, const Operand *out, const Tensor *tensor) {
    const Plan *plan = self->plan;
    if (plan->cuts && plan->joins) return false; /* it would write chunks that it has not yet sent */
    PyArrayObject *read = (PyArrayObject *)x->view, *written = (PyArrayObject *)out->view;
    if (read || written)
        return read && written && !plan->cuts && !plan->joins && PyArray_DATA(read) == PyArray_DATA(written) &&
               PyArray_NDIM(read) == PyArray_NDIM(written) &&
               !memcmp(PyArray_STRIDES(read), PyArray_STRIDES(written), PyArray_NDIM(read) * sizeof(npy_intp));
    const Span *whole = plan->joins ? &out->span : &x->span, *part = plan->joins ? &x->span : &out->span;
    const Cut *cut = tensor->cuts + (plan->joins ? OUTPUT : INPUT);
    int64_t offset = plan->cuts || plan->joins ? cut->starts[self->plans.rank] * tensor->itemsize : 0;
    return part->start == whole->start + offset && (cut->rows == 1 || part->end == whole->end + offset);
}

static bool outputs_are_separate(Description *self) {
    self->spans.count = 0;
    Span *spans = EXTEND(&self->spans, 2 * self->count, Span), *next = spans;
    for (int64_t index = 0; spans && index < self->count; index++) {
        const Operand *x = operand_in_order(self, INPUT, index), *out = operand_in_order(self, self->output_side, index);
        bool in_place = !self->lacks_input && is_in_place(self, x, out, self->layout.tensors + index);
        *next = in_place && self->plan->cuts ? x->span : out->span;
        next->written = true;
        next += next->end != next->start;
        if (!in_place && x->span.end != x->span.start) *next++ = x->span;
    }
    if (!spans || next - spans < 2) return spans;
    if (next - spans == 2 && (spans[0].end <= spans[1].start || spans[1].end <= spans[0].start)) return true;
    Key *keys = keys_for(&self->span_order, next - spans, true);
    return keys && are_separate(spans, keys, next - spans);
}

/* In an all-to-all, the bytes of the longest chunk on any rank; or -1 if all ranks' layouts are alike. */
static int64_t longest_anywhere(const Description *self) {
    const int64_t *news = self->news.items, row = self->note.count - 1;
    int64_t longest = 0, longest_cut = 0, rest = operand_at(&self->operands, INPUT, 0)->itemsize;
    bool is_even = true;
    for (int64_t i = 0; i < self->news.count; i++) {
        longest = larger(longest, news[i]);
        is_even &= i < row || news[i] == news[i - row];
    }
    if (is_even) return -1;
    Split split;
    split_of(self, operand_at(&self->operands, INPUT, 0), &split);
    for (int axis = 0; axis < split.ndim; axis++) rest *= axis == split.cut || axis == split.joined ? 1 : split.shape[axis];
    for (int rank = 0; rank < self->plans.ranks; rank++) longest_cut = larger(longest_cut, chunk_length(&split, rank));
    return rest * longest * (split.cut == split.joined ? 1 : longest_cut);
}

static bool start_layout(Description *self) {
    const Plan *plan = self->plan;
    Layout *layout = &self->layout;
    layout->count = self->count, layout->op = plan->op;
    layout->sides[INPUT].chunks = self->count && (plan->flattens || plan->cuts) ? self->plans.ranks : 1;
    layout->sides[OUTPUT].chunks = self->count && (plan->flattens || plan->joins) ? self->plans.ranks : 1;
    self->layouts_digest = self->memory.count = 0, self->work.layout = layout;
    char *memory = EXTEND(&self->memory, layout_bytes(layout), char);
    if (memory) place_layout(layout, self->work.arrays, memory);
    return memory;
}

bool bind_call(Description *self, bool is_guess) {
    Plan *plan = self->plan;
    if (self->lacks_input && !adopt(self)) return false;
    if (plan->joins && !has_own_row(self, self->plans.rank)) return false;
    self->opening.digest.call = mix_words(mix(HASH_START, self->base), self->news.items, self->news.count);
    if (!self->has_out) release_side(&self->operands, OUTPUT);
    if (!self->has_out && (plan->is_root || !plan->only_root_keeps)) {
        Operand *outputs = EXTEND(self->operands.sides + OUTPUT, self->count, Operand);
        if (!outputs) return false;
        for (int64_t i = 0; i < self->count; i++) outputs[i].value = outputs[i].view = outputs[i].buffer = NULL;
    }

    Layout *layout = &self->layout;
    bool is_laid_out = self->memory.count && self->layouts_digest == self->opening.digest.call;
    if (!is_laid_out && !start_layout(self)) return false;
    int64_t guessed_bytes = 0;
    bool is_limited = is_guess && !self->has_out && (plan->joins || self->lacks_input);
    for (int64_t index = 0; index < self->count; index++)
        if (!bind_tensor(self, index, is_limited ? &guessed_bytes : NULL, is_laid_out)) return false;
    if (self->has_out && !outputs_are_separate(self)) return false;
    if (is_laid_out) return true;

    fuse(layout);
    int64_t longest = plan->cuts && plan->joins ? longest_anywhere(self) : -1;
    int algorithm = longest < 0 ? choose_schedule(&self->plans, plan, payload_bytes(layout), longest_chunk(layout))
                                : choose_schedule(&self->plans, plan, INFINITY, longest);
    if (algorithm < 0) return false;
    self->schedule = plan->schedules[algorithm], self->work.schedule = plan->compiled[algorithm];
    self->layouts_digest = self->opening.digest.call;
    return true;
}

static PyObject *with_sizes(const Description *self, PyObject *result) {
    Split split;
    split_of(self, operand_at(&self->operands, INPUT, 0), &split);
    Arriving arriving = arriving_for(self, &split, 0);
    PyObject *sizes = PyList_New(self->plans.ranks);
    for (int rank = 0; sizes && rank < self->plans.ranks; rank++) {
        PyObject *size = PyLong_FromLongLong(arriving.first[rank * arriving.stride]);
        if (!size || PyList_SetItem(sizes, rank, size) < 0) Py_CLEAR(sizes);
    }
    return Py_BuildValue("NN", result, sizes);
}

static void fill_with_identity(const Description *self, const Operand *output) {
    const Operand *x = operand_at(&self->operands, INPUT, 0);
    const char *identity = PyBytes_AsString(self->plan->kernels[x->type].packed);
    for (int64_t i = product(shape_of(&self->operands, x), 0, x->ndim); i--;)
        memcpy(output->data + i * x->itemsize, identity, x->itemsize);
}

PyObject *deliver(Description *self, PyObject *out) {
    Operands *operands = &self->operands;
    const Operand *outputs = operand_at(operands, self->output_side, 0);
    if (self->plan->gives_identity) fill_with_identity(self, outputs);
    for (int64_t i = 0; self->has_out && i < self->count; i++)
        if (outputs[i].view && PyArray_CopyInto((PyArrayObject *)outputs[i].view, (PyArrayObject *)outputs[i].buffer) < 0)
            return NULL;
    if (self->has_out && operands->has_tensors && !mark_written(outputs, self->count)) return NULL;
    if (self->plan->only_root_keeps && !self->plan->is_root) Py_RETURN_NONE;
    PyObject *result = self->has_out ? Py_NewRef(out) : rebuild(operands);
    return result && self->return_sizes ? with_sizes(self, result) : result;
}
