/* A plain call, as C describes it and binds it to its plan. The memory is reused from call to call.
 *
 * Each file is the twin of its namesake in _calls/. Whatever it does not accept goes to Python.
 */
#pragma once

#include "plans.h"

enum { ANY = -1, GUESSES = 64 };

/* As in _calls/shapes.py. Unless the lengths are listed, the first `extra` are `share` + 1. */
typedef struct {
    const npy_intp *shape;
    int ndim, cut, joined;
    const int64_t *lengths;
    int64_t share, extra;
} Split;

typedef struct {
    Plans plans;
    Plan *plan;
    Operands operands;
    int64_t count, axis, concat_axis;
    bool has_concat_axis, is_balanced, has_own_sizes, return_sizes, is_dict, has_out, lacks_input;
    Side output_side;       /* of the operands: INPUT if out is x */
    Vector sizes, arriving; /* empty unless given */
    Vector order[SIDES];    /* Keys: the operands, in the order that all ranks share */
    uint64_t base;          /* the digest, before the news has been added */

    Vector note, news; /* words. `note` has this rank's own news, even if it is not sent. */
    int64_t short_note[2];
    Opening opening;
    struct {
        uint64_t key;
        Vector news;
    } guesses[GUESSES];

    PyObject *example; /* of the type that a root last told of */
    uint64_t example_key;

    Vector spans, span_order, memory; /* the last is the layout's */
    uint64_t layouts_digest;          /* a call with the same one has the same layout */
    Layout layout;
    Work work;
    PyObject *schedule; /* borrowed from the plan */
} Description;

bool describe(Description *self, const Arguments *arguments);
/* Takes the root's input, which is in the news, for this rank's. */
bool adopt(Description *self);
void release_description(Description *self);
void free_description(Description *self);

/* In notes.c. */
bool guess_news(Description *self);
/* Whether a rank's row of the news is what this rank's note says. */
bool has_own_row(const Description *self, int rank);
/* After an opening, with an answer from `Runner.read_news` unless the notes lie in `host`. */
bool read_news(Description *self, const Host *host, PyObject *runner);

/* In bind.c. It makes the work and the digest from the news. */
bool bind_call(Description *self, bool is_guess);
PyObject *deliver(Description *self, PyObject *out);

static inline Operand *operand_in_order(const Description *self, Side side, int64_t index) {
    return operand_at(&self->operands, side, ((const Key *)self->order[side].items)[index].index);
}

static inline bool follows_root(const Plan *plan) { return plan->only_root_reads && !plan->is_grouped; }

static inline int64_t chunk_length(const Split *split, int rank) {
    return split->lengths ? split->lengths[rank] : split->share + (rank < split->extra);
}

static inline int axis_within(int64_t axis, int ndim) { return axis < -ndim || axis >= ndim ? ANY : axis + ndim * (axis < 0); }

static inline bool split_of(const Description *self, const Operand *x, Split *split) {
    static const npy_intp one = 1;
    const Plan *plan = self->plan;
    *split = (Split){shape_of(&self->operands, x), x->ndim, ANY, ANY};
    if (!plan->cuts && !plan->joins) return true;
    if (!plan->cuts && !x->ndim) split->shape = &one, split->ndim = 1;
    int axis = axis_within(self->axis, split->ndim), ranks = self->plans.ranks;
    if (plan->joins) split->joined = self->has_concat_axis ? axis_within(self->concat_axis, split->ndim) : axis;
    if (axis == ANY || (plan->joins && split->joined == ANY)) return false;
    if (!plan->cuts) return true;
    int64_t length = split->shape[split->cut = axis];
    if (!self->sizes.count) {
        split->share = length / ranks, split->extra = length % ranks;
        return self->is_balanced || !split->extra;
    }
    split->lengths = self->sizes.items;
    for (int rank = 0; rank < ranks && length >= 0; rank++) length -= split->lengths[rank];
    return !length;
}
