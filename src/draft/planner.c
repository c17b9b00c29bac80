/* Time has a price: the tokens that it gives on average. So a tree is worth the tokens that it is expected to give,
 * less the price of its pass, and the drafter is asked as long as its answers add more worth than their time costs. */
#include "draft/planner.h"

#include "draft/costs.h"
#include "draft/recycle.h"
#include "os/system.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_NODES = 64, MOST_QUERIES = 8 /* in a step */, KEPT_CANDIDATES = 8 };
enum { FEWEST_ROUNDS = 8 };                               /* that teach something worth keeping */
enum { ROUNDS_TO_REPAY = 16 };                            /* in a crowd, for a drafter that has to catch up */
static const float LEAST_REACH = 0.01f, LEAST_SHARE = -6; /* the second is a logarithm */
static const double PROBE_SHARE = 0.01; /* of the time, for finding out whether an idle drafter pays again */

/* A ratio of two fading sums. */
typedef struct {
    double top, bottom;
} ratio;

static void ratio_add(ratio *r, double fading, double top, double bottom) {
    *r = (ratio){r->top * fading + top, r->bottom * fading + bottom};
}

/* The first step of a round may do most of the work, so it has its own figures. */
typedef enum { FIRST_STEP, LATER_STEP } step_kind;

struct planner {
    planner_options options;
    sampler *sampler;
    pass_costs costs;
    trust trust;
    recycler *recycler;
    ratio rate;     /* tokens over time */
    ratio yield[2]; /* the worth that steps added, over what they promised */
    double step_cost[2], probe_savings;
    int n_rounds;
    double depth; /* that trees have lately reached */
    candidates candidate_lists[MOST_QUERIES];
};

/* One tree in the making. */
typedef struct {
    planner *planner;
    speculation *g;
    int length; /* of the text, with the root */
    tree_limits limits;
    double price, cost[2 + MAX_DRAFTS]; /* of a pass, by its nodes */
    int n_ranked;                       /* in g->offer_of, best first; the tree is the first g->n_nodes */
    double expected, worth;
    double bar; /* the reach that one more node would need */
} plan;

/* ---- Offers ---- */

/* Writes the node's path after the text, and returns their length. */
static int spell_path(speculation *g, int length, int node) {
    const offer *nodes = g->offers->nodes;
    for (int at = node; at != ROOT; at = nodes[at].parent) g->text.ids[length - 1 + nodes[at].depth] = nodes[at].token;
    return length + nodes[node].depth;
}

static void weigh(plan *r, int parent, int length) {
    offer *nodes = r->g->offers->nodes;
    for (int child = nodes[parent].first_child; child; child = nodes[child].next_sibling)
        nodes[child].evidence[EVIDENCE_NOISE] =
            sampler_gumbel_noise(r->g->sampling, (size_t)length, nodes[child].token);
    trust_weigh(&r->planner->trust, r->g->offers, parent);
}

static void explore(plan *r, int node) {
    speculation *g = r->g;
    if (g->offers->nodes[node].explored || !r->planner->options.lookup) return;
    g->offers->nodes[node].explored = true;
    int length = spell_path(g, r->length, node);
    lookup_offer(&g->lookup, g->text.ids, length, g->offers, node);
    recycler_offer(r->planner->recycler, g->text.ids, length, g->offers, node);
    weigh(r, node, length);
}

static void offer_chain(speculation *g, const draft_chain *chain, source from, int evidence) {
    for (int i = 0, node = ROOT; i < chain->count; i++) {
        offer *child = offers_add(g->offers, node, chain->tokens[i], from);
        child->evidence[evidence] = 1;
        node = (int)(child - g->offers->nodes);
    }
}

static void take_candidates(plan *r, int node, int query, candidate *best) {
    speculation *g = r->g;
    offer *nodes = g->offers->nodes;
    int length = spell_path(g, r->length, node);
    int count = sampler_foresee(r->planner->sampler, g->sampling, best, TOP_CANDIDATES, g->text.ids, (size_t)length,
                                g->n_prompt);
    nodes[node].query = (int16_t)query;
    for (int i = 0; i < MIN(count, KEPT_CANDIDATES); i++) offers_add(g->offers, node, best[i].token, SOURCE_DRAFTER);
    for (int child = nodes[node].first_child; child; child = nodes[child].next_sibling) {
        float *evidence = nodes[child].evidence;
        evidence[DRAFTER_SHARE] = LEAST_SHARE;
        evidence[DRAFTER_BEST_SHARE] = count ? best[0].score : LEAST_SHARE;
        for (int i = 0; i < count; i++)
            if (best[i].token == nodes[child].token) evidence[DRAFTER_SHARE] = fmaxf(best[i].score, LEAST_SHARE);
    }
    weigh(r, node, length);
}

