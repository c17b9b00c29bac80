#include "chat/call_rule.h"

#include "chat/tool_syntax.h"

#include <stdlib.h>

enum { PARAMETER_TAG, CLOSER };
enum { BEFORE_TEXT, BEFORE_JSON };
enum { LONGEST_DOUBT = 64 }; /* bytes of a value, after which what may be JSON is JSON */

static void enter(call_position *p, call_stage stage) {
    p->stage = stage;
    p->spelled = 0;
    p->tag = 0;
}

/* Whether `text` has the first `spelled` bytes of `current`, and then `byte`. */
static bool continues(const bytes *text, const bytes *current, size_t spelled, char byte) {
    return text->length > spelled && text->data[spelled] == byte &&
           (!spelled || !memcmp(text->data, current->data, spelled));
}

static bool step_in_either(const bytes tags[2], call_position *p, char byte) {
    for (int tag = p->tag; tag < 2; tag++) {
        if (!continues(&tags[tag], &tags[p->tag], p->spelled, byte)) continue;
        p->tag = tag;
        p->spelled++;
        return true;
    }
    return false;
}

/* Whether the bytes so far fit only one of the two tags. */
static bool tells_apart(const bytes tags[2], size_t spelled) {
    return spelled > MIN(tags[0].length, tags[1].length) || memcmp(tags[0].data, tags[1].data, spelled) != 0;
}

static void nest(json_nesting *n, char byte) {
    if (n->in_string) {
        n->in_string = n->escaped || byte != '"';
        n->escaped = !n->escaped && byte == '\\';
    } else {
        n->in_string = byte == '"';
        n->depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
    }
}

/* Whether the walk takes the position's translation, and then `more`. */
static bool walk_takes(call_rule *r, call_position *p, const char *more, size_t length) {
    size_t before = p->json.length;
    bytes_append(&p->json, more, length);
    bool takes = !p->json.failed && schema_walk_accepts(r->walk, bytes_text(&p->json), p->json.length);
    bytes_truncate(&p->json, before);
    return takes;
}

/* As inside a JSON string. The text may end inside a character. */
static void append_escaped(bytes *out, const char *text, size_t length) {
    for (size_t i = 0; i < length; i++) {
        static const char named[] = "\"\\\b\f\n\r\t", names[] = "\"\\bfnrt";
        uint8_t byte = (uint8_t)text[i];
        const char *found = memchr(named, byte, sizeof named - 1);
        if (found) bytes_append(out, (char[]){'\\', names[found - named]}, 2);
        else if (byte < ' ') bytes_printf(out, "\\u%04x", byte);
        else bytes_append(out, &byte, 1);
    }
}

/* ---- Tagged values ---- */

static void add_to_value(call_position *p, const char *text, size_t length) {
    for (size_t i = 0; i < length; i++) {
        bool outermost = !p->nesting.depth && !p->nesting.in_string;
        if (outermost && (!text[i] || strchr("\",]} \t\r\n", text[i]))) p->may_be_json = false;
        nest(&p->nesting, text[i]);
    }
    bytes_append(&p->value, text, length);
}

/* Writes the value's untranslated part into r->spare. */
static void translate(call_rule *r, const call_position *p, bool as_text) {
    bytes_truncate(&r->spare, 0);
    if (!as_text) {
        bytes_append(&r->spare, p->value.data, p->value.length);
        return;
    }
    if (!p->value_begun) bytes_append_text(&r->spare, "\"");
    append_escaped(&r->spare, p->value.data, p->value.length);
}

static bool value_may_go_on(call_rule *r, call_position *p, bool as_text) {
    if (!(as_text ? p->may_be_text : p->may_be_json)) return false;
    translate(r, p, as_text);
    if (r->spare.length || p->value_begun) return walk_takes(r, p, r->spare.data, r->spare.length);
    for (const char *first = "{[-0123456789tfn"; *first; first++)
        if (walk_takes(r, p, first, 1)) return true;
    return false;
}

