#include "cli/chat.h"

#include "cli/terminal.h"
#include "os/system.h"

#include <ctype.h>
#include <histedit.h>

enum { HISTORY_LINES = 1000 };
static const double PASTE_GAP_SECONDS = 0.01;

static bool continuing;

static char *prompt_text(EditLine *editor) {
    (void)editor;
    return continuing ? ". " : "> ";
}

static bool more_is_pasted(EditLine *editor) {
    el_set(editor, EL_PREP_TERM, 1); /* or the terminal would hide a line that has not ended */
    bool more = input_arrives(PASTE_GAP_SECONDS);
    if (!more) el_set(editor, EL_PREP_TERM, 0);
    return more;
}

#define QUOTES "\"\"\""

/* Takes the quotes off a turn that has both. Returns true if the closing ones are still to come. */
static bool awaits_quotes(bytes *turn) {
    size_t size = strlen(QUOTES);
    if (!starts_with(bytes_text(turn), QUOTES)) return false;
    if (!strstr(turn->data + size, QUOTES)) return true;
    if (turn->length < 2 * size || !ends_with(turn->data, QUOTES)) return false;
    bytes_truncate(turn, turn->length - size);
    bytes_drop_front(turn, size);
    return false;
}

/* A turn goes on after a line that ends in a backslash, between triple quotes, and through the lines of a paste. False
 * at the input's end. */
static bool read_turn(EditLine *editor, bytes *turn) {
    bytes_truncate(turn, 0);
    el_resize(editor);
    for (continuing = false;; continuing = true) {
        int count;
        const char *line = el_gets(editor, &count);
        if (forget_ctrl_c()) {
            fputs("\n", stderr);
            bytes_truncate(turn, 0);
            return true;
        }
        if (!line) return false;
        size_t length = strcspn(line, "\r\n");
        bool pasted = more_is_pasted(editor);
        bool marked = !pasted && length > 0 && line[length - 1] == '\\';
        bytes_append(turn, line, length - marked);
        if (!pasted && !marked && !awaits_quotes(turn)) return true;
        bytes_append_text(turn, "\n");
    }
}

/* The turn is forgotten after a failure, or a Ctrl-C before any answer. */
static bool send(chat_session *s, const char *text, weft_error *err) {
    transcript *t = &s->transcript;
    size_t before = count_turns(t);
    bytes question = s->attachments;
    s->attachments = (bytes){0};
    append_paragraph(&question, text, strlen(text));
    bool ok = (!question.failed || FAIL_MEMORY(err)) && transcript_ask(t, question.data, question.length, err) &&
              transcript_answer(t, s->model, 0, clock_seconds(), err);
    bool taken_back = ok && interrupted() && !turn_at(t, before)->reply.answer.length;
    if (taken_back) remark("that turn is forgotten");
    if (!ok || taken_back) transcript_truncate(t, before);
    bytes_free(&question);
    return ok;
}

static bool take_line(chat_session *s, bytes *line, weft_error *err) {
    if (!is_command(line->data))
        return send(s, line->data + (*line->data == '/' && line->data[1] == '/' && isalpha((uint8_t)line->data[2])),
                    err);
    while (isspace((uint8_t)line->data[line->length - 1])) bytes_truncate(line, line->length - 1);
    return obey_command(s, line->data, err);
}

static void take_turns(chat_session *s, EditLine *editor, History *lines) {
    bytes turn = {0};
    while (!interrupted() && !s->leaving && read_turn(editor, &turn)) {
        if (turn.failed || turn.length == strspn(bytes_text(&turn), " \t\n")) continue;
        history(lines, &(HistEvent){0}, H_ENTER, turn.data);
        weft_error err;
        if (!take_line(s, &turn, &err)) print_line(stderr, "weft: ", err.message);
        forget_ctrl_c();
    }
    bytes_free(&turn);
}

bool converse(weft_model *model, const arguments *a, const bytes *attachments, album *images, weft_error *err) {
    chat_session s = {.model = model, .transcript = {.settings = *a, .images = *images}};
    *images = (album){0};
    bytes_append(&s.attachments, attachments->data, attachments->length);
    /* Under the bare C locale the editor would drop every letter beyond ASCII. */
    console_use_utf8();
    EditLine *editor = el_init("weft", stdin, is_terminal(stdout) ? stdout : stderr, stderr);
    History *lines = history_init();
    bool ok = (editor && lines) || FAIL_MEMORY(err);
    if (ok) {
        history(lines, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
        el_set(editor, EL_EDITOR, "emacs");
        el_set(editor, EL_PROMPT, prompt_text);
        el_set(editor, EL_HIST, history, lines);
        el_set(editor, EL_BIND, "^I", "ed-insert", NULL);
        el_source(editor, NULL);
        remark("/help lists the commands, Ctrl-C stops a reply, and Ctrl-D leaves");
        take_turns(&s, editor, lines);
        fputs("\n", stderr);
    }
    if (lines) history_end(lines);
    if (editor) el_end(editor);
    transcript_free(&s.transcript);
    bytes_free(&s.attachments);
    return ok;
}
