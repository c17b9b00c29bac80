#include "format/safetensors.h"

#include "os/system.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_HEADER_BYTES = 100 << 20, MAX_SHARDS = 4096, HEADER_BYTES_PER_TENSOR = 256 };

/* 0 for a type that we do not know; whoever wants such a tensor refuses it by name. */
static uint64_t element_size(const char *type) {
    static const struct {
        const char *name;
        uint64_t size;
    } types[] = {{.name = "F64", .size = 8},     {.name = "I64", .size = 8},    {.name = "F32", .size = 4},
                 {.name = "I32", .size = 4},     {.name = "F16", .size = 2},    {.name = "BF16", .size = 2},
                 {.name = "I16", .size = 2},     {.name = "I8", .size = 1},     {.name = "U8", .size = 1},
                 {.name = "F8_E4M3", .size = 1}, {.name = "F8_E8M0", .size = 1}};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (!strcmp(type, types[i].name)) return types[i].size;
    return 0;
}

static bool parse_tensor(tensor *t, const json_member *entry, mapping body, weft_error *err) {
    const json *shape = json_get(&entry->value, "shape"), *offsets = json_get(&entry->value, "data_offsets");
    t->name = entry->key.text;
    t->type = json_string(json_get(&entry->value, "dtype"), NULL);
    t->rank = (int)json_count(shape);
    int64_t begin, end;
    bool ok = t->type && json_is(shape, JSON_ARRAY) && t->rank <= MAX_RANK &&
              json_integer(json_at(offsets, 0), &begin) && json_integer(json_at(offsets, 1), &end) && begin >= 0 &&
              begin <= end;
    uint64_t expected = ok ? element_size(t->type) : 0;
    for (int i = 0; ok && i < t->rank; i++)
        ok = json_integer(json_at(shape, (size_t)i), &t->shape[i]) && t->shape[i] >= 0 &&
             !__builtin_mul_overflow(expected, (uint64_t)t->shape[i], &expected);
    if (!ok) return FAIL(err, WEFT_ERR_FORMAT, "the header's entry for %s is damaged", t->name);
    if ((uint64_t)end > body.size)
        return FAIL(err, WEFT_ERR_FORMAT, "the file is cut off before the end of %s; download it again", t->name);
    t->data = body.data + begin;
    t->size = (uint64_t)(end - begin);
    if (element_size(t->type) && t->size != expected)
        return FAIL(err, WEFT_ERR_FORMAT, "%s has %" PRIu64 " bytes, but its shape needs %" PRIu64, t->name, t->size,
                    expected);
    return true;
}

bool safetensors_parse(checkpoint *c, mapping file, weft_error *err) {
    uint64_t length = 0;
    if (file.size > sizeof length) memcpy(&length, file.data, sizeof length);
    if (length > MAX_HEADER_BYTES || (length && file.data[sizeof length] != '{'))
        return FAIL(err, WEFT_ERR_FORMAT, "not a safetensors file");
    if (!length || length > file.size - sizeof length)
        return FAIL(err, WEFT_ERR_FORMAT, "the file is cut off inside its header; download it again");
    const json *header = json_parse(&c->memory, (const char *)file.data + sizeof length, length, err);
    if (!header) return FAIL_IN(err, "the header is damaged");
    mapping body = {.data = file.data + sizeof length + length, .size = file.size - sizeof length - length};
    tensor *next = checkpoint_add(c, header->length);
    if (!next) return FAIL_MEMORY(err);
    for (size_t i = 0; i < header->length; i++) {
        const json_member *entry = &header->members[i];
        if (!strcmp(entry->key.text, "__metadata__")) {
            if (!c->metadata) c->metadata = &entry->value;
            c->n_tensors--;
        } else if (!parse_tensor(next++, entry, body, err)) {
            return false;
        }
    }
    return true;
}

static bool read_file(checkpoint *c, const char *name, weft_error *err) {
    mapping file;
    return checkpoint_map(c, name, &file, err) && (safetensors_parse(c, file, err) || FAIL_IN(err, "%s", name));
}