/* If it may, r->spare holds the rest of its translation. */
static bool value_may_end(call_rule *r, call_position *p) {
    if (p->may_be_json && !p->nesting.depth) {
        translate(r, p, false);
        bytes_append_text(&r->spare, " "); /* which the walk takes only after a whole value, or before any */
        if ((p->value.length || p->value_begun) && walk_takes(r, p, r->spare.data, r->spare.length)) return true;
    }
    translate(r, p, true);
    bytes_append_text(&r->spare, "\"");
    return p->may_be_text && walk_takes(r, p, r->spare.data, r->spare.length);
}

/* Bytes that could begin the value's closing tag are held back, and counted in `spelled`. */
static bool step_in_value(call_rule *r, call_position *p, char byte) {
    const bytes *end = &r->value_end;
    if (end->data[p->spelled] != byte) {
        add_to_value(p, end->data, p->spelled);
        p->spelled = 0;
    }
    if (end->data[p->spelled] != byte) add_to_value(p, &byte, 1);
    else p->spelled++;
    if (p->spelled < end->length) return true;
    if (!value_may_end(r, p)) return false;
    bytes_append(&p->json, r->spare.data, r->spare.length);
    bytes_truncate(&p->value, 0);
    enter(p, CALL_NEXT_TAG);
    return true;
}

static bool value_has_future(call_rule *r, call_position *p) {
    if (p->spelled && value_may_end(r, p)) return true;
    call_position before = *p;
    add_to_value(p, r->value_end.data, p->spelled);
    bool possible = value_may_go_on(r, p, true) || value_may_go_on(r, p, false);
    bytes_truncate(&p->value, before.value.length);
    p->nesting = before.nesting;
    p->may_be_json = before.may_be_json;
    return possible;
}

/* Translates the value so far, once it is known what it is. */
static void settle_value(call_rule *r, call_position *p) {
    if (!p->value.length) return;
    p->may_be_json = value_may_go_on(r, p, false);
    p->may_be_text = value_may_go_on(r, p, true) && !(p->may_be_json && p->value.length > LONGEST_DOUBT && !p->spelled);
    if (p->may_be_text && p->may_be_json) return;
    translate(r, p, p->may_be_text);
    bytes_append(&p->json, r->spare.data, r->spare.length);
    bytes_truncate(&p->value, 0);
    p->value_begun = true;
}

/* ---- Tags ---- */

static bool step_in_next_tag(call_rule *r, call_position *p, char byte) {
    if (!step_in_either(r->next_tags, p, byte)) return false;
    if (!tells_apart(r->next_tags, p->spelled)) return true;
    if (p->tag == CLOSER) {
        bytes_append_text(&p->json, "}");
        p->stage = CALL_CLOSING;
        return true;
    }
    if (!tells_apart(r->next_tags, p->spelled - 1)) bytes_append_text(&p->json, p->has_members ? ",\"" : "\"");
    p->has_members = true;
    if (p->spelled == r->next_tags[PARAMETER_TAG].length) enter(p, CALL_KEY);
    return true;
}

static bool step_in_key_end(call_rule *r, call_position *p, char byte) {
    if (!step_in_either(r->key_ends, p, byte)) return false;
    bool known = tells_apart(r->key_ends, p->spelled);
    p->may_be_text = !known || p->tag == BEFORE_TEXT;
    p->may_be_json = !known || p->tag == BEFORE_JSON;
    if (p->spelled == r->key_ends[p->tag].length) enter(p, CALL_VALUE);
    return true;
}

static bool step_in_key(call_rule *r, call_position *p, char byte) {
    if (byte != r->key_ends[0].data[0]) {
        bytes_append(&p->json, &byte, 1);
        return !strchr("\"\\<", byte) && ++p->spelled < MAX_TAG_NAME;
    }
    if (!p->spelled) return false;
    bytes_append_text(&p->json, "\":");
    p->nesting = (json_nesting){0};
    p->value_begun = false;
    enter(p, CALL_KEY_END);
    return step_in_key_end(r, p, byte);
}

/* ---- Objects with bare keys ---- */

