// What two CPUs can do with no library in the way.
// Usage: limits CPU_A CPU_B MODE BYTES ITERATIONS     Prints the seconds that a message takes.
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { LINE = 64, RING_BYTES = 1 << 20, MAX_CELL = 16 << 10 };

typedef _Atomic uint64_t Word;
typedef struct { _Alignas(128) Word value; } Flag;

static struct {
    Flag arrived[2], credit;
    _Alignas(4096) char ring[2][RING_BYTES];
} *shared;

static int receiver;  // 0 in the parent, 1 in the child
static pid_t peer;
static char *src, *dst;
static size_t size;
// Counts on from the warm-up, so that nothing shared needs a reset.
static uint64_t sequence;

static void fail(const char *what) {
    perror(what);
    _exit(1);
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static void *map(size_t bytes, int sharing) {
    void *p = mmap(0, bytes, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    if (p == MAP_FAILED) fail("mmap");
    return p;
}

static void publish(Word *at, uint64_t value) { atomic_store_explicit(at, value, memory_order_release); }

static uint64_t await(Word *at, uint64_t least) {
    uint64_t value;
    while ((value = atomic_load_explicit(at, memory_order_acquire)) < least) {}
    return value;
}

static void barrier(void) {
    static uint64_t round;
    publish(&shared->arrived[receiver].value, ++round);
    await(&shared->arrived[!receiver].value, round);
}

static size_t whole_lines(size_t bytes) { return (bytes + LINE - 1) / LINE * LINE; }

// A call to memcpy would be much of the cost of one word.
static void copy(char *to, const char *from, size_t bytes) {
    if (bytes == 8) memcpy(to, from, 8);
    else memcpy(to, from, bytes);
    __asm__ volatile("" ::: "memory");
}

// A cell is a sequence number and then the payload, which keeps off the polled line unless it fits.
static size_t header_for(size_t payload) { return sizeof(Word) + payload <= LINE ? sizeof(Word) : LINE; }

// A ring of cells each way.
static void ping_pong(uint64_t n) {
    const size_t header = header_for(size), cell = whole_lines(header + size);
    static size_t at;
    while (n--) {
        char *out = shared->ring[receiver] + at, *in = shared->ring[!receiver] + at;
        sequence++;
        for (int turn = 0; turn < 2; turn++) {
            if (turn == receiver) {
                copy(out + header, src, size);
                publish((Word *)out, sequence);
            } else {
                await((Word *)in, sequence);
                copy(dst, in + header, size);
            }
        }
        at = at + 2 * cell > RING_BYTES ? 0 : at + cell;
    }
}

// A stream through one ring, copied in on one CPU and out on the other. Credits return in batches.
static void two_copy(uint64_t n) {
    const size_t piece = size < MAX_CELL ? size : MAX_CELL, header = header_for(piece);
    const size_t cell = whole_lines(header + piece), depth = RING_BYTES / cell;
    static size_t slot;
    static uint64_t credit;
    while (n--)
        for (size_t done = 0; done < size; done += piece) {
            const size_t bytes = size - done < piece ? size - done : piece;
            char *at = shared->ring[0] + slot * cell;
            if (++slot == depth) slot = 0;
            sequence++;
            if (receiver) {
                await((Word *)at, sequence);
                copy(dst + done, at + header, bytes);
                if (sequence - credit >= depth / 4) publish(&shared->credit.value, credit = sequence);
            } else {
                if (sequence > credit + depth) credit = await(&shared->credit.value, sequence - depth);
                copy(at + header, src + done, bytes);
                publish((Word *)at, sequence);
            }
        }
}

// Each side copies half of every message, and they never wait for each other.
static void mapped(uint64_t n) {
    const size_t half = size / 2, at = receiver * half;
    while (n--) copy(dst + at, src + at, half);
}

// The same between private memory, through the kernel.
static void cma(uint64_t n) {
    const size_t half = size / 2, at = receiver * half;
    const struct iovec from = {src + at, half}, to = {dst + at, half};
    while (n--) {
        ssize_t moved = receiver ? process_vm_readv(peer, &to, 1, &from, 1, 0)
                                 : process_vm_writev(peer, &from, 1, &to, 1, 0);
        if (moved != (ssize_t)half) fail("process_vm");
    }
}

// The parent would otherwise spin for ever on a child that has failed.
static void on_child_exit(int signal) {
    (void)signal;
    int status;
    if (waitpid(-1, &status, WNOHANG) > 0 && status) _exit(1);
}

int main(int argc, char **argv) {
    const struct { const char *name; void (*run)(uint64_t); } modes[] = {
        {"ping_pong", ping_pong}, {"two_copy", two_copy}, {"mapped", mapped}, {"cma", cma}};
    void (*run)(uint64_t) = 0;
    for (size_t m = 0; argc == 6 && m < sizeof modes / sizeof *modes; m++)
        if (!strcmp(argv[3], modes[m].name)) run = modes[m].run;
    size = run ? strtoull(argv[4], 0, 10) : 0;
    const uint64_t n = run ? strtoull(argv[5], 0, 10) : 0;
    if (!size || !n || (run == ping_pong && size > RING_BYTES / 2)) {
        fputs("usage: limits CPU_A CPU_B ping_pong|two_copy|mapped|cma BYTES ITERATIONS\n", stderr);
        return 1;
    }

    shared = map(sizeof *shared, MAP_SHARED);
    src = map(size, run == mapped ? MAP_SHARED : MAP_PRIVATE);
    dst = map(size, run == mapped ? MAP_SHARED : MAP_PRIVATE);
    signal(SIGCHLD, on_child_exit);
    const pid_t parent = getpid(), child = fork();
    if (child < 0) fail("fork");
    receiver = !child;
    peer = receiver ? parent : child;
    prctl(PR_SET_PTRACER, peer);
    if (receiver) prctl(PR_SET_PDEATHSIG, SIGKILL);

    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(atoi(argv[1 + receiver]), &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus)) fail("sched_setaffinity");
    memset(src, 1, size);
    memset(dst, 1, size);

    barrier();
    run(n / 10 + 1);
    barrier();
    const double start = now();
    run(n);
    barrier();
    if (!receiver) printf("%g\n", (now() - start) / n / (run == ping_pong ? 2 : 1));
}
