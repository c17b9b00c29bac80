/* Derives a direction for --steer from two files of contrasting prompts, one on each line: the difference between their
 * mean activations at the point where the reply begins.
 *
 *     direction MODEL LAYER towards.txt away.txt > direction.json */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <weft.h>

static bool add_prompt(weft_model *model, int32_t layer, const char *text, size_t width, double *sum, weft_error *err) {
    int32_t *tokens = NULL;
    size_t count = 0;
    float *vectors = NULL;
    weft_chat *chat = weft_chat_new(err);
    if (chat && weft_chat_add(chat, "user", text, strlen(text), err) &&
        weft_chat_prompt(model, chat, &tokens, &count, err))
        vectors = calloc(count, width * sizeof *vectors);
    bool ok = vectors && weft_activations(model, tokens, count, layer, vectors, err);
    for (size_t i = 0; ok && i < width; i++) sum[i] += vectors[(count - 1) * width + i];
    free(vectors);
    weft_free(tokens);
    weft_chat_free(chat);
    return ok;
}

static bool find_mean(weft_model *model, int32_t layer, const char *name, size_t width, double *mean, weft_error *err) {
    FILE *file = fopen(name, "r");
    bool ok = true;
    int count = 0;
    for (char line[1 << 14]; ok && file && fgets(line, sizeof line, file);) {
        line[strcspn(line, "\r\n")] = 0;
        const char *text = strncmp(line, "\xEF\xBB\xBF", 3) ? line : line + 3;
        if (*text) ok = add_prompt(model, layer, text, width, mean, err), count++;
    }
    if (file) fclose(file);
    if (!count) snprintf(err->message, sizeof err->message, "cannot read any prompt from %s", name);
    for (size_t i = 0; count && i < width; i++) mean[i] /= count;
    return ok && count;
}

int main(int argc, char **argv) {
    if (argc != 5) return fputs("usage: direction MODEL LAYER TOWARDS AWAY\n", stderr), 2;
    weft_error err = {.message = "out of memory"};
    weft_model_info info = {.size = sizeof info};
    weft_model *model = weft_model_load(argv[1], NULL, &err);
    if (model) weft_model_describe(model, &info);
    size_t width = (size_t)info.width;
    int32_t layer = (int32_t)strtol(argv[2], NULL, 10);
    double *means = model ? calloc(2 * width, sizeof *means) : NULL;
    bool ok = means && find_mean(model, layer, argv[3], width, means, &err) &&
              find_mean(model, layer, argv[4], width, means + width, &err);
    if (ok) {
        printf("{\"weft_direction\": 1, \"layer\": %d, \"values\": [", layer);
        for (size_t i = 0; i < width; i++) printf(i ? ", %.7g" : "%.7g", means[i] - means[width + i]);
        puts("]}");
    } else fprintf(stderr, "%s\n", err.message);
    free(means);
    weft_model_free(model);
    return !ok;
}