/* Bytes that could begin the closing quote are held back, and counted in `spelled`. */
static bool step_in_quotes(const call_rule *r, call_position *p, char byte) {
    const char *quote = r->syntax->quote;
    if (quote[p->spelled] != byte) {
        append_escaped(&p->json, quote, p->spelled);
        p->spelled = 0;
    }
    if (quote[p->spelled] != byte) append_escaped(&p->json, &byte, 1);
    else if (!quote[++p->spelled]) {
        bytes_append_text(&p->json, "\"");
        p->nesting.in_string = false;
        p->spelled = 0;
    }
    return true;
}

static bool step_in_opening_quote(const call_rule *r, call_position *p, char byte) {
    if (r->syntax->quote[p->spelled] != byte) return false;
    if (!p->spelled) bytes_append_text(&p->json, "\"");
    p->wants_key = false;
    p->nesting.in_string = !r->syntax->quote[++p->spelled];
    if (p->nesting.in_string) p->spelled = 0;
    return true;
}

static bool step_in_bare_key(call_position *p, char byte) {
    if (p->wants_key || byte == ':') bytes_append_text(&p->json, "\"");
    bytes_append(&p->json, &byte, 1);
    p->in_key = byte != ':';
    bool fits = (uint8_t)byte > ' ' && !strchr(p->wants_key ? ":,{}<\"\\" : ",{}<\"\\", byte);
    p->wants_key = false;
    return fits;
}

static bool step_in_bare_keys(const call_rule *r, call_position *p, char byte) {
    enum { DEEPEST = 64 };
    if (p->nesting.in_string) return step_in_quotes(r, p, byte);
    if (p->spelled || (!p->in_key && byte == *r->syntax->quote)) return step_in_opening_quote(r, p, byte);
    if (p->in_key || (p->wants_key && byte != '}')) return step_in_bare_key(p, byte);
    if ((uint8_t)byte <= ' ' || byte == '"') return false;
    bytes_append(&p->json, &byte, 1);
    nest(&p->nesting, byte);
    if (byte == '{' || byte == '[') p->objects = p->objects << 1 | (byte == '{');
    if (byte == '}' || byte == ']') p->objects >>= 1;
    p->wants_key = (byte == '{' || byte == ',') && p->objects & 1;
    if (!p->nesting.depth) {
        enter(p, CALL_CLOSING);
        p->spelled = strlen(r->syntax->call.close);
    }
    return p->nesting.depth < DEEPEST;
}

static bool held_quote_has_future(call_rule *r, call_position *p) {
    bytes_truncate(&r->spare, 0);
    append_escaped(&r->spare, r->syntax->quote, p->spelled);
    return walk_takes(r, p, "\"", 1) || walk_takes(r, p, r->spare.data, r->spare.length);
}

/* ---- The whole call ---- */

/* Until the rule has moved past an opener, the walk is at its start, and a trial may swap it for another tool's. */
static bool begin_arguments(call_rule *r, call_position *p) {
    if (!r->walk || r->walk_tool != p->tool) {
        schema_walk_free(r->walk);
        r->walk = schema_walk_new(r->schemas->schemas[p->tool], NULL);
        r->walk_tool = p->tool;
    }
    p->has_members = false;
    p->nesting = (json_nesting){0};
    p->wants_key = p->in_key = false;
    call_body body = r->syntax->body;
    enter(p, body == BODY_PARAMETERS ? CALL_NEXT_TAG : body == BODY_BARE_KEYS ? CALL_BARE_KEYS : CALL_JSON);
    if (p->stage == CALL_NEXT_TAG) bytes_append_text(&p->json, "{");
    if (p->stage == CALL_BARE_KEYS) step_in_bare_keys(r, p, '{');
    return r->walk;
}

static bool step_in_opener(call_rule *r, call_position *p, char byte) {
    for (size_t i = p->tool; i < json_count(r->schemas->tools); i++) {
        if (!continues(&r->openers[i].text, &r->openers[p->tool].text, p->spelled, byte)) continue;
        p->tool = i;
        return ++p->spelled < r->openers[i].text.length || begin_arguments(r, p);
    }
    return false;
}

