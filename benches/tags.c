/* Short tagged messages as a runtime uses them: non-blocking calls, any source, and a new tag for
 * each message. It is built for nearwire, or with -DUCX for UCX, and only the first part differs.
 *
 *   usage: tags posted|early|stored               one thread plays both workers, for callgrind
 *          tags CPU CPU posted|early MESSAGES     two processes; prints the seconds per message
 *
 * With `posted` the receives come first. With `early` the messages do, and the receiver makes
 * progress before it posts their receives. With `stored` it does so once more, after which nearwire too
 * has taken them out of the ring. */
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* So that this program's own calls add as little as they can to either library's count. */
#define INLINE static inline __attribute__((always_inline))

INLINE void require(bool condition, const char *what) {
    if (__builtin_expect(condition, 1)) return;
    fprintf(stderr, "tags cannot %s\n", what);
    exit(1);
}

#ifdef UCX
#include <ucp/api/ucp.h>

typedef struct { ucp_context_h context; ucp_worker_h worker; ucp_ep_h peer; } Side;
/* NULL if the operation was over at once. */
typedef ucs_status_ptr_t Request;

static const void *open_side(Side *side, size_t *len) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_params_t mode = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_address_t *address = NULL;
    require(!ucp_init(&params, NULL, &side->context) &&
                !ucp_worker_create(side->context, &mode, &side->worker) &&
                !ucp_worker_get_address(side->worker, &address, len), "make a worker");
    return address;
}

static void connect_side(Side *side, const void *address, size_t len) {
    (void)len;
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    require(!ucp_ep_create(side->worker, &to, &side->peer), "connect");
}

static void close_side(Side *side) { ucp_worker_destroy(side->worker), ucp_cleanup(side->context); }

static const ucp_request_param_t DEFAULTS = {0};

INLINE void start_send(Side *side, uint64_t tag, const void *bytes, size_t len, Request *request) {
    *request = ucp_tag_send_nbx(side->peer, bytes, len, tag, &DEFAULTS);
    require(!UCS_PTR_IS_ERR(*request), "send");
}

INLINE void start_recv(Side *side, uint64_t tag, void *buffer, size_t len, Request *request) {
    *request = ucp_tag_recv_nbx(side->worker, buffer, len, tag, UINT64_MAX, &DEFAULTS);
    require(!UCS_PTR_IS_ERR(*request), "receive");
}

INLINE bool progress(Side *side) { return ucp_worker_progress(side->worker); }

/* Frees the request if its operation is over, which it waits for if `block`. */
INLINE bool collect(Side *side, Request request, bool block) {
    if (!request) return true;
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
        if (!block) return false;
        progress(side);
    }
    require(status == UCS_OK, "finish an operation");
    ucp_request_free(request);
    return true;
}

#else
#include <nearwire.h>

typedef struct { nw_context *context; nw_worker *worker; nw_endpoint peer; } Side;
typedef nw_request Request;

INLINE void check(nw_error error) {
    if (__builtin_expect(error == NW_OK, 1)) return;
    fprintf(stderr, "tags: %s\n", nw_last_error());
    exit(1);
}

static const void *open_side(Side *side, size_t *len) {
    const void *address = NULL;
    check(nw_context_create(NULL, &side->context));
    check(nw_worker_create(side->context, &side->worker));
    check(nw_worker_address(side->worker, &address, len));
    return address;
}

static void connect_side(Side *side, const void *address, size_t len) {
    check(nw_connect(side->worker, address, len, &side->peer));
}

static void close_side(Side *side) { nw_worker_destroy(side->worker), nw_context_destroy(side->context); }

INLINE void start_send(Side *side, uint64_t tag, const void *bytes, size_t len, Request *request) {
    check(nw_start_send(side->worker, side->peer, tag, bytes, len, NULL, request));
}

