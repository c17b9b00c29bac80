/* What differs between operating systems. */
#pragma once

#include "base/common.h"

#include <locale.h>
#ifdef __APPLE__
#include <xlocale.h> /* where it keeps uselocale */
#endif

/* Seconds on a clock that never jumps. */
double clock_seconds(void);
/* The time since 1970. */
int64_t calendar_nanoseconds(void);

/* Returns false if a signal ended the wait early. */
bool system_sleep(double seconds);

/* The number that follows `label` in a small kernel file, or NAN. */
double system_figure(const char *folder, const char *name, const char *label);

/* Physical cores that this process may use, within its affinity mask and its cgroup's CPU quota. On a Mac, the
 * performance cores. */
int system_cores(void);

/* Bytes that this process could hold without swapping, within its cgroup's limit. */
uint64_t system_available_memory(void);

/* The most memory that this process has had resident, mapped weights included. */
uint64_t system_peak_memory(void);

typedef enum { ARM_DOT_PRODUCT, ARM_I8MM } arm_feature;
bool system_arm_has(arm_feature feature);

uint64_t system_random(void);

/* An environment variable, or NULL if it is unset or empty. */
const char *system_setting(const char *name);

size_t system_page_bytes(void);

/* Zeroed, page-aligned memory that costs nothing until it is touched. NULL on failure. */
void *system_reserve(size_t size);
void system_release(void *memory, size_t size);

/* Drops part of a mapped file from this process's resident memory. Reading it again still works. */
void system_forget_mapped(const void *data, size_t size);
/* Large pages spare the processor most look-ups of addresses. `data` begins a page. */
enum { LARGE_PAGE_BYTES = 2 << 20 };
void system_prefer_large_pages(const void *data, size_t size);
/* Maps all of its pages now. Prefetching skips a page that has never been touched. */
void system_touch_mapped(const void *data, size_t size);