static bool step_in_json(call_position *p, char byte) {
    if (!p->nesting.depth && byte != '{') return false;
    bytes_append(&p->json, &byte, 1);
    nest(&p->nesting, byte);
    if (!p->nesting.depth) enter(p, CALL_CLOSING);
    return true;
}

static bool step(call_rule *r, call_position *p, char byte) {
    const bytes *closer = &r->next_tags[CLOSER];
    switch (p->stage) {
    case CALL_OPENING: return step_in_opener(r, p, byte);
    case CALL_JSON: return step_in_json(p, byte);
    case CALL_BARE_KEYS: return step_in_bare_keys(r, p, byte);
    case CALL_NEXT_TAG: return step_in_next_tag(r, p, byte);
    case CALL_KEY: return step_in_key(r, p, byte);
    case CALL_KEY_END: return step_in_key_end(r, p, byte);
    case CALL_VALUE: return step_in_value(r, p, byte);
    case CALL_CLOSING: return p->spelled < closer->length && closer->data[p->spelled++] == byte;
    default: return false;
    }
}

static bool follow(call_rule *r, call_position *p, const char *text, size_t length) {
    for (size_t i = 0; i < length; i++)
        if (!step(r, p, text[i])) return false;
    if (p->stage == CALL_OPENING) return true;
    if (p->stage == CALL_VALUE) return value_has_future(r, p);
    if (p->stage == CALL_BARE_KEYS && p->nesting.in_string && p->spelled) return held_quote_has_future(r, p);
    if (p->stage == CALL_KEY_END) return value_may_go_on(r, p, true) || value_may_go_on(r, p, false);
    return walk_takes(r, p, "", 0);
}

bool call_rule_accepts(call_rule *r, const char *text, size_t length) {
    bytes value = r->trial.value, json = r->trial.json;
    bytes_truncate(&value, 0);
    bytes_truncate(&json, 0);
    bytes_append(&value, r->now.value.data, r->now.value.length);
    r->trial = r->now;
    r->trial.value = value;
    r->trial.json = json;
    return follow(r, &r->trial, text, length);
}

void call_rule_drop(call_rule *r) {
    schema_walk_free(r->walk);
    r->walk = NULL;
    bytes_truncate(&r->now.value, 0);
    bytes_truncate(&r->now.json, 0);
    enter(&r->now, CALL_ABSENT);
}

/* Takes free text up to the end of a strict tool's name in its opener, and returns how much it took. */
static size_t watch(call_rule *r, const char *text, size_t length) {
    enum { KEPT = 2 * MAX_TAG_NAME };
    bytes *recent = &r->recent;
    if (recent->length > 2 * (size_t)KEPT) bytes_drop_front(recent, recent->length - KEPT);
    for (size_t taken = 1; r->schemas->any_strict && taken <= length; taken++) {
        bytes_append(recent, text + taken - 1, 1);
        for (size_t i = 0; i < json_count(r->schemas->tools); i++) {
            const call_opener *o = &r->openers[i];
            size_t count = o->name_end - o->known_from;
            if (!count || count > recent->length ||
                memcmp(recent->data + recent->length - count, o->text.data + o->known_from, count) != 0)
                continue;
            bytes_truncate(recent, 0);
            r->now.stage = CALL_OPENING;
            r->now.tool = i;
            r->now.spelled = o->name_end - 1;
            return taken - 1;
        }
    }
    return length;
}

void call_rule_advance(call_rule *r, const char *text, size_t length) {
    call_position *p = &r->now;
    size_t free_text = call_rule_is_active(r) ? 0 : watch(r, text, length);
    if (!call_rule_is_active(r)) return;
    bool followed = follow(r, p, text + free_text, length - free_text);
    if (!followed || (p->stage == CALL_CLOSING && p->spelled == r->next_tags[CLOSER].length)) {
        call_rule_drop(r);
        return;
    }
    if (p->stage == CALL_VALUE) settle_value(r, p);
    if (p->json.length) schema_walk_advance(r->walk, p->json.data, p->json.length);
    bytes_truncate(&p->json, 0);
}

