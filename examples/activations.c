/* Reading activations: the length of each token's vector after a layer. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <weft.h>

int main(int argc, char **argv) {
    if (argc != 4) return fputs("usage: activations MODEL LAYER TEXT\n", stderr), 2;
    weft_error err = {.message = "out of memory"};
    weft_model_info info = {.size = sizeof info};
    int32_t *tokens = NULL;
    size_t count = 0;
    float *vectors = NULL;
    weft_model *model = weft_model_load(argv[1], NULL, &err);
    if (model && weft_tokenize(model, argv[3], strlen(argv[3]), WEFT_TOKENIZE_START, &tokens, &count, &err)) {
        weft_model_describe(model, &info);
        vectors = calloc(count + 1, (size_t)info.width * sizeof *vectors);
    }
    bool ok = vectors && weft_activations(model, tokens, count, (int32_t)strtol(argv[2], NULL, 10), vectors, &err);
    for (size_t i = 0, length; ok && i < count; i++) {
        const float *vector = vectors + i * (size_t)info.width;
        double squares = 0;
        for (int j = 0; j < info.width; j++) squares += vector[j] * vector[j];
        const char *text = weft_token_text(model, tokens[i], &length);
        printf("%12.5f %.*s\n", sqrt(squares), (int)length, text);
    }
    if (!ok) fprintf(stderr, "%s\n", err.message);
    free(vectors);
    weft_free(tokens);
    weft_model_free(model);
    return !ok;
}
