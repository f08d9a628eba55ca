/* Stage 1 of a call: from the arguments to a plan, the operands, a digest and a note. */
#include "describe.h"

static bool read_integer(PyObject *value, int64_t *integer) {
    if (!PyLong_CheckExact(value) && !PyArray_IsScalar(value, Integer)) return false;
    int overflow;
    *integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow && (*integer != -1 || !PyErr_Occurred());
}

/* One for each rank. */
static bool read_lengths(Description *self, PyObject *value, Vector *vector) {
    PyArrayObject *array = PyArray_CheckExact(value) ? (PyArrayObject *)value : NULL;
    bool is_plain = array ? PyArray_NDIM(array) == 1 && PyArray_TYPE(array) == NPY_INT64 && PyArray_ISCARRAY_RO(array)
                          : PyList_CheckExact(value) || PyTuple_CheckExact(value);
    int ranks = self->plans.ranks;
    int64_t *lengths = is_plain && PyObject_Size(value) == ranks ? EXTEND(vector, ranks, int64_t) : NULL;
    for (int rank = 0; lengths && rank < ranks; rank++) {
        PyObject *item = array ? NULL : member_of(value, rank);
        if (array) lengths[rank] = ((int64_t *)PyArray_DATA(array))[rank];
        if (!(array || (item && read_integer(item, lengths + rank))) || lengths[rank] < 0) return false;
    }
    return lengths;
}

static bool read_option(Description *self, Signature *signature, PyObject *key, PyObject *value) {
    enum { OP, WIDE, AXIS, ROOT, SIZES, RETURN_SIZES, CONCAT_AXIS, EXCLUSIVE, ARRIVING, MAY_OVERLAP, OPTIONS };
    static const char *const names[] = {"op", "wide", "axis", "root", "sizes", "return_sizes", "concat_axis",
                                        "exclusive", "arriving", "may_overlap"};
    static PyObject *keys[OPTIONS];
    for (int i = 0; !keys[OPTIONS - 1] && i < OPTIONS; i++) keys[i] = PyUnicode_InternFromString(names[i]);
    int option = 0;
    while (option < OPTIONS && key != keys[option]) option++;
    switch (option) {
    case OP: return (signature->op = value);
    case WIDE: return PyBool_Check(signature->wide = value);
    case EXCLUSIVE: return PyBool_Check(signature->exclusive = value);
    case ROOT: return read_integer(value, &signature->root);
    case AXIS: return read_integer(value, &self->axis);
    case CONCAT_AXIS: return !(self->has_concat_axis = value != Py_None) || read_integer(value, &self->concat_axis);
    case RETURN_SIZES: return (self->return_sizes = value == Py_True) || value == Py_False;
    case ARRIVING: return value == Py_None || read_lengths(self, value, &self->arriving);
    case SIZES:
        self->is_balanced = PyUnicode_CheckExact(value) && !PyUnicode_CompareWithASCIIString(value, "balanced");
        return !(self->has_own_sizes = value != Py_None) || self->is_balanced || read_lengths(self, value, &self->sizes);
    default: return option == MAY_OVERLAP;
    }
}

/* Sorting starts from the previous call's order, which is right if the keys have not changed. */
static inline bool put_in_order(Description *self, Side side) {
    int64_t count = self->operands.sides[side].count;
    Key *keys = keys_for(self->order + side, count, self->operands.has_keys);
    if (!keys || !self->operands.has_keys) return keys;
    for (int64_t i = 0; i < count; i++) keys[i].value = operand_at(&self->operands, side, keys[i].index)->place;
    sort_keys(keys, count);
    return true;
}

static inline bool add_word(Vector *words, int64_t word) {
    int64_t *added = EXTEND(words, 1, int64_t);
    if (added) *added = word;
    return added;
}

/* A root's news. The lengths of its chunks follow the shape, and then its dtype. */
enum { KIND, NDIM, SHAPE };