INLINE void start_recv(Side *side, uint64_t tag, void *buffer, size_t len, Request *request) {
    check(nw_start_recv(side->worker, NW_ANY_SOURCE, tag, buffer, len, NULL, request));
}

INLINE bool progress(Side *side) {
    bool busy;
    check(nw_progress(side->worker, &busy));
    return busy;
}

INLINE bool collect(Side *side, Request request, bool block) {
    nw_error error = nw_wait(side->worker, request, block ? NW_FOREVER : 0, NULL);
    if (!block && error == NW_ERR_TIMEOUT) return false;
    check(error);
    return true;
}
#endif

/* One thread, and messages of 24 bytes. instructions.rs has the same logic in Rust. */

typedef enum { POSTED, EARLY, STORED } Order;
enum { WINDOW = 24, WARM_WINDOWS = 1000, COUNTED_WINDOWS = 4000 };
static uint64_t sent[WINDOW][3], received[WINDOW][3];

INLINE void windows(Side *sender, Side *receiver, Order order, int count) {
    bool early = order != POSTED;
    Request sends[WINDOW], receives[WINDOW];
    for (uint64_t tag = 0; count--; tag += WINDOW) {
        for (int at = 0; !early && at < WINDOW; at++)
            start_recv(receiver, tag + at, received[at], sizeof received[at], &receives[at]);
        for (int at = 0; at < WINDOW; at++)
            start_send(sender, tag + at, sent[at], sizeof sent[at], &sends[at]);
        progress(sender);
        if (order == STORED) progress(receiver);
        while (progress(receiver)) {}
        for (int at = 0; early && at < WINDOW; at++)
            start_recv(receiver, tag + at, received[at], sizeof received[at], &receives[at]);
        for (int at = 0; at < WINDOW; at++) collect(sender, sends[at], true);
        for (int at = 0; at < WINDOW; at++) collect(receiver, receives[at], true);
    }
}

__attribute__((noinline)) static void counted_windows(Side *sender, Side *receiver, Order order) {
    windows(sender, receiver, order, COUNTED_WINDOWS);
}

static void alone(Order order) {
    Side sender, receiver;
    size_t sender_len, receiver_len;
    const void *from = open_side(&sender, &sender_len), *to = open_side(&receiver, &receiver_len);
    connect_side(&sender, to, receiver_len), connect_side(&receiver, from, sender_len);
    /* The link opens only while both make progress, so neither may block yet. */
    Request send, receive;
    start_send(&sender, 0, sent, 8, &send), start_recv(&receiver, 0, received, 8, &receive);
    while (!collect(&receiver, receive, false)) progress(&sender), progress(&receiver);
    while (!collect(&sender, send, false)) progress(&sender), progress(&receiver);

    windows(&sender, &receiver, order, WARM_WINDOWS);
    for (int at = 0; at < WINDOW; at++) memset(sent[at], at + 1, sizeof sent[at]);
    counted_windows(&sender, &receiver, order);
    require(memcmp(sent, received, sizeof sent) == 0, "find the bytes that were sent");
    printf("%d messages\n", COUNTED_WINDOWS * WINDOW);
    close_side(&sender), close_side(&receiver);
}

/* Two processes, and messages of 8 bytes. Each holds its number, which is also its tag. */

/* Each side has up to DEPTH requests. A lagging receiver is at most LAG messages behind. */
enum { DEPTH = 64, LAG = 8 * DEPTH };
/* How far each side has got. It is outside the library, where a receive would disturb the queues. */
static struct { _Alignas(128) atomic_long sent; _Alignas(128) atomic_long received; } *counts;
static Request requests[DEPTH];
static long words[DEPTH];

INLINE void publish(atomic_long *count, long value) { atomic_store_explicit(count, value, memory_order_release); }

/* Makes progress until the count is at least `least`, and returns it. */
INLINE long await_count(Side *side, atomic_long *count, long least) {
    long seen;
    while ((seen = atomic_load_explicit(count, memory_order_acquire)) < least) progress(side);
    return seen;
}

