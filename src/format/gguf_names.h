/* What GGUF files call the tensors that the loaders know by their names in safetensors. */
#pragma once

/* A name that ends in a dot stands for its weight and its bias. */
typedef struct {
    const char *theirs, *ours;
} gguf_name;

/* Each list ends with {0}. */
typedef struct {
    const gguf_name *outer, *layer, *mtp; /* the last is for what an MTP head has beyond a layer */
    const char *stem, *mtp_stem;          /* what comes before a layer's number */
} gguf_names;

extern const gguf_names usual_gguf_names, deepseek_gguf_names;
