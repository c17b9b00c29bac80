#include "os/mapping.h"

#include "os/file.h"
#include "os/system.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

/* The signal handler walks these without a lock, so they are reused and never freed. */
typedef struct mapped_file {
    struct mapped_file *next;
    _Atomic(uint8_t *) start; /* NULL while it is unused */
    atomic_size_t size;
    atomic_bool spoilt;
    int descriptor;
    uint64_t stamp;
    file_status last_seen;
    bool moved; /* its name no longer leads to it */
} mapped_file;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(mapped_file *) mapped_files;
static struct sigaction earlier_action;

static void on_bus_error(int number, siginfo_t *info, void *context) {
    for (mapped_file *f = mapped_files; f && info->si_code > 0; f = f->next) {
        uint8_t *start = f->start;
        if (!start || (uintptr_t)info->si_addr - (uintptr_t)start >= f->size) continue;
        f->spoilt = true;
        if (mmap(start, f->size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) return;
    }
    if (earlier_action.sa_flags & SA_SIGINFO) {
        earlier_action.sa_sigaction(number, info, context);
        return;
    }
    sigaction(number, &earlier_action, NULL);
    raise(number);
}

/* The caller holds the lock. */
static mapped_file *unused_record(void) {
    for (mapped_file *f = mapped_files; f; f = f->next)
        if (!f->start) return f;
    mapped_file *f = calloc(1, sizeof *f);
    if (!f) return NULL;
    if (!mapped_files)
        sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO}, &earlier_action);
    f->next = mapped_files;
    mapped_files = f;
    return f;
}

static mapped_file *watch(void *data, int descriptor, file_status status) {
    pthread_mutex_lock(&lock);
    mapped_file *f = unused_record();
    if (f) {
        f->descriptor = descriptor;
        f->stamp = file_stamp(status);
        f->last_seen = status;
        f->moved = false;
        f->spoilt = false;
        f->size = status.size;
        f->start = data;
    }
    pthread_mutex_unlock(&lock);
    return f;
}

bool mapping_open(mapping *map, const char *name, weft_error *err) {
    *map = (mapping){0};
    int descriptor = file_open(name, FILE_READ);
    if (descriptor < 0) return file_fail(err, "open", name);
    file_status status = file_status_of_open(descriptor);
    bool ok = status.kind != FILE_MISSING || file_fail(err, "read", name);
    if (ok && status.size > 0) {
        void *data = mmap(NULL, status.size, PROT_READ, MAP_SHARED, descriptor, 0);
        mapped_file *file = data == MAP_FAILED ? NULL : watch(data, descriptor, status);
        if (file) {
            *map = (mapping){.data = data, .size = status.size, .file = file};
            return true;
        }
        ok = file_fail(err, "map", name);
        if (data != MAP_FAILED) munmap(data, status.size);
    }
    file_close(descriptor);
    return ok;
}

bool mapping_reserve(mapping *map, size_t size) {
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    *map = data == MAP_FAILED ? (mapping){0} : (mapping){.data = data, .size = size};
    return map->data;
}

void mapping_close(mapping *map) {
    if (map->file) {
        pthread_mutex_lock(&lock);
        file_close(map->file->descriptor);
        map->file->start = NULL;
        pthread_mutex_unlock(&lock);
    }
    if (map->data) munmap((void *)map->data, map->size);
    *map = (mapping){0};
}

/* A writer can restore the modification time but not the change time. That also moves with the file's links, owner,
 * permissions and name, so a move that one of those explains is not taken for a write. */
static bool was_written(mapped_file *f, const char *name) {
    file_status before = f->last_seen, now = file_status_of_open(f->descriptor);
    if (now.size != before.size || now.modified != before.modified) return true;
    if (now.changed == before.changed) return false;
    bool was_moved = f->moved;
    f->moved = file_status_of(name).inode != now.inode;
    f->last_seen = now;
    return now.links == before.links && now.access == before.access && f->moved == was_moved;
}

bool mapping_check(mapping map, const char *name, weft_error *err) {
    if (!map.file) return true;
    pthread_mutex_lock(&lock);
    if (was_written(map.file, name)) map.file->spoilt = true;
    pthread_mutex_unlock(&lock);
    return !map.file->spoilt ||
           FAIL(err, WEFT_ERR_IO, "%.700s was changed or became unreadable while in use; start weft again", name);
}

uint64_t mapping_stamp(mapping map) { return map.file ? map.file->stamp : 0; }

/* Whole large pages are asked for, since one cannot cross the edge of what has been. */
void mapping_prefer_large_pages(const void *data, size_t size) {
    mapping map = mapping_around(data);
    if (!map.data) return;
    size_t offset = (size_t)((const uint8_t *)data - map.data), first = offset - offset % LARGE_PAGE_BYTES;
    system_prefer_large_pages(map.data + first, MIN(ROUND_UP(offset + size, LARGE_PAGE_BYTES), map.size) - first);
}

mapping mapping_around(const void *address) {
    mapping found = {0};
    pthread_mutex_lock(&lock);
    for (mapped_file *f = mapped_files; f; f = f->next)
        if (f->start && (uintptr_t)address - (uintptr_t)f->start < f->size)
            found = (mapping){.data = f->start, .size = f->size, .file = f};
    pthread_mutex_unlock(&lock);
    return found;
}