static bool write_roots_input(Description *self, const Operand *x, const Split *split, PyObject *packed) {
    int chunks = split->cut == ANY ? 0 : self->plans.ranks;
    int64_t *words = EXTEND(&self->note, SHAPE + x->ndim + chunks + Py_SIZE(packed) / 8, int64_t);
    if (!words) return false;
    words[KIND] = x->kind, words[NDIM] = x->ndim;
    copy_words(words + SHAPE, split->shape, x->ndim);
    for (int rank = 0; rank < chunks; rank++) words[SHAPE + x->ndim + rank] = chunk_length(split, rank);
    copy_words(words + SHAPE + x->ndim + chunks, PyBytes_AsString(packed), Py_SIZE(packed) / 8);
    return true;
}

/* It also gives each input its kernel, checks each output's, and writes this rank's news. */
static bool take_digest(Description *self) {
    Plan *plan = self->plan;
    uint64_t hash = mix(mix(HASH_START, plan->digest), self->is_dict);
    for (int64_t index = 0; index < self->count; index++) {
        Operand *x = operand_in_order(self, INPUT, index);
        const Operand *out = self->has_out ? operand_in_order(self, self->output_side, index) : NULL;
        const Kernel *kernel = out ? kernel_for(&self->plans, plan, out) : NULL;
        if (out && (!kernel || kernel->has_gaps || out->place != x->place)) return false;
        long long wanted = out ? kernel->digest : 0;
        Split split;
        if (!(kernel = kernel_for(&self->plans, plan, x)) || (out && kernel->digest != wanted) || !split_of(self, x, &split))
            return false;
        x->loop_type = kernel->loop_type, x->room = plan->op == COPY ? 1 : kernel->room;

        hash = mix(mix(mix(mix(mix(hash, kernel->digest), x->place), split.ndim), split.cut), split.joined);
        for (int axis = 0; axis < split.ndim; axis++) hash = mix(hash, axis == split.joined ? ANY : split.shape[axis]);
        for (int rank = 0; split.cut != ANY && rank < self->plans.ranks; rank++) {
            if (split.cut != split.joined) hash = mix(hash, chunk_length(&split, rank));
            else if (!add_word(&self->note, chunk_length(&split, rank))) return false;
        }
        if (plan->joins && split.cut != split.joined && !add_word(&self->note, split.shape[split.joined])) return false;
        if (follows_root(plan) && !self->lacks_input && !write_roots_input(self, x, &split, kernel->packed)) return false;
    }
    self->base = hash;
    return true;
}

static void address_note(Description *self) {
    const Plan *plan = self->plan;
    int64_t *words = self->note.items, count = plan->joins || plan->is_root ? self->note.count : 1;
    self->short_note[0] = words[0] = plan->joins ? self->base : (uint64_t)plan->digest;
    self->short_note[1] = 8 - 8 * count;
    bool fits = 8 * count <= NOTE_BYTES;
    self->opening.note = (char *)(fits ? words : self->short_note);
    self->opening.note_bytes = !plan->joins && !follows_root(plan) ? 0 : fits ? 8 * count : 16;
}

static inline bool read_side(Description *self, PyObject *value, Side side) {
    Operands *operands = &self->operands;
    return (self->plan->is_grouped ? read_group(operands, value, side) : read_value(operands, value, side, HASH_START)) &&
           put_in_order(self, side);
}

static bool writes_per_host_array(const Description *self) {
    enum { START, END };
    PyObject *arrays = self->plans.per_host_arrays;
    for (int64_t i = 0; Py_SIZE(arrays) && i < self->count; i++) {
        int64_t address = operand_at(&self->operands, self->output_side, i)->span.start;
        for (Py_ssize_t low = 0, high = Py_SIZE(arrays); low < high;) {
            Py_ssize_t middle = (low + high) / 2;
            PyObject *array = PyList_GetItem(arrays, middle);
            if (address < integer_at(array, START)) high = middle;
            else if (address < integer_at(array, END)) return true;
            else low = middle + 1;
        }
    }
    return false;
}

bool describe(Description *self, const Arguments *arguments) {
    PyObject *x = arguments->args[X], *out = arguments->args[OUT], *name = arguments->args[NAME];
    Signature signature = {arguments->args[FUNCTION]};
    self->has_concat_axis = self->is_balanced = self->has_own_sizes = self->return_sizes = false;
    self->axis = self->sizes.count = self->arriving.count = self->note.count = self->news.count = 0;
    self->opening.digest.tag = 0;
    if (name != Py_None && !(PyUnicode_Check(name) && hash_text(name, &self->opening.digest.tag))) return false;
    for (Py_ssize_t i = 0; i < arguments->option_count; i++)
        if (!read_option(self, &signature, PyTuple_GetItem(arguments->keywords, i), arguments->args[POSITIONAL + i])) return false;
    const Plan *plan = self->plan = plan_for(&self->plans, &signature, arguments);
    if (!plan || !add_word(&self->note, 0)) return false;
    if (plan->tag) self->opening.digest.tag = plan->tag;

    Operands *operands = &self->operands;
    self->has_out = out != Py_None && (plan->is_root || !plan->only_root_keeps);
    self->output_side = self->has_out && out == x ? INPUT : OUTPUT;
    self->lacks_input = x == Py_None && follows_root(plan) && !plan->is_root;
    self->is_dict = PyDict_Check(x);
    operands->python = self->plans.python;
    operands->most_integer = plan->most_integer, operands->integer_type = plan->integer_type;
    operands->is_written[INPUT] = self->output_side == INPUT, operands->is_written[OUTPUT] = self->has_out;
    operands->keeps_nodes = !self->has_out;
    if (!self->lacks_input && !read_side(self, x, INPUT)) return false;
    self->count = self->lacks_input ? 1 : operands->sides[INPUT].count;
    if (self->has_out && out != x &&
        !(PyDict_Check(out) == self->is_dict && read_side(self, out, OUTPUT) && operands->sides[OUTPUT].count == self->count))
        return false;
    if ((self->has_out && writes_per_host_array(self)) || (!self->lacks_input && !take_digest(self))) return false;
    address_note(self);
    return true;
}

bool adopt(Description *self) {
    const int64_t *words = self->news.items, chunks = self->plan->cuts ? self->plans.ranks : 0;
    if (words[NDIM] > MOST_AXES) return false;
    const int64_t *packed = words + SHAPE + words[NDIM] + chunks;
    Py_ssize_t bytes = 8 * (words + self->news.count - packed);
    uint64_t key = mix_words(mix(HASH_START, words[KIND]), packed, bytes / 8);
    if (!self->example || key != self->example_key)
        replace(&self->example, PyObject_CallMethod(self->plans.python, "example", "iN", (int)words[KIND], new_bytes(packed, bytes)));
    self->example_key = key;
    release_side(&self->operands, INPUT);
    if (!self->example || !read_side(self, self->example, INPUT)) return false;
    Operand *x = operand_at(&self->operands, INPUT, 0);
    x->kind = words[KIND], x->data = NULL;
    if (!self->has_own_sizes) self->sizes.count = 0;
    return (self->has_own_sizes || append_words(&self->sizes, words + SHAPE + words[NDIM], chunks)) &&
           set_shape(&self->operands, x, words[NDIM], words + SHAPE) && take_digest(self);
}

static void free_vectors(Description *self) {
    Operands *operands = &self->operands;
    Vector *vectors[] = {operands->sides + INPUT, operands->sides + OUTPUT, &operands->dimensions, &operands->nodes,
                         self->order + INPUT, self->order + OUTPUT, &self->sizes, &self->arriving, &self->note,
                         &self->news, &self->spans, &self->span_order, &self->memory};
    for (size_t i = 0; i < sizeof vectors / sizeof *vectors; i++) free_vector(vectors[i]);
}

void release_description(Description *self) {
    enum { MOST_KEPT_BYTES = 24 << 20, BYTES_PER_OPERAND = 200 };
    Operands *operands = &self->operands;
    release_operands(operands);
    int64_t count = operands->sides[INPUT].room + operands->sides[OUTPUT].room + operands->nodes.room / 8;
    if (count * BYTES_PER_OPERAND + self->memory.room + 8 * self->news.room > MOST_KEPT_BYTES) free_vectors(self);
}

void free_description(Description *self) {
    free_vectors(self);
    for (int i = 0; i < GUESSES; i++) free_vector(&self->guesses[i].news);
    clear_plans(&self->plans);
    Py_CLEAR(self->example);
}
