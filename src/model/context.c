/* Dividing memory between weights, contexts, fixed-size state and cached experts. */
#include "base/progress.h"
#include "model/loader.h"

#include <string.h>

enum { FEWEST_STATES = 3 /* a conversation, its snapshot and a copy under way */, MOST_STATES = 64 };
enum { MOST_SPARE_CONTEXTS = 3 };
static const uint64_t MOST_SPARE_BYTES = 4e9; /* unless more is asked for */
enum { PROVISIONAL_CONTEXT = 512 };           /* whatever was asked for, since a drafter may be calibrated in it */
enum {
    USEFUL_CONTEXT = 4096, /* if less would fit beside all the experts, they are cached */
    FEWEST_CACHED = 2 * MAX_CHOICES,
    CONTEXT_SHARE = 8, /* a cache or a split leaves one part in so many of the free memory to contexts and a drafter */
};
static const uint64_t WORKING_BYTES = 100e6; /* for a pass's activations, the tokenizer and the program */

typedef struct {
    model *const *models;
    int count;
    uint64_t available, fixed; /* the second is what they need of it with no context and no state */
    int context, n_states, spare_pages, n_cached;
} division;

/* Few passes use all of the buffers, so they count only where there is a limit to keep, or the memory is to be filled.
 */
static uint64_t fixed_bytes(model *const *models, int count, bool filling) {
    uint64_t sum = WORKING_BYTES;
    for (model *const *m = models; m < models + count; m++)
        sum += (*m)->weight_bytes - (*m)->host_share.bytes +
               (filling || models[0]->memory_limited ? (*m)->buffer_bytes : 0);
    return sum;
}

/* Beyond the context's own: room for guesses at its end, and for one page that is copied. */
static int pages_for(int context) { return CEIL_DIV(context + MAX_GUESSES, PAGE_TOKENS) + 1; }

static uint64_t needed(const division *d, int context, int n_states) {
    uint64_t sum = d->fixed;
    for (model *const *m = d->models; m < d->models + d->count; m++)
        sum += (uint64_t)pages_for(MIN(context, (*m)->shape.max_context)) * (*m)->pools.pages.page_bytes +
               (uint64_t)n_states * (*m)->pools.states.page_bytes;
    return sum;
}

static int longest_context(const division *d, uint64_t bytes) {
    int fits = 0;
    for (int step = MAX_CONTEXT; step; step /= 2)
        if (fits + step <= d->context && needed(d, fits + step, d->n_states) <= bytes) fits += step;
    return fits;
}

/* Snapshots get up to half of the spare memory, and pages the rest. */
static void set_aside_spare(division *d, const model_options *options) {
    uint64_t room = d->available - needed(d, options->context ? d->context : 1, d->n_states), page = 0, state = 0;
    uint64_t spare = options->spare_bytes ? MIN(options->spare_bytes, options->context ? room : room / 2)
                                          : MIN(MOST_SPARE_BYTES, room / 4);
    d->context = longest_context(d, d->available - spare);
    for (int i = 0; i < d->count; i++)
        page += d->models[i]->pools.pages.page_bytes, state += d->models[i]->pools.states.page_bytes;
    uint64_t states = state ? MIN(spare / 2 / state, (uint64_t)(MOST_STATES - d->n_states)) : 0;
    uint64_t most_pages =
        options->spare_bytes ? MAX_CONTEXT / PAGE_TOKENS : MOST_SPARE_CONTEXTS * pages_for(d->context);
    d->n_states += (int)states;
    d->spare_pages = page ? (int)MIN((spare - states * state) / page, most_pages) : 0;
}

/* Decides whether to cache experts, and how many. What is fixed then includes the cache in place of them all. */
static void set_aside_cache(division *d, const model_options *options) {
    const model *m = d->models[0];
    uint64_t smallest = FEWEST_CACHED * m->expert_bytes;
    int context = options->context ? d->context : MIN(d->context, USEFUL_CONTEXT);
    if (!m->may_cache_experts || m->routed_bytes <= smallest || needed(d, context, d->n_states) <= d->available) return;
    d->fixed = fixed_bytes(d->models, d->count, true) - m->routed_bytes + smallest;
    uint64_t room = d->available - MIN(d->available, needed(d, context, d->n_states) + options->spare_bytes);
    uint64_t more = (room - room / CONTEXT_SHARE) / m->expert_bytes;
    d->n_cached = FEWEST_CACHED + (int)more;
    d->fixed += more * m->expert_bytes;
}

static bool divide(division *d, const model_options *options, weft_error *err) {
    const model *m = d->models[0];
    d->n_states = options->sequences ? options->sequences : FEWEST_STATES;
    d->context = options->context ? MIN(options->context, m->shape.max_context) : m->shape.max_context;
    if (options->layer_by_layer) return true;
    if (options->context < 0 || options->context > m->shape.max_context)
        return FAIL(err, WEFT_ERR_CONTEXT, "a context of %d tokens is outside this model's range of 1 to %d",
                    options->context, m->shape.max_context);
    set_aside_cache(d, options);
    int fits = longest_context(d, d->available);
    if (!fits)
        return FAIL(err, WEFT_ERR_MEMORY, "it needs %s of %s and %s is %s, or use %s",
                    human_bytes(needed(d, 1, d->n_states)).text, memory_name(m->backend),
                    human_bytes(d->available).text,
                    m->memory_limited ? "the limit; raise --memory" : "available; close other programs",
                    d->count > 1                  ? "--draft lookup"
                    : strcmp(m->quant, "q4") != 0 ? "a smaller model or q4"
                                                  : "a smaller model");
    if (options->context > fits)
        return FAIL(err, WEFT_ERR_MEMORY, "the %s of available %s holds a context of %d tokens, not %d; ask for less",
                    human_bytes(d->available).text, memory_name(m->backend), fits, options->context);
    d->context = options->provisional ? MIN(m->shape.max_context, PROVISIONAL_CONTEXT) : fits;
    if (!options->sequences && !options->provisional) set_aside_spare(d, options);
    return true;
}

