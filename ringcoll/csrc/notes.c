/* The other ranks' news: guessed before the first opening, or else read from their notes after it.
 *
 * A right guess saves the second opening. A wrong one does no harm, because the news is in the digest.
 */
#include "describe.h"

enum { MOST_KEPT_WORDS = 4096 };

/* Of all that this rank knows before the opening. */
static uint64_t key_of(const Description *self) {
    uint64_t key = mix_words(HASH_START, self->note.items, self->note.count);
    if (!self->lacks_input || !self->has_out) return key;
    const Operand *out = operand_at(&self->operands, OUTPUT, 0);
    return mix_words(mix(key, out->type), shape_of(&self->operands, out), out->ndim);
}

bool has_own_row(const Description *self, int rank) {
    int64_t row = self->note.count - 1;
    const int64_t *news = self->news.items, *own = (int64_t *)self->note.items + 1;
    bool is_same = self->news.count == row * self->plans.ranks;
    for (int64_t i = 0; is_same && i < row; i++) is_same = news[rank * row + i] == own[i];
    return is_same;
}

/* What was true the last time that this rank made this call; or else, that all ranks have the same. */
bool guess_news(Description *self) {
    const Plan *plan = self->plan;
    if (!self->opening.note_bytes) return true;
    if (self->arriving.count && !plan->cuts && self->count == 1) /* a gather's lengths are its news */
        return append_words(&self->news, self->arriving.items, self->arriving.count);
    uint64_t key = plan->has_had_news ? key_of(self) : 0;
    const Vector *kept = &self->guesses[key % GUESSES].news;
    if (self->guesses[key % GUESSES].key == key && kept->count)
        return append_words(&self->news, kept->items, kept->count);
    bool guessed = !self->lacks_input && !plan->was_uneven;
    for (int row = 0; guessed && row < (plan->joins ? self->plans.ranks : 1); row++)
        guessed = append_words(&self->news, (int64_t *)self->note.items + 1, self->note.count - 1);
    return guessed;
}

static bool is_same_call(const Description *self, const Host *host) {
    for (int rank = 0; rank < host->ranks; rank++) {
        const Mailbox *mailbox = mailbox_of(host, rank, host->calls);
        if (!mailbox->note_bytes || *(const int64_t *)mailbox->note != self->short_note[0]) return false;
    }
    return true;
}

static bool read_mailboxes(Description *self, const Host *host) {
    for (int rank = 0; rank < host->ranks; rank++) {
        const Mailbox *mailbox = mailbox_of(host, rank, host->calls);
        const int64_t *words = (const int64_t *)mailbox->note, count = mailbox->note_bytes / 8;
        if ((count == 2 && words[1] < 0) || !append_words(&self->news, words + 1, count - 1)) return false;
    }
    return true;
}

static bool ask_for_news(Description *self, PyObject *runner) {
    Py_ssize_t words = self->plan->joins || self->plan->is_root ? self->note.count : 1;
    PyObject *news = PyObject_CallMethod(runner, "read_news", "N", new_bytes(self->note.items, 8 * words));
    self->news.count = 0;
    bool read = news && news != Py_None && append_words(&self->news, PyBytes_AsString(news), PyBytes_Size(news) / 8);
    Py_XDECREF(news);
    return read;
}

bool read_news(Description *self, const Host *host, PyObject *runner) {
    self->news.count = 0;
    if (host && !is_same_call(self, host)) return false;
    if (!(host && read_mailboxes(self, host)) && (PyErr_Occurred() || !ask_for_news(self, runner))) return false;
    self->plan->has_had_news = true, self->plan->was_uneven = false;
    for (int rank = 0; self->plan->joins && rank < self->plans.ranks; rank++) self->plan->was_uneven |= !has_own_row(self, rank);
    uint64_t key = key_of(self);
    Vector *kept = &self->guesses[key % GUESSES].news;
    self->guesses[key % GUESSES].key = key, kept->count = 0;
    return self->news.count > MOST_KEPT_WORDS || append_words(kept, self->news.items, self->news.count);
}
