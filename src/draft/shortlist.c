#include "draft/shortlist.h"

enum { FEWEST_COMMON = 8192, COMMON_SHARE = 8 };

bool shortlist_attach(shortlist *s, model *drafter, const projection *head, bool with_ring, weft_error *err) {
    backend *device = drafter->backend;
    matrix whole = head->matrices[0];
    int n_common = ROUND_UP(MAX(FEWEST_COMMON, whole.rows / COMMON_SHARE), PANEL_ROWS);
    if (whole.rows <= n_common + SHORTLIST_RING) n_common = whole.rows, with_ring = false;
    drafter->head = (projection){.norm = drafter->head.norm,
                                 .channel_scales = head->channel_scales,
                                 .cols = head->cols,
                                 .n_matrices = 1,
                                 .rounded = head->rounded,
                                 .matrices = {whole}};
    *s = (shortlist){device, whole, &drafter->head.matrices[0], n_common, .ring_size = with_ring ? SHORTLIST_RING : 0};
    s->list->rows = n_common;
    if (!with_ring) return true;
    s->list->data = device->allocate(device, weight_matrix_bytes(whole.type, n_common + SHORTLIST_RING, whole.cols));
    s->newcomers = device->allocate(device, sizeof s->ring);
    s->listed = arena_alloc(&drafter->memory, (size_t)whole.rows, sizeof *s->listed);
    if (!s->list->data || !s->newcomers) return backend_fail_memory(device, err);
    if (!s->listed) return FAIL_MEMORY(err);
    device->copy(device, &(op_copy){s->list->data, whole.data, weight_matrix_bytes(whole.type, n_common, whole.cols)});
    return true;
}

static void gather_ring(shortlist *s, int first) {
    if (first == s->next) return;
    s->backend->write(s->backend, s->newcomers, s->ring + first, sizeof *s->ring * (uint64_t)(s->next - first));
    s->backend->gather(s->backend,
                       &(op_gather){*s->list, s->whole, s->newcomers, s->n_common + first, s->next - first});
}

void shortlist_admit(shortlist *s, const int32_t *tokens, int count) {
    int first = s->next;
    for (int i = 0; s->ring_size && i < count; i++) {
        if (tokens[i] < s->n_common || s->listed[tokens[i]]) continue;
        if (s->next == s->ring_size) gather_ring(s, first), first = s->next = 0;
        s->listed[s->ring[s->next]] = false;
        s->listed[s->ring[s->next++] = tokens[i]] = true;
        s->list->rows = MAX(s->list->rows, s->n_common + s->next);
    }
    gather_ring(s, first);
}

bool shortlist_read_top(const shortlist *s, model *drafter, candidate (*out)[TOP_CANDIDATES], int n_rows) {
    if (!model_read_top(drafter, *out, n_rows, s->list->rows, TOP_CANDIDATES, NULL)) return false;
    for (int row = 0; row < n_rows; row++)
        for (int i = 0; i < TOP_CANDIDATES; i++) out[row][i].token = shortlist_token(s, out[row][i].token);
    return true;
}
