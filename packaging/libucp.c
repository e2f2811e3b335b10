/* libucp.so.0, which only passes each call, of UCP's or of an MPI collective, on to
 * libnearwire.so. It loads that at the first call.
 *
 * A preloaded library's dependencies are loaded before the program's own, so the system's libibverbs or hwloc
 * would take the place of those that the program came with. This one has none but the C library.
 *
 * FUNCTIONS is a list of F(name), from scripts/build-libucp. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* No function has more arguments, and each is an integer or a pointer. */
#define PARAMETERS long a, long b, long c, long d, long e, long f, long g, long h, long i
typedef long Function(PARAMETERS);

#if defined(__x86_64__)
#define JUMP(slot) "endbr64\n jmp *" slot "(%rip)\n"
#elif defined(__aarch64__)
#define JUMP(slot) "hint 34\n adrp x16, " slot "\n ldr x16, [x16, :lo12:" slot "]\n br x16\n"
#else
#error "nearwire runs on x86-64 and aarch64"
#endif

static Function *resolve(Function **slot, const char *name);

/* Each exported name is one jump through its slot, which leaves the arguments where they are. */
#define F(name)                                                                                                      \
    static Function first_##name;                                                                                    \
    __attribute__((visibility("hidden"), used)) Function *slot_##name = first_##name;                                \
    static long first_##name(PARAMETERS) {                                                                           \
        return resolve(&slot_##name, #name)(a, b, c, d, e, f, g, h, i);                                              \
    }                                                                                                                \
    __asm__(".pushsection .text\n .balign 16\n .globl " #name "\n .type " #name ", %function\n" #name ":\n"         \
            JUMP("slot_" #name) ".size " #name ", . - " #name "\n .popsection");
FUNCTIONS
#undef F

/* Loads the copies of our dependencies that lie beside the program's own libucs, which may load them later. */
static void prefer_the_programs_libraries(void) {
    static const char *const names[] = {"libgcc_s.so.1", "libibverbs.so.1", "libhwloc.so.15"};
    char folder[PATH_MAX], path[PATH_MAX + 32];
    void *libucs = dlopen("libucs.so.0", RTLD_LAZY | RTLD_NOLOAD);
    if (!libucs || dlinfo(libucs, RTLD_DI_ORIGIN, folder) != 0) return;
    for (size_t at = 0; at < sizeof names / sizeof *names; at++) {
        snprintf(path, sizeof path, "%s/%s", folder, names[at]);
        /* Where there is none, the system's will do. */
        if (!dlopen(names[at], RTLD_LAZY | RTLD_NOLOAD)) dlopen(path, RTLD_LAZY);
    }
}

static void *found(void *address, const char *name) {
    if (address) return address;
    const char *why = dlerror();
    fprintf(stderr, "nearwire: error: cannot load %s: %s; run `make install` again\n", name,
            why ? why : "libnearwire.so.0 is of another version");
    abort();
}

static void *(*find)(const char *);

static void load(void) {
    prefer_the_programs_libraries();
    void *library = found(dlopen("$ORIGIN/../libnearwire.so.0", RTLD_NOW), "libnearwire");
    find = found(dlsym(library, "nearwire_find_function"), "libnearwire");
}

/* Each by itself, since what an MPI function stands for depends on libraries that may be loaded later. */
static Function *resolve(Function **slot, const char *name) {
    static pthread_once_t loaded = PTHREAD_ONCE_INIT;
    pthread_once(&loaded, load);
    Function *function = (Function *)found(find(name), name);
    /* Release: another thread may jump through the slot at once, and must find the library's own data. */
    __atomic_store_n(slot, function, __ATOMIC_RELEASE);
    return function;
}