INLINE void post(Side *side, long number) {
    start_recv(side, number, &words[number % DEPTH], 8, &requests[number % DEPTH]);
}

INLINE void take(Side *side, long number) {
    collect(side, requests[number % DEPTH], true);
    require(words[number % DEPTH] == number, "find the bytes that were sent");
}

static void send_all(Side *side, bool early, long first, long end) {
    for (long number = first, taken = first; number < end; number += DEPTH) {
        if (early && taken < number + DEPTH - LAG) taken = await_count(side, &counts->received, number + DEPTH - LAG);
        for (int at = 0; at < DEPTH; at++) {
            words[at] = number + at;
            start_send(side, number + at, &words[at], 8, &requests[at]);
        }
        for (int at = 0; at < DEPTH; at++) collect(side, requests[at], true);
        if (early) publish(&counts->sent, number + DEPTH);
    }
    await_count(side, &counts->received, end);
}

/* Keeps DEPTH receives posted, by replacing each as it ends. */
static void receive_posted(Side *side, long first, long end) {
    for (long number = first; number < first + DEPTH; number++) post(side, number);
    for (long number = first; number < end; number++) {
        take(side, number);
        if (number + DEPTH < end) post(side, number + DEPTH);
    }
    publish(&counts->received, end);
}

/* Posts DEPTH receives at a time, once their messages have all arrived. */
static void receive_late(Side *side, long first, long end) {
    for (long number = first, arrived = first; number < end; number += DEPTH) {
        if (arrived < number + DEPTH) {
            arrived = await_count(side, &counts->sent, number + DEPTH);
            while (progress(side)) {}
        }
        for (int at = 0; at < DEPTH; at++) post(side, number + at);
        for (int at = 0; at < DEPTH; at++) take(side, number + at);
        publish(&counts->received, number + DEPTH);
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void pair(char **cpu_names, bool early, long messages) {
    int sockets[2] = {0}, status = 0;
    counts = mmap(NULL, sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(counts != MAP_FAILED && !socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets), "reach its peer");
    pid_t child = fork();
    require(child >= 0, "fork");
    bool sends = child == 0;
    if (sends) prctl(PR_SET_PDEATHSIG, SIGKILL);
    close(sockets[!sends]);
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(atoi(cpu_names[sends]), &cpus);
    require(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "pin itself");

    Side side;
    size_t len;
    static char theirs[1 << 16];
    const void *own = open_side(&side, &len);
    require(write(sockets[sends], own, len) == (ssize_t)len, "send its address");
    ssize_t their_len = read(sockets[sends], theirs, sizeof theirs);
    require(their_len > 0, "read its peer's address");
    connect_side(&side, theirs, (size_t)their_len);

    /* The first pass warms up. */
    long timed = (messages / DEPTH + 1) * DEPTH, warm = (messages / 10 / DEPTH + 1) * DEPTH;
    const long ends[] = {0, warm, warm + timed};
    double start = 0;
    for (int pass = 0; pass < 2; pass++) {
        start = now();
        if (sends) send_all(&side, early, ends[pass], ends[pass + 1]);
        else (early ? receive_late : receive_posted)(&side, ends[pass], ends[pass + 1]);
    }
    if (!sends) {
        printf("%.6e\n", (now() - start) / (double)timed);
        require(waitpid(child, &status, 0) == child && status == 0, "see its sender succeed");
    }
    close_side(&side);
}

int main(int count, char **args) {
    const char *order = count == 2 ? args[1] : count == 5 ? args[3] : "";
    bool early = strcmp(order, "early") == 0;
    bool stored = count == 2 && strcmp(order, "stored") == 0;
    require(early || stored || strcmp(order, "posted") == 0, "start; the source has the usage");
    if (count == 2) alone(stored ? STORED : early ? EARLY : POSTED);
    else pair(&args[1], early, atol(args[4]));
    return 0;
}