/* ---- The best tree of them ---- */

/* The offers whose parents have been ranked, in a heap by their reach. */
typedef struct {
    struct {
        float reach;
        int node;
    } heap[MAX_OFFERS + 1]; /* from entry 1 on */
    int count;
} frontier;

static void frontier_add(frontier *f, int node, float reach) {
    int at = ++f->count;
    for (; at > 1 && f->heap[at / 2].reach < reach; at /= 2) f->heap[at] = f->heap[at / 2];
    f->heap[at].reach = reach;
    f->heap[at].node = node;
}

static int frontier_take_best(frontier *f) {
    int best = f->heap[1].node, last = f->count--, at = 1;
    for (int child; (child = 2 * at) <= f->count; at = child) {
        child += child < f->count && f->heap[child + 1].reach > f->heap[child].reach;
        if (f->heap[child].reach <= f->heap[last].reach) break;
        f->heap[at] = f->heap[child];
    }
    f->heap[at] = f->heap[last];
    return best;
}

static void rank_offers(plan *r) {
    const planner_options *options = &r->planner->options;
    offer *nodes = r->g->offers->nodes;
    frontier f;
    f.count = 0;
    frontier_add(&f, ROOT, 1);
    for (r->n_ranked = 0; f.count && r->n_ranked < r->limits.most_nodes;) {
        int node = r->g->offer_of[r->n_ranked++] = (int16_t)frontier_take_best(&f);
        if (options->chain) f.count = 0;
        if (nodes[node].depth == r->limits.most_depth) continue;
        explore(r, node);
        for (int child = nodes[node].first_child; child; child = nodes[child].next_sibling) {
            nodes[child].reach = nodes[node].reach * nodes[child].chance;
            if (options->tree_size || nodes[child].reach >= LEAST_REACH) frontier_add(&f, child, nodes[child].reach);
        }
    }
}

static void choose_tree(plan *r) {
    speculation *g = r->g;
    bool fixed = r->planner->options.tree_size;
    rank_offers(r);
    double expected = 0;
    for (int n = 1; n <= r->n_ranked; n++) {
        expected += g->offers->nodes[g->offer_of[n - 1]].reach;
        double worth = expected - r->price * r->cost[n];
        if (n == 1 || fixed || worth > r->worth) {
            g->n_nodes = n;
            r->expected = expected;
            r->worth = worth;
        }
    }
    bool full = g->n_nodes == r->limits.most_nodes;
    r->bar = full ? g->offers->nodes[g->offer_of[g->n_nodes - 1]].reach : fixed ? 0 : 1;
    for (int more = 1; !fixed && more <= 4 && g->n_nodes + more <= r->limits.most_nodes; more++)
        r->bar = fmin(r->bar, r->price * (r->cost[g->n_nodes + more] - r->cost[g->n_nodes]) / more);
    if (!fixed) r->bar = fmax(r->bar, LEAST_REACH);
}

/* ---- Asking the drafter ---- */

/* In proportion to the worth that an answer for this node would add: children that clear the bar, unless one is as good
 * as known. */
static double promise_of(const plan *r, const offer *node) {
    const offer *nodes = r->g->offers->nodes;
    float known = 0;
    for (int child = node->first_child; child; child = nodes[child].next_sibling)
        known = fmaxf(known, nodes[child].chance);
    return node->reach > r->bar ? pow(node->reach - r->bar, 2) / node->reach * (1 - known * known) : 0;
}

/* The nodes worth a query in the next step. Returns what they promise together. */
static double choose_queries(const plan *r, int *chosen, int *count) {
    const planner *p = r->planner;
    const offer *nodes = r->g->offers->nodes;
    bool fixed = p->options.tree_size;
    double total = 0,
           row_cost =
               fixed ? 0 : r->price * p->step_cost[LATER_STEP] / model_slowest_backend(p->costs.model)->free_rows;
    *count = 0;
    for (int i = 1; i < r->n_ranked && *count < MOST_QUERIES; i++) {
        const offer *node = &nodes[r->g->offer_of[i]];
        if (node->query != NO_QUERY || nodes[node->parent].query == NO_QUERY ||
            node->depth >= p->options.drafter->depth_limit)
            continue;
        double promise = promise_of(r, node);
        /* A fixed tree waits for its likely branches to grow before it spends queries on long shots. */
        if (promise <= (*count ? fmax(row_cost, total / 16) : 0)) continue;
        chosen[(*count)++] = r->g->offer_of[i];
        total += promise;
    }
    return total;
}

static double yield_of(const planner *p, step_kind kind) {
    const double doubt = kind == FIRST_STEP ? 1e-6 : 0.5; /* later steps regain the benefit of it, and so get retried */
    return (p->yield[kind].top + doubt) / (p->yield[kind].bottom + doubt);
}

/* Savings pay for trying a drafter that has been idle. Its catching up counts too, as far as it seems useless. */
static bool should_begin(plan *r, double promise) {
    planner *p = r->planner;
    const drafter *d = p->options.drafter;
    double cost = p->step_cost[FIRST_STEP], gain = yield_of(p, FIRST_STEP) * promise;
    int behind = d->taps.count ? 0 : r->length - 1 - r->g->draft->sequence.length;
    double catching_up = behind / (2 * model_slowest_backend(d->target)->free_rows); /* in steps */
    double burden = r->limits.other_rows ? catching_up / ROUNDS_TO_REPAY : 0;
    if (p->options.tree_size || gain > r->price * cost * (1 + burden)) return true;
    double uselessness = fmin(1, fmax(0, 1 - 4 * gain / (r->price * cost)));
    cost *= 1 + uselessness * catching_up;
    if (promise < 0.05 || p->probe_savings < cost) return false;
    p->probe_savings -= cost;
    return true;
}

/* Returns the cost of the step. A slow one may have been unlucky or have had to catch up, so it counts for little. */
static double time_step(plan *r, step_kind kind, double start) {
    double unit = costs_unit_seconds(&r->planner->costs, r->length), *usual = &r->planner->step_cost[kind];
    if (unit == 0) return 0;
    double cost = (clock_seconds() - start) / unit;
    *usual = *usual == 0 || cost < *usual / 2 ? cost : *usual + (fmin(cost, 1.5 * *usual) - *usual) / 8;
    return *usual;
}

static bool ask_about(plan *r, const int *chosen, int count) {
    planner *p = r->planner;
    const offer *nodes = r->g->offers->nodes;
    draft_query queries[MOST_QUERIES];
    int first = p->options.drafter->n_queries;
    for (int i = 0; i < count; i++)
        queries[i] =
            (draft_query){nodes[chosen[i]].token, nodes[nodes[chosen[i]].parent].query, nodes[chosen[i]].depth};
    if (!drafter_ask(p->options.drafter, r->g->draft, queries, count, p->candidate_lists)) return false;
    for (int i = 0; i < count; i++) take_candidates(r, chosen[i], first + i, p->candidate_lists[i]);
    return true;
}

/* A block drafter's work grows with the depth that it is asked for. */
static int depth_wanted(const plan *r) {
    int depth = r->planner->options.tree_size ? r->limits.most_nodes - 1 : ROUND_UP((int)r->planner->depth + 3, 4) - 1;
    return MIN(depth, r->limits.most_depth);
}

/* Returns the cost. Each step is credited with all the worth that came after it, less the later steps' price. */
static double consult_drafter(plan *r) {
    planner *p = r->planner;
    double promise = promise_of(r, &r->g->offers->nodes[ROOT]), before = r->worth, start = clock_seconds();
    if (r->g->draft->lost || !should_begin(r, promise) ||
        !drafter_begin(p->options.drafter, r->g->draft, r->g->text.ids, r->length - 1, depth_wanted(r),
                       p->candidate_lists))
        return 0;
    take_candidates(r, ROOT, 0, p->candidate_lists[0]);
    choose_tree(r);
    double first_cost = time_step(r, FIRST_STEP, start), later_cost = 0;
    ratio later = {0};
    int n_later = 0;
    for (int chosen[MOST_QUERIES], count;; n_later++) {
        double more = choose_queries(r, chosen, &count), worth = r->worth;
        if (!count || (!p->options.tree_size && yield_of(p, LATER_STEP) * more <= r->price * p->step_cost[LATER_STEP]))
            break;
        start = clock_seconds();
        if (!ask_about(r, chosen, count)) break;
        choose_tree(r);
        double cost = time_step(r, LATER_STEP, start);
        ratio_add(&later, 1, (r->worth - worth) * (n_later + 1) - r->price * cost * n_later, more);
        later_cost += cost;
    }
    ratio_add(&p->yield[FIRST_STEP], 1, r->worth - before - r->price * later_cost, promise);
    ratio_add(&p->yield[LATER_STEP], 1, later.top, later.bottom);
    return first_cost + later_cost;
}

/* ---- A round ---- */

static bool prepare(const planner *p, speculation *g, const int32_t *tokens, int count) {
    static const int32_t room[MAX_DRAFTS];
    token_list_append(&g->text, tokens + g->text.count, (size_t)count - g->text.count);
    token_list_append(&g->text, room, MAX_DRAFTS);
    if (g->text.failed) return false;
    g->text.count = (size_t)count;
    if (!g->offers && !(g->offers = malloc(sizeof *g->offers))) return false;
    return !p->options.lookup || lookup_extend(&g->lookup, tokens, count);
}

static void write_tree(speculation *g) {
    for (int node = 1; node < g->n_nodes; node++) {
        const offer *o = &g->offers->nodes[g->offer_of[node]];
        int parent = 0;
        while (g->offer_of[parent] != o->parent) parent++;
        g->tokens[node] = o->token;
        g->parents[node - 1] = parent - 1;
        for (source s = 0; s < N_SOURCES; s++) g->drafted[s] += o->sources >> s & 1;
    }
}

void planner_grow(planner *p, speculation *g, const int32_t *tokens, int count, tree_limits limits) {
    int last_nodes = MAX(1, g->n_nodes);
    g->tokens[0] = tokens[count - 1];
    g->n_nodes = 1;
    if (!prepare(p, g, tokens, count)) {
        free(g->offers);
        g->offers = NULL;
        return;
    }
    offers_reset(g->offers, g->tokens[0]);
    if (p->options.lookup) {
        offer_chain(g, &g->forced, SOURCE_FORCED, FORCED_OFFERED);
        offer_chain(g, &g->own, SOURCE_OWN, OWN_OFFERED);
    }
    limits.most_nodes = MIN(limits.most_nodes, p->options.tree_size ? p->options.tree_size : MOST_NODES);
    plan r = {.planner = p, .g = g, .length = count, .limits = limits};
    for (int n = 1; n <= limits.most_nodes; n++) r.cost[n] = costs_of(&p->costs, limits.other_rows + n, count);
    /* In a crowd all trees meet one price, that of the whole pass, and so divide it by what each can gain. */
    double crowd_rate = limits.other_rows ? (limits.other_tokens + fmax(1, g->expected)) /
                                                costs_of(&p->costs, limits.other_rows + last_nodes, count)
                                          : 1;
    r.price = fmax(p->rate.top / p->rate.bottom, crowd_rate);
    choose_tree(&r);
    double drafting = p->options.drafter && limits.most_nodes > 1 && limits.most_depth > 0 ? consult_drafter(&r) : 0;
    write_tree(g);
    g->expected = r.expected;

    int depth = 0;
    for (int node = 0; node < g->n_nodes; node++) depth = MAX(depth, g->offers->nodes[g->offer_of[node]].depth);
    p->n_rounds += p->n_rounds < FEWEST_ROUNDS;
    p->depth += (depth - p->depth) / 8;
    for (step_kind kind = FIRST_STEP; kind <= LATER_STEP; kind++) ratio_add(&p->yield[kind], 0.95, 0, 0);
    p->probe_savings = fmin(p->probe_savings + PROBE_SHARE * r.cost[g->n_nodes], 4 * p->step_cost[FIRST_STEP]);
    if (!limits.other_rows) ratio_add(&p->rate, 0.9, r.expected, r.cost[g->n_nodes] + drafting);
}

int planner_follow(planner *p, speculation *g, int node, int32_t token) {
    if (!g->offers) return 0;
    trust_learn(&p->trust, g->offers, g->offer_of[node], token);
    for (int child = node + 1; child < g->n_nodes; child++) {
        if (g->parents[child - 1] != node - 1 || g->tokens[child] != token) continue;
        for (source s = 0; s < N_SOURCES; s++) g->accepted[s] += g->offers->nodes[g->offer_of[child]].sources >> s & 1;
        return child;
    }
    return 0;
}

/* The likeliest nodes go last, so that theirs is the freshest memory. */
void planner_recycle(planner *p, speculation *g, candidate (*best)[BEST_LOGITS]) {
    for (int node = g->offers ? g->n_nodes : 0; node-- > 0;) {
        if (p->options.lookup)
            recycler_learn(p->recycler, g->text.ids, spell_path(g, (int)g->text.count, g->offer_of[node]), best[node]);
        for (int i = 0; p->options.drafter && i < 3 && best[node][i].score > best[node][0].score - 3; i++)
            shortlist_admit(&p->options.drafter->shortlist, &best[node][i].token, 1);
    }
}

void planner_time(planner *p, int n_rows, int mean_depth, double seconds) {
    costs_learn(&p->costs, n_rows, mean_depth, seconds);
}

const char *planner_source_name(const planner *p, source s) {
    static const char *const names[N_SOURCES] = {"lookup", "recycled", NULL, "forced", "own"};
    if (s == SOURCE_DRAFTER) return p->options.drafter ? p->options.drafter->kind->name : NULL;
    return p->options.lookup ? names[s] : NULL;
}

/* ---- From one run to the next ---- */

/* The machine may be busier or the text of another kind, so a belief starts with part of its first doubt. */
static void resume_belief(belief *b, const double *means) {
    for (int i = 0; i < b->n; i++) {
        b->mean[i] = means[i];
        for (int j = 0; j < b->n; j++) b->covariance[i][j] /= 4;
    }
}

static void resume(planner *p, const experience *e) {
    resume_belief(&p->costs.errors, e->pass_costs);
    p->costs.errors.mean[0] = 0; /* the first pass tells the machine's speed */
    for (int i = 0; i < 2; i++) {
        resume_belief(&p->trust.weights[i], e->evidence + i * N_EVIDENCE);
        p->step_cost[i] = fmax(e->step_costs[i], 0);
        p->yield[i] = (ratio){e->step_yields[i], 1};
    }
    p->probe_savings = 4 * p->step_cost[FIRST_STEP]; /* a drafter that seemed useless gets a new chance at once */
    p->rate = (ratio){fmax(e->rate, 1), 1};
    p->depth = fmin(fmax(e->depth, 0), MAX_DRAFTS);
}

static experience experience_of(const planner *p) {
    experience e = {.known = true, .rate = p->rate.top / p->rate.bottom, .depth = p->depth};
    memcpy(e.pass_costs, p->costs.errors.mean, sizeof e.pass_costs);
    for (int i = 0; i < 2; i++) {
        memcpy(e.evidence + i * N_EVIDENCE, p->trust.weights[i].mean, sizeof(double) * N_EVIDENCE);
        e.step_costs[i] = p->step_cost[i];
        e.step_yields[i] = yield_of(p, (step_kind)i);
    }
    return e;
}

planner *planner_new(const model *target, sampler *s, const planner_options *options, weft_error *err) {
    planner *p = malloc(sizeof *p);
    if (!p) return NULL_MEMORY(err);
    *p = (planner){.options = *options,
                   .sampler = s,
                   .recycler = recycler_new(),
                   .rate = {1.2, 1},
                   .yield = {{1.5, 1}},
                   .depth = 4};
    costs_init(&p->costs, target);
    trust_init(&p->trust);
    if (options->experience && options->experience->known) resume(p, options->experience);
    if (p->recycler) return p;
    free(p);
    return NULL_MEMORY(err);
}

void planner_free(planner *p) {
    if (!p) return;
    if (p->options.experience && p->n_rounds == FEWEST_ROUNDS) *p->options.experience = experience_of(p);
    free(p->recycler);
    free(p);
}

void speculation_free(speculation *g) {
    token_list_free(&g->text);
    lookup_free(&g->lookup);
    free(g->offers);
    g->offers = NULL;
}