static bool read_shards(checkpoint *c, const char *index_name, weft_error *err) {
    const json *index = json_read_file(&c->memory, index_name, err), *map = json_get(index, "weight_map");
    if (!index) return false;
    if (!json_is(map, JSON_OBJECT)) return FAIL(err, WEFT_ERR_FORMAT, "%s has no weight_map", index_name);
    const char *seen[MAX_SHARDS];
    size_t n_seen = 0;
    for (size_t i = 0; i < map->length; i++) {
        const char *shard = json_string(&map->members[i].value, "");
        size_t known = n_seen;
        while (known && strcmp(seen[known - 1], shard) != 0) known--;
        if (known) continue;
        if (!*shard || strchr(shard, '/') || n_seen == MAX_SHARDS)
            return FAIL(err, WEFT_ERR_FORMAT, "%s must name at most %d files, all in its own folder", index_name,
                        MAX_SHARDS);
        seen[n_seen++] = shard;
        path name = path_format("%s/%s", c->name, shard);
        if (!is_file(name.text))
            return FAIL(err, WEFT_ERR_NOT_FOUND, "the shard %s is missing; download it too", name.text);
        if (!read_file(c, name.text, err)) return false;
    }
    return true;
}

bool safetensors_read_folder(checkpoint *c, weft_error *err) {
    path single = path_format("%s/model.safetensors", c->name), index = path_format("%s.index.json", single.text);
    if (is_file(single.text)) return read_file(c, single.text, err);
    if (is_file(index.text)) return read_shards(c, index.text, err);
    return FAIL(err, WEFT_ERR_NOT_FOUND,
                "%s has neither model.safetensors nor model.safetensors.index.json; weft reads no PyTorch .bin files",
                c->name);
}

bool safetensors_create(safetensors_writer *w, const char *name, const char *metadata, size_t max_tensors,
                        weft_error *err) {
    *w = (safetensors_writer){.name = path_format("%s", name)};
    w->header_room = ROUND_UP(max_tensors * HEADER_BYTES_PER_TENSOR + strlen(metadata) + 64, 4096);
    bytes_append(&w->header, &(uint64_t){w->header_room - sizeof(uint64_t)}, sizeof(uint64_t));
    bytes_printf(&w->header, "{\"__metadata__\":%s", metadata);
    w->descriptor = file_open(name, FILE_CREATE);
    return (w->descriptor >= 0 && file_seek(w->descriptor, w->header_room)) || file_fail(err, "write", name);
}

static bool write_unwritten(safetensors_writer *w, weft_error *err) {
    bool ok = w->unwritten.failed ? FAIL_MEMORY(err)
                                  : file_write_descriptor(w->descriptor, w->name.text, bytes_text(&w->unwritten),
                                                          w->unwritten.length, err);
    bytes_truncate(&w->unwritten, 0);
    return ok;
}

/* A file that is written in whole large pages stays in memory as those, from which weights are read faster. */
static bool write_data(safetensors_writer *w, const uint8_t *data, size_t size, weft_error *err) {
    for (size_t done = 0, n; done < size; done += n) {
        size_t room = LARGE_PAGE_BYTES - (w->header_room + w->written) % LARGE_PAGE_BYTES;
        n = MIN(room, size - done);
        bytes_append(&w->unwritten, data + done, n);
        w->written += n;
        if (n == room && !write_unwritten(w, err)) return false;
    }
    return true;
}

bool safetensors_append(safetensors_writer *w, const tensor *t, weft_error *err) {
    bytes_append_text(&w->header, ",");
    json_write_string(&w->header, t->name, strlen(t->name));
    bytes_printf(&w->header, ":{\"dtype\":\"%s\",\"shape\":[", t->type);
    for (int i = 0; i < t->rank; i++) bytes_printf(&w->header, "%s%" PRId64, i ? "," : "", t->shape[i]);
    bytes_printf(&w->header, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", w->written, w->written + t->size);
    return write_data(w, t->data, t->size, err);
}

bool safetensors_finish(safetensors_writer *w, weft_error *err) {
    bytes_append_text(&w->header, "}");
    if (w->header.length > w->header_room) return FAIL(err, WEFT_ERR_FORMAT, "the tensors' names are too long");
    bytes_printf(&w->header, "%*s", (int)(w->header_room - w->header.length), "");
    if (w->header.failed) return FAIL_MEMORY(err);
    if (!write_unwritten(w, err)) return false;
    if (!file_seek(w->descriptor, 0)) return file_fail(err, "write", w->name.text);
    return file_write_descriptor(w->descriptor, w->name.text, w->header.data, w->header.length, err) &&
           (file_sync(w->descriptor) || file_fail(err, "write", w->name.text));
}

void safetensors_close(safetensors_writer *w) {
    file_close(w->descriptor);
    bytes_free(&w->header);
    bytes_free(&w->unwritten);
}