size_t call_rule_forced(call_rule *r, char *out, size_t capacity) {
    if (r->now.stage == CALL_JSON) return schema_walk_forced(r->walk, out, capacity);
    enum { LONGEST = 48 };
    size_t length = 0;
    for (int n_possible = 1; n_possible == 1 && length < MIN(capacity, LONGEST); length += n_possible == 1) {
        char possible = 0;
        n_possible = 0;
        for (int byte = '\n'; byte < 256 && n_possible < 2; byte++) {
            out[length] = (char)byte;
            if (!call_rule_accepts(r, out, length + 1)) continue;
            possible = (char)byte;
            n_possible++;
        }
        out[length] = possible;
    }
    return length;
}

/* ---- Setting up ---- */

static void write_tags(call_rule *r) {
    const chat_syntax *s = r->syntax;
    syntax_write_closer(s, &r->next_tags[CLOSER]);
    if (s->body != BODY_PARAMETERS) return;
    const char *newline = s->values_on_own_lines ? "\n" : "", *after = s->parameter.after_name;
    int last = (int)strlen(after) - 1;
    syntax_write_tag(s, s->parameter.before_name, &r->next_tags[PARAMETER_TAG]);
    for (int i = 0; i < 2; i++) {
        const char *attribute = !s->as_string ? "" : i == BEFORE_TEXT ? s->as_string : s->as_json;
        bytes_printf(&r->key_ends[i], "%.*s%s%s%s", last, after, attribute, after + last, newline);
    }
    bytes_append_text(&r->value_end, newline);
    syntax_write_tag(s, s->parameter.close, &r->value_end);
    bytes_append_text(&r->value_end, "\n");
}

/* The name ends where the opener first differs from that of a longer name. */
static void write_opener(const call_rule *r, const json *function, call_opener *out) {
    const char *name = json_string(json_get(function, "name"), "");
    syntax_write_opener(r->syntax, name, &out->text);
    if (!tool_is_strict(function)) return;
    bytes longer = {0}, other = {0};
    bytes_printf(&longer, "%s_", name);
    syntax_write_opener(r->syntax, bytes_text(&longer), &other);
    while (out->name_end < MIN(out->text.length, other.length) &&
           out->text.data[out->name_end] == other.data[out->name_end])
        out->name_end++;
    out->name_end = MIN(out->name_end + 1, out->text.length);
    if (r->syntax->wraps_several)
        out->known_from =
            r->syntax->compact ? strlen(r->syntax->wrappers[0].open) : strcspn(bytes_text(&out->text), "\n") + 1;
    out->text.failed |= longer.failed || other.failed;
    bytes_free(&longer);
    bytes_free(&other);
}

bool call_rule_init(call_rule *r, const chat_syntax *syntax, const tool_schemas *schemas, bool opening,
                    const char *only, weft_error *err) {
    size_t count = json_count(schemas->tools);
    *r = (call_rule){.syntax = syntax,
                     .schemas = schemas,
                     .openers = calloc(count + 1, sizeof *r->openers),
                     .now.stage = opening ? CALL_OPENING : CALL_ABSENT};
    write_tags(r);
    bool failed = !r->openers || r->value_end.failed;
    for (int i = 0; i < 2; i++) failed |= r->next_tags[i].failed || r->key_ends[i].failed;
    for (size_t i = 0; !failed && i < count; i++) {
        const json *function = tool_function(schemas->tools, i);
        if (schemas->schemas[i] && (!only || json_equals(json_get(function, "name"), only)))
            write_opener(r, function, &r->openers[i]);
        failed = r->openers[i].text.failed;
    }
    return !failed || FAIL_MEMORY(err);
}

void call_rule_free(call_rule *r) {
    for (size_t i = 0; r->openers && i < json_count(r->schemas->tools); i++) bytes_free(&r->openers[i].text);
    free(r->openers);
    bytes *texts[] = {&r->next_tags[0], &r->next_tags[1], &r->key_ends[0], &r->key_ends[1], &r->value_end, &r->recent,
                      &r->now.value,    &r->now.json,     &r->trial.value, &r->trial.json,  &r->spare};
    for (size_t i = 0; i < COUNT_OF(texts); i++) bytes_free(texts[i]);
    schema_walk_free(r->walk);
}