/* Gives the host the routed experts, or else the other large matrices, of the last layers, until it has `wanted` bytes.
 * Returns the number of those layers. */
static int leave_with_host(model *m, unsigned routed, uint64_t wanted) {
    const stored_matrix *first = (const stored_matrix *)m->matrices.data;
    int n_layers = 0, layer = m->shape.n_layers;
    for (const stored_matrix *s = first + m->matrices.length / sizeof *s; s-- > first;) {
        if (s->layer < 0 || s->layer >= m->shape.n_layers || (s->flags & (ROUTED | NEVER_ROUNDED | STAYS)) != routed)
            continue;
        if (s->layer != layer && m->host_share.bytes >= wanted) break;
        n_layers += s->layer != layer, layer = s->layer;
        s->matrix->on_host = true;
        m->host_share.bytes += weight_matrix_bytes(s->matrix->type, s->matrix->rows, s->matrix->cols);
    }
    return n_layers;
}

static bool split_if_needed(model *m, const model_options *options, weft_error *err) {
    backend *card = m->backend, *host = card->host;
    division d = {&m, 1, .fixed = fixed_bytes(&m, 1, true)};
    uint64_t all = needed(&d, options->context > 0 ? options->context : USEFUL_CONTEXT,
                          options->sequences ? options->sequences : FEWEST_STATES);
    if (all <= m->memory_before) return true;
    uint64_t wanted = all - m->memory_before + MIN(m->memory_before, m->weight_bytes) / CONTEXT_SHARE;
    m->host_share.expert_layers = leave_with_host(m, ROUTED, wanted);
    m->host_share.whole_layers = leave_with_host(m, 0, wanted);
    card->free_rows = host->free_rows, card->threads = host->threads;
    uint64_t room = MIN(host->available_memory(host), options->memory ? options->memory : UINT64_MAX);
    return m->host_share.bytes <= room ||
           FAIL(err, WEFT_ERR_MEMORY,
                "%s of it do not fit on the card, and the CPU has room for only %s; use --device cpu",
                human_bytes(m->host_share.bytes).text, human_bytes(room).text);
}

bool load_check_memory(loader *l, const model_options *options) {
    model *m = l->model;
    return (!options->may_split || !m->backend->host || split_if_needed(m, options, l->err)) &&
           divide(&(division){&m, 1, m->memory_before, .fixed = fixed_bytes(&m, 1, false)}, options, l->err);
}

static void close_pool(backend *device, page_pool *pool) {
    uint64_t page_bytes = pool->page_bytes;
    device->release(device, pool->memory);
    page_pool_free(pool);
    pool->page_bytes = page_bytes;
}

static bool open_pools(model *m, const division *d, weft_error *err) {
    backend *device = m->backend;
    sequence_pools *p = &m->pools;
    m->context = MIN(d->context, m->shape.max_context);
    m->scratch.batch.pages =
        device->allocate(device, sizeof(int32_t) * MAX_PASS_ROWS * (uint64_t)pages_for(m->context));
    return (m->scratch.batch.pages || backend_fail_memory(device, err)) &&
           page_pool_init(&p->pages, device, p->pages.page_bytes, pages_for(m->context) + d->spare_pages, err) &&
           (!p->states.page_bytes || page_pool_init(&p->states, device, p->states.page_bytes, d->n_states, err));
}

static bool open_cache(model *m, int n_slots, weft_error *err) {
    const checkpoint *c = m->source;
    if (!n_slots && !m->n_cached_experts) return true;
    m->n_cached_experts = n_slots;
    return m->backend->cache_experts(
        m->backend, &(expert_cache_plan){c->files, c->file_names, c->n_files, m->expert_bytes, n_slots}, err);
}

bool model_open_context(model *const *models, int count, const model_options *options, weft_error *err) {
    backend *device = models[0]->backend;
    division d = {models, count, models[0]->memory_before, .fixed = fixed_bytes(models, count, false)};
    for (int i = 0; i < count; i++) {
        close_pool(device, &models[i]->pools.pages), close_pool(device, &models[i]->pools.states);
        device->release(device, models[i]->scratch.batch.pages);
        models[i]->scratch.batch.pages = NULL;
    }
    if (device->is_card) {
        uint64_t left = device->available_memory(device);
        d.fixed = MAX(d.available - MIN(d.available, left), models[0]->memory_limited ? d.fixed : 0);
    }
    bool ok = divide(&d, options, err) && open_cache(models[0], d.n_cached, err);
    for (int i = 0; ok && i < count; i++) ok = open_pools(models[i], &d, err);
    return ok;
}
