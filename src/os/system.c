#include "os/system.h"

#include "os/file.h"

#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#ifdef __APPLE__
#include <sys/sysctl.h>

/* 0 if the system does not know the name. Little-endian, so a narrower value reads right. */
static int64_t mac_figure(const char *name) {
    int64_t value = 0;
    return sysctlbyname(name, &value, &(size_t){sizeof value}, NULL, 0) == 0 ? value : 0;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

bool system_arm_has(arm_feature feature) {
#ifdef __APPLE__
    return mac_figure(feature == ARM_I8MM ? "hw.optional.arm.FEAT_I8MM" : "hw.optional.arm.FEAT_DotProd");
#elif defined(__aarch64__)
    return feature == ARM_I8MM ? getauxval(AT_HWCAP2) & HWCAP2_I8MM : getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    (void)feature;
    return false;
#endif
}

const char *system_setting(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

int64_t calendar_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

double clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

bool system_sleep(double seconds) {
    struct timespec span = {.tv_sec = (time_t)seconds, .tv_nsec = (long)(fmod(seconds, 1) * 1e9)};
    return nanosleep(&span, NULL) == 0;
}

double system_figure(const char *folder, const char *name, const char *label) {
    bytes text = {0};
    double figure = NAN;
    const char *at = file_read(path_format("%s/%s", folder, name).text, 1 << 20, &text, NULL)
                         ? strstr(bytes_text(&text), label)
                         : NULL;
    if (at) {
        char *end;
        long long value = strtoll(at += strlen(label), &end, 10);
        if (end > at && value >= 0) figure = (double)value;
    }
    bytes_free(&text);
    return figure;
}

/* The lowest limit among this process's cgroup and its ancestors, in either version of cgroups. */
static double cgroup_limit(const char *controller, double (*limit_of)(const char *folder)) {
    bytes list = {0};
    double lowest = INFINITY;
    char *rest = file_read("/proc/self/cgroup", 1 << 20, &list, NULL) ? list.data : NULL;
    for (char *line; (line = strsep(&rest, "\n"));) {
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":");
        if (!line || (*controllers && !strstr(controllers, controller))) continue;
        for (char *slash = line + strlen(line); slash; slash = strrchr(line, '/')) {
            *slash = 0;
            lowest = fmin(lowest, limit_of(path_format("/sys/fs/cgroup/%s%s", controllers, line).text));
        }
    }
    bytes_free(&list);
    return lowest;
}

static double cpu_quota(const char *folder) {
    return fmin(system_figure(folder, "cpu.max", "") / system_figure(folder, "cpu.max", " "),
                system_figure(folder, "cpu.cfs_quota_us", "") / system_figure(folder, "cpu.cfs_period_us", ""));
}

/* Cached files do not count against the limit: the kernel drops them on demand. */
static double memory_left(const char *folder) {
    return fmin(system_figure(folder, "memory.max", "") - system_figure(folder, "memory.stat", "anon "),
                system_figure(folder, "memory.limit_in_bytes", "") -
                    system_figure(folder, "memory.stat", "total_rss "));
}

int system_cores(void) {
    int cores = (int)sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
    cpu_set_t allowed, counted;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
        CPU_ZERO(&counted);
        for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
            if (!CPU_ISSET(cpu, &allowed)) continue;
            path topology = path_format("/sys/devices/system/cpu/cpu%d/topology", cpu);
            double first_sibling = system_figure(topology.text, "thread_siblings_list", "");
            CPU_SET(first_sibling < CPU_SETSIZE ? (int)first_sibling : cpu, &counted);
        }
        cores = CPU_COUNT(&counted);
    }
#elif defined(__APPLE__)
    /* From the M5 on, the second level may be fast cores too. */
    char second_level[32] = "";
    sysctlbyname("hw.perflevel1.name", second_level, &(size_t){sizeof second_level - 1}, NULL, 0);
    cores = (int)mac_figure(strcmp(second_level, "Efficiency") ? "hw.physicalcpu" : "hw.perflevel0.physicalcpu");
#endif
    return (int)fmax(1, fmin(cores, floor(cgroup_limit("cpu", cpu_quota) + 0.5)));
}

uint64_t system_available_memory(void) {
    double installed = (double)sysconf(_SC_PHYS_PAGES) * (double)system_page_bytes();
#ifdef __APPLE__
    if (mac_figure("kern.memorystatus_level")) installed *= (double)mac_figure("kern.memorystatus_level") / 100;
#endif
    double available = fmin(installed, system_figure("/proc", "meminfo", "MemAvailable:") * 1024);
    return (uint64_t)fmax(0, fmin(available, cgroup_limit("memory", memory_left)));
}

uint64_t system_peak_memory(void) {
    /* getrusage would also count the process that started this one. */
    double kilobytes = system_figure("/proc/self", "status", "VmHWM:");
    struct rusage usage;
    if (kilobytes > 0) return (uint64_t)kilobytes * 1024;
    return getrusage(RUSAGE_SELF, &usage) == 0 ? (uint64_t)usage.ru_maxrss : 0;
}

uint64_t system_random(void) {
    uint64_t value;
    return getentropy(&value, sizeof value) == 0 ? value : mix64((uint64_t)(clock_seconds() * 1e9));
}

void *system_reserve(size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    system_prefer_large_pages(memory, size);
    return memory;
}

void system_prefer_large_pages(const void *data, size_t size) {
#ifdef MADV_HUGEPAGE
    madvise((void *)data, size, MADV_HUGEPAGE);
#else
    (void)data, (void)size;
#endif
}

void system_release(void *memory, size_t size) {
    if (memory) munmap(memory, size);
}

void system_forget_mapped(const void *data, size_t size) {
    size_t lead = (uintptr_t)data % system_page_bytes();
    madvise((char *)data - lead, size + lead, MADV_DONTNEED);
}

void system_touch_mapped(const void *data, size_t size) {
#ifdef MADV_POPULATE_READ
    size_t lead = (uintptr_t)data % system_page_bytes();
    madvise((char *)data - lead, size + lead, MADV_POPULATE_READ);
#else
    (void)data, (void)size;
#endif
}

size_t system_page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }
