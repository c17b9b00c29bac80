#include "base/progress.h"

#include <stdarg.h>
#include <stdio.h>

bool progress_step(progress p, const char *step, uint64_t done, uint64_t total, weft_error *err) {
    return !p.report || p.report(p.user, step, done, total) || FAIL(err, WEFT_ERR_CANCELLED, "stopped");
}

bool progress_notice(progress p, weft_error *err, const char *format, ...) {
    char text[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    return progress_step(p, text, 0, 0, err);
}

short_text human_bytes(uint64_t bytes) {
    short_text out;
    double size = (double)bytes;
    if (size >= 999.5e6) snprintf(out.text, sizeof out.text, "%.2f GB", size / 1e9);
    else if (size >= 999.5e3) snprintf(out.text, sizeof out.text, "%.0f MB", size / 1e6);
    else if (size >= 1e3) snprintf(out.text, sizeof out.text, "%.0f kB", size / 1e3);
    else snprintf(out.text, sizeof out.text, "%.0f B", size);
    return out;
}

short_text human_seconds(double seconds) {
    short_text out;
    if (seconds >= 5400) snprintf(out.text, sizeof out.text, "%.1f h", seconds / 3600);
    else if (seconds >= 100) snprintf(out.text, sizeof out.text, "%.0f min", seconds / 60);
    else snprintf(out.text, sizeof out.text, "%.0f s", seconds < 1 ? 1 : seconds);
    return out;
}
