// Makes every call of the C API between the three ranks of a job, rightly and wrongly.
#define _POSIX_C_SOURCE 200809L
#include <nearwire.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS = 3, LARGE = 300000 };

static nw_worker *worker;
static nw_group *world;
static size_t rank, before;
static nw_endpoint self, next, previous;

static void expect(bool holds, const char *what, int line) {
    if (holds) return;
    fprintf(stderr, "rank %zu, line %d: %s (last error: %s)\n", rank, line, what, nw_last_error());
    exit(EXIT_FAILURE);
}

#define HOLDS(condition) expect(condition, #condition, __LINE__)
#define OK(call) HOLDS((call) == NW_OK)
#define FAILS(call, code, words) HOLDS((call) == (code) && strstr(nw_last_error(), words))
#define REFUSED(call, words) FAILS(call, NW_ERR_ARGUMENT, words)

static bool all_are(const void *bytes, size_t len, size_t value) {
    for (size_t at = 0; at < len; at++)
        if (((const unsigned char *)bytes)[at] != value) return false;
    return true;
}

static void contexts_and_addresses(void) {
    const char *wrong[] = {"NEARWIRE_MOVER=cma", NULL}, *bare[] = {"cma", NULL};
    const char *right[] = {"nearwire_eager_limit = 64K\r\n", NULL};
    nw_context_options options = {sizeof options, wrong};
    nw_context *context, *of_job;
    FAILS(nw_context_create(&options, &context), NW_ERR_SETTING, "NEARWIRE_MOVERS");
    HOLDS(context == NULL);
    options.settings = bare;
    REFUSED(nw_context_create(&options, &context), "NAME=VALUE");
    options.settings = right;
    OK(nw_context_create(&options, &context));
    OK(nw_job_context(worker, &of_job));
    OK(nw_context_destroy(of_job));

    nw_worker *other;
    const void *address;
    size_t len, found;
    nw_endpoint itself;
    nw_request request;
    OK(nw_worker_create(context, &other));
    OK(nw_context_destroy(context));
    OK(nw_worker_address(other, &address, &len));
    REFUSED(nw_connect(other, address, len - 1, &itself), "bad address");
    OK(nw_connect(other, address, len, &itself));
    REFUSED(nw_send(other, next, 0, "", 0, NULL), "endpoint");
    REFUSED(nw_send(other, NW_ANY_SOURCE, 0, "", 0, NULL), "endpoint");
    REFUSED(nw_job_rank(other, &found, NULL), "in no job");
    REFUSED(nw_job_rank_of(worker, itself, &found), "not of this job");
    OK(nw_job_rank_of(worker, previous, &found));
    HOLDS(found == before);
    FAILS(nw_job_endpoint(worker, RANKS, &itself), NW_ERR_ARGUMENT, "no such rank");

    nw_group *alone;
    OK(nw_group_create(other, &address, &len, 1, &alone));
    OK(nw_barrier(other, alone));
    OK(nw_group_destroy(alone));

    // A worker that goes takes its requests along, and fails its peers' endpoints.
    nw_endpoint gone;
    OK(nw_connect(worker, address, len, &gone));
    OK(nw_start_recv(other, NW_ANY_SOURCE, 1, NULL, 0, NULL, &request));
    REFUSED(nw_cancel(worker, request), "another worker's");
    OK(nw_worker_destroy(other));
    FAILS(nw_recv(worker, gone, 0, NULL, 0, NULL, NULL), NW_ERR_PEER, "peer");
    HOLDS(nw_check(worker, gone) == NW_ERR_PEER && strchr(nw_version(), '.'));
}

static void bad_arguments(void) {
    char byte = 0;
    REFUSED(nw_progress(NULL, NULL), "`worker` is null");
    REFUSED(nw_start_send(worker, self, 1, &byte, 1, NULL, NULL), "`request` is null");
    REFUSED(nw_send(worker, self, 1, NULL, 1, NULL), "null but has a length");
    REFUSED(nw_send(worker, self, 1, &byte, (size_t)-1, NULL), "negative");
    REFUSED(nw_wait(worker, 0, 0, NULL), "ended already");
    void *memory;
    REFUSED(nw_alloc(worker, (size_t)-1, &memory), "negative");
    int status;
    if (fork() == 0) _exit(nw_next_done(worker, NW_FOREVER, &(uint64_t){0}));
    HOLDS(wait(&status) > 0 && WEXITSTATUS(status) == NW_ERR_FORKED);
    REFUSED(nw_free(&byte), "not from nw_alloc");
    REFUSED(nw_wait_until(worker, NULL, NULL, 0), "`done` is null");
    HOLDS(nw_worker_destroy(NULL) == NW_OK && nw_free(NULL) == NW_OK);
    HOLDS(nw_probe(worker, self, 1, NULL, 0, NULL, NULL) == NW_ERR_TIMEOUT);
}

static void options_of_other_releases(void) {
    struct { size_t size; uint64_t data; } older = {sizeof older, 5};
    struct { nw_send_options known; uint64_t added; } newer = {{sizeof newer, 6, 0, 0}, 1};
    nw_send_options unsized = {0, 0, 0, 0}, flagged = {sizeof flagged, 0, 0, 2};
    REFUSED(nw_send(worker, self, 2, "", 0, &unsized), "sizeof");
    REFUSED(nw_send(worker, self, 2, "", 0, &flagged), "flag is unknown");
    REFUSED(nw_send(worker, self, 2, "", 0, &newer.known), "newer than this library");
    newer.added = 0;
    OK(nw_send(worker, self, 2, "", 0, (const void *)&older));
    OK(nw_try_send(worker, self, 2, "", 0, &newer.known));
    for (uint64_t data = 5; data <= 6; data++) {
        nw_status status;
        OK(nw_recv(worker, self, 2, NULL, 0, NULL, &status));
        HOLDS(status.data == data);
    }
}

static void tags(void) {
    void *heap, *plain = malloc(LARGE);
    nw_region *region;
    OK(nw_alloc(worker, LARGE, &heap));
    OK(nw_region_create(worker, plain, LARGE, &region));
    memset(heap, (int)rank + 1, LARGE);

    nw_send_options envelope = {sizeof envelope, rank, 9, NW_SEND_SYNCHRONOUS};
    nw_recv_options filter = {sizeof filter, 0xff, 0, 9, 0};
    nw_request send, receive;
    nw_status status;
    uint64_t token;
    OK(nw_start_send(worker, next, 0x1234, heap, LARGE, &envelope, &send));
    OK(nw_watch(worker, send, 77));
    OK(nw_probe(worker, NW_ANY_SOURCE, 0x1200, &filter, NW_FOREVER, &status, &filter.claim));
    HOLDS(status.source == previous && status.tag == 0x1234 && status.len == LARGE);
    HOLDS(status.data == before && status.context == 9);
    OK(nw_start_recv(worker, NW_ANY_SOURCE, 0, plain, LARGE, &filter, &receive));
    REFUSED(nw_recv(worker, NW_ANY_SOURCE, 0, plain, 0, &filter, NULL), "received already");
    OK(nw_wait(worker, receive, NW_FOREVER, NULL));
    HOLDS(all_are(plain, LARGE, before + 1));
    OK(nw_next_done(worker, NW_FOREVER, &token));
    HOLDS(token == 77 && nw_next_done(worker, 0, &token) == NW_ERR_TIMEOUT);
    OK(nw_wait(worker, send, 0, NULL));

    // Its place is used again, and the old number stays stale.
    OK(nw_start_recv(worker, previous, 3, NULL, 0, NULL, &receive));
    REFUSED(nw_wait(worker, send, 0, NULL), "ended already");
    FAILS(nw_wait(worker, receive, 1000000, NULL), NW_ERR_TIMEOUT, "not happened yet");
    OK(nw_cancel(worker, receive));
    HOLDS(nw_wait(worker, receive, NW_FOREVER, NULL) == NW_ERR_CANCELLED);

    char cut[3] = "";
    OK(nw_send(worker, next, 4, "hello", 5, NULL));
    HOLDS(nw_recv(worker, previous, 4, cut, 2, NULL, &status) == NW_ERR_TRUNCATED);
    HOLDS(status.len == 5 && strcmp(cut, "he") == 0);

    OK(nw_region_destroy(region));
    free(plain);
    OK(nw_free(heap));
}

enum { ASK, ANSWER, UNSET };
static char landing[LARGE];
static nw_payload *answer;

static void *place(void *count, nw_endpoint from, const void *header, size_t header_len, size_t len) {
    HOLDS(count && from == previous && header_len == 2 && !memcmp(header, "hi", 2) && len == LARGE);
    return landing;
}

static void on_ask(void *count, const nw_message *message) {
    HOLDS(message->payload == landing && all_are(landing, message->payload_len, before + 1));
    /* Any call that does not block works, and to any peer. */
    char echo = 0;
    nw_endpoint own;
    nw_request request;
    OK(nw_progress(worker, NULL));
    OK(nw_job_endpoint(worker, rank, &own));
    OK(nw_start_recv(worker, own, 77, &echo, 1, NULL, &request));
    HOLDS(nw_wait(worker, request, 0, NULL) == NW_ERR_TIMEOUT);
    HOLDS(nw_wait(worker, request, NW_FOREVER, NULL) == NW_ERR_TIMEOUT);
    REFUSED(nw_send(worker, own, 77, "x", 1, NULL), "handler cannot block");
    OK(nw_try_send(worker, own, 77, "y", 1, NULL));
    OK(nw_wait(worker, request, 0, NULL));
    HOLDS(echo == 'y');
    REFUSED(nw_worker_destroy(worker), "callback");
    OK(nw_reply(message, ANSWER, NULL, 0, message->header, message->header_len));
    ++*(int *)count;
}

static void on_answer(void *count, const nw_message *message) {
    HOLDS(message->source == next);
    OK(nw_keep(message, &answer));
    ++*(int *)count;
}

static bool is_two(void *count) { return *(int *)count == 2; }

static void active_messages(void) {
    static char question[LARGE];
    static int handled;
    nw_handler_options options = {sizeof options, place};
    nw_request request;
    OK(nw_set_handler(worker, ASK, on_ask, &handled, &options));
    OK(nw_set_handler(worker, ANSWER, on_answer, &handled, NULL));
    OK(nw_barrier(worker, world));
    memset(question, (int)rank + 1, LARGE);
    OK(nw_start_send_active(worker, next, ASK, "hi", 2, question, LARGE, &request));
    OK(nw_wait_until(worker, is_two, &handled, NW_FOREVER));
    OK(nw_wait(worker, request, NW_FOREVER, NULL));
    OK(nw_flush_replies(worker));

    const void *bytes;
    size_t len;
    OK(nw_payload_bytes(answer, &bytes, &len));
    HOLDS(len == 2 && !memcmp(bytes, "hi", 2));
    OK(nw_payload_destroy(answer));

    nw_error error;
    OK(nw_set_handler(worker, ANSWER, NULL, NULL, NULL));
    OK(nw_send_active(worker, self, ANSWER, NULL, 0, NULL, 0));
    while ((error = nw_check(worker, self)) == NW_OK) {}
    FAILS(error, NW_ERR_UNHANDLED, "id 1");
}

static void one_sided(nw_window *window) {
    const void *key;
    char theirs[2048], got[8];
    void *memory;
    size_t len;
    nw_status status;
    nw_remote *remote;
    nw_endpoint owner;
    OK(nw_window_key(window, &key, &len));
    OK(nw_send(worker, previous, 5, key, len, NULL));
    OK(nw_recv(worker, next, 5, theirs, sizeof theirs, NULL, &status));
    REFUSED(nw_remote_create(worker, theirs, 3, &remote), "bad key");
    OK(nw_remote_create(worker, theirs, status.len, &remote));
    OK(nw_remote_describe(remote, &owner, &len));
    HOLDS(owner == next && len == 64);

    uint64_t old;
    nw_request request;
    nw_put_options signal = {sizeof signal, {0, 8, NW_ATOMIC_ADD, 2, 0}};
    OK(nw_start_put(worker, remote, 16, "near", 4, NULL, &request));
    OK(nw_fence(worker, next));
    OK(nw_put(worker, remote, 20, "wire", 4, &signal));
    OK(nw_wait(worker, request, NW_FOREVER, NULL));
    OK(nw_wait_signal(worker, window, 0, 1, previous, NW_FOREVER, &old));
    OK(nw_window_bytes(window, &memory, NULL));
    HOLDS(old == 2 && !memcmp((char *)memory + 16, "nearwire", 8));
    HOLDS(nw_wait_signal(worker, window, 0, 3, NW_ANY_SOURCE, 0, NULL) == NW_ERR_TIMEOUT);
    OK(nw_flush(worker, NW_ANY_SOURCE));
    OK(nw_get(worker, remote, 16, got, 4));
    OK(nw_start_get(worker, remote, 20, got + 4, 4, &request));
    OK(nw_wait(worker, request, NW_FOREVER, NULL));
    HOLDS(!memcmp(got, "nearwire", 8));

    const struct { nw_atomic_op op; uint64_t operand, old; } steps[] = {
        {NW_ATOMIC_SWAP, 12, 0}, {NW_ATOMIC_ADD, 2, 12}, {NW_ATOMIC_AND, 7, 14}, {NW_ATOMIC_OR, 3, 6},
        {NW_ATOMIC_XOR, 5, 7},   {NW_ATOMIC_COMPARE_SWAP, 9, 2}, {NW_ATOMIC_COMPARE_SWAP, 1, 9}};
    for (size_t at = 0; at < sizeof steps / sizeof *steps; at++) {
        OK(nw_fetch(worker, remote, (nw_atomic){8, 4, steps[at].op, steps[at].operand, 2}, &old));
        HOLDS(old == steps[at].old);
    }
    OK(nw_fetch(worker, remote, (nw_atomic){8, 4, NW_ATOMIC_ADD, 1, 0}, NULL));
    OK(nw_start_fetch(worker, remote, (nw_atomic){8, 4, NW_ATOMIC_ADD, 1, 0}, &request));
    OK(nw_wait(worker, request, NW_FOREVER, &status));
    HOLDS(status.data == 10);
    REFUSED(nw_fetch(worker, remote, (nw_atomic){8, 32, NW_ATOMIC_ADD, 1, 0}, &old), "4 or 8");
    REFUSED(nw_fetch(worker, remote, (nw_atomic){8, 4, 0, 1, 0}, &old), "NW_ATOMIC_");
    REFUSED(nw_fetch(worker, remote, (nw_atomic){8, 4, NW_ATOMIC_OR, 1ull << 32, 0}, &old), "fit");
    FAILS(nw_get(worker, remote, 60, got, 8), NW_ERR_BOUNDS, "past the end");
    OK(nw_start_flush(worker, next, &request));
    OK(nw_wait(worker, request, NW_FOREVER, NULL));

    OK(nw_barrier(worker, world));
    OK(nw_window_fetch(window, (nw_atomic){8, 4, NW_ATOMIC_OR, 0, 0}, &old));
    HOLDS(old == 11);
    OK(nw_window_destroy(window));
    OK(nw_barrier(worker, world));
    FAILS(nw_get(worker, remote, 0, got, 8), NW_ERR_STALE, "stale");
    OK(nw_remote_destroy(remote));
}

static void windows(void) {
    uint64_t own[8] = {0};
    nw_window *window;
    OK(nw_window_create(worker, sizeof own, &window));
    one_sided(window);
    OK(nw_window_expose(worker, own, sizeof own, &window));
    one_sided(window);
}

static void sleeping(void) {
    struct pollfd watched = {0, POLLIN, 0};
    nw_waker *waker;
    bool armed = false, busy;
    OK(nw_event_fd(worker, &watched.fd));
    OK(nw_waker_create(worker, &waker));
    while (!armed) {
        OK(nw_progress(worker, &busy));
        OK(nw_arm(worker, &armed));
    }
    OK(nw_wake(waker));
    HOLDS(poll(&watched, 1, 30000) == 1);
    OK(nw_waker_destroy(waker));
}

static void services(void) {
    nw_listener *listener;
    nw_connection_request *asking;
    nw_endpoint server, client;
    nw_status status;
    uint16_t port;
    const char *from;
    char place[32], theirs[2048];
    REFUSED(nw_listen(worker, "localhost", &listener), "a host and a port");
    OK(nw_listen(worker, "127.0.0.1:0", &listener));
    HOLDS(nw_incoming(worker, listener, 0, &asking) == NW_ERR_TIMEOUT);
    OK(nw_listener_port(listener, &port));
    OK(nw_send(worker, previous, 8, &port, sizeof port, NULL));
    OK(nw_recv(worker, next, 8, &port, sizeof port, NULL, NULL));
    snprintf(place, sizeof place, " 127.0.0.1:%u\n", port);

    OK(nw_connect_to(worker, place, &server));
    OK(nw_incoming(worker, listener, NW_FOREVER, &asking));
    OK(nw_connection_request_peer(asking, &from));
    HOLDS(strstr(from, "127.0.0.1:"));
    OK(nw_reject(asking));
    FAILS(nw_recv(worker, server, 0, NULL, 0, NULL, NULL), NW_ERR_PEER, "rejected");
    OK(nw_abort(worker, server));

    OK(nw_connect_to(worker, place, &server));
    OK(nw_incoming(worker, listener, NW_FOREVER, &asking));
    OK(nw_accept(worker, asking, false, &client));
    OK(nw_listener_destroy(listener));
    nw_window *window;
    nw_remote *remote;
    const void *key;
    size_t len;
    OK(nw_window_expose(worker, place, sizeof place, &window));
    OK(nw_window_client_key(window, &key, &len));
    OK(nw_send(worker, client, 9, key, len, NULL));
    OK(nw_recv(worker, server, 9, theirs, sizeof theirs, NULL, &status));
    OK(nw_remote_create_at(worker, server, theirs, status.len, &remote));
    OK(nw_get(worker, remote, 1, theirs, 3));
    HOLDS(!memcmp(theirs, "127", 3));
    OK(nw_remote_destroy(remote));
    OK(nw_close(worker, server));
    FAILS(nw_send(worker, server, 0, "", 0, NULL), NW_ERR_PEER, "closed by this worker");
    FAILS(nw_recv(worker, client, 0, NULL, 0, NULL, NULL), NW_ERR_PEER, "has closed");
    nw_request request;
    OK(nw_start_close(worker, client, &request));
    OK(nw_wait(worker, request, NW_FOREVER, NULL));
    OK(nw_window_destroy(window));

    nw_waker *waker;
    OK(nw_waker_create(worker, &waker));
    OK(nw_set_interruptible(worker, true));
    OK(nw_wake(waker));
    HOLDS(nw_recv(worker, next, 10, NULL, 0, NULL, NULL) == NW_ERR_WOKEN);
    OK(nw_set_interruptible(worker, false));
    OK(nw_waker_destroy(waker));
}

static void collectives(void) {
    const size_t lens[RANKS] = {1, 0, 2}, own[RANKS] = {lens[rank], lens[rank], lens[rank]};
    const char *unequal[RANKS] = {"a", "", "bc"};
    char word[] = "abc", got[7] = "", letter;
    if (rank != 1) memset(word, 0, 3);
    OK(nw_bcast(worker, world, 1, word, 3));
    OK(nw_scatter(worker, world, 2, rank == 2 ? word : NULL, NULL, &letter, 1));
    HOLDS(letter == "abc"[rank]);
    OK(nw_gather(worker, world, 0, &letter, 1, rank == 0 ? got : NULL, NULL));
    HOLDS(strcmp(got, rank == 0 ? "abc" : "") == 0);
    OK(nw_allgather(worker, world, &letter, 1, got + 3, NULL));
    HOLDS(strcmp(got + 3, "abc") == 0);
    OK(nw_alltoall(worker, world, word, got, 1));
    HOLDS(all_are(got, 3, (size_t)letter));

    OK(nw_scatter(worker, world, 0, word, lens, got, lens[rank]));
    HOLDS(!memcmp(got, unequal[rank], lens[rank]));
    OK(nw_gather(worker, world, 1, "xy", lens[rank], got, lens));
    HOLDS(rank != 1 || !memcmp(got, "xxy", 3));
    OK(nw_allgather(worker, world, unequal[rank], lens[rank], got, lens));
    HOLDS(!memcmp(got, "abc", 3));
    OK(nw_alltoallv(worker, world, word, lens, got, own));
    HOLDS(!memcmp(got + 2 * lens[rank], unequal[rank], lens[rank]));
    REFUSED(nw_alltoall(worker, world, got, got + 2, 1), "overlap");

    const size_t backwards[] = {2, 0};
    nw_group *pair;
    size_t place_in_pair, size;
    if (rank == 1) {
        REFUSED(nw_group_select(worker, world, backwards, 2, &pair), "not in the group");
        return;
    }
    OK(nw_group_select(worker, world, backwards, 2, &pair));
    OK(nw_group_rank(pair, &place_in_pair, &size));
    OK(nw_bcast(worker, pair, 0, &letter, 1));
    HOLDS(letter == 'c' && size == 2 && place_in_pair == 1 - rank / 2);
    OK(nw_group_destroy(pair));
}

// The ranks hold -1, 2 and 3, so that a wrong width or sign shows.
#define CHECK_TYPE(T, code, least)                                                                 \
    do {                                                                                           \
        T item = (T)(rank ? (int)rank + 1 : -1);                                                   \
        OK(nw_allreduce(worker, world, &item, &item, 1, code, NW_OP_MIN));                         \
        HOLDS(item == (least));                                                                    \
    } while (0)

static void reductions(void) {
    CHECK_TYPE(int8_t, NW_TYPE_INT8, -1);
    CHECK_TYPE(int16_t, NW_TYPE_INT16, -1);
    CHECK_TYPE(int32_t, NW_TYPE_INT32, -1);
    CHECK_TYPE(int64_t, NW_TYPE_INT64, -1);
    CHECK_TYPE(uint8_t, NW_TYPE_UINT8, 2);
    CHECK_TYPE(uint16_t, NW_TYPE_UINT16, 2);
    CHECK_TYPE(uint32_t, NW_TYPE_UINT32, 2);
    CHECK_TYPE(uint64_t, NW_TYPE_UINT64, 2);
    CHECK_TYPE(float, NW_TYPE_FLOAT, -1);
    CHECK_TYPE(double, NW_TYPE_DOUBLE, -1);

    const int32_t items[RANKS] = {6, 7, 12}, results[] = {25, 504, 6, 12, 4, 15, 13};
    const size_t counts[RANKS] = {0, 2, 1};
    int32_t got[2] = {0};
    for (nw_op op = NW_OP_SUM; op <= NW_OP_XOR; op++) {
        OK(nw_allreduce(worker, world, &items[rank], got, 1, NW_TYPE_INT32, op));
        HOLDS(got[0] == results[op - NW_OP_SUM]);
    }
    OK(nw_reduce(worker, world, 1, &items[rank], rank == 1 ? got : NULL, 1, NW_TYPE_INT32, NW_OP_SUM));
    HOLDS(rank != 1 || got[0] == 25);
    OK(nw_reduce_scatter(worker, world, items, NULL, got, 1, NW_TYPE_INT32, NW_OP_SUM));
    HOLDS(got[0] == 3 * items[rank]);
    OK(nw_reduce_scatter(worker, world, items, counts, got, counts[rank], NW_TYPE_INT32, NW_OP_SUM));
    HOLDS(rank != 1 || (got[0] == 18 && got[1] == 21));
    REFUSED(nw_allreduce(worker, world, items, got, 1, NW_OP_SUM, NW_OP_SUM), "NW_TYPE_");
    REFUSED(nw_allreduce(worker, world, items, got, 1, NW_OP_SUM, NW_TYPE_INT32), "NW_OP_");
    OK(nw_allreduce(worker, world, items, (char *)got + 1, 1, NW_TYPE_INT32, NW_OP_OR));
    HOLDS(!memcmp((char *)got + 1, items, 4));

    // 1.5 from each rank, by its bits.
    uint16_t half = 0x3e00, brain = 0x3fc0;
    OK(nw_allreduce(worker, world, &half, &half, 1, NW_TYPE_FLOAT16, NW_OP_SUM));
    OK(nw_allreduce(worker, world, &brain, &brain, 1, NW_TYPE_BFLOAT16, NW_OP_SUM));
    HOLDS(half == 0x4480 && brain == 0x4090);
}

// Each takes what the one before it has left, so they must run in order.
static void started_collectives(void) {
    const size_t ones[RANKS] = {1, 1, 1};
    uint8_t all[RANKS] = {1, 2, 3}, own, gathered[RANKS], swapped[RANKS], back[RANKS], sums[RANKS], most = 0;
    nw_request requests[10], *request = requests;
    if (rank != 0) memset(all, 0, RANKS);
    OK(nw_start_bcast(worker, world, 0, all, RANKS, request++));
    OK(nw_start_scatter(worker, world, 1, all, NULL, &own, 1, request++));
    OK(nw_start_gather(worker, world, 2, &own, 1, gathered, ones, request++));
    OK(nw_start_allgather(worker, world, &own, 1, gathered, NULL, request++));
    OK(nw_start_alltoall(worker, world, gathered, swapped, 1, request++));
    OK(nw_start_alltoallv(worker, world, swapped, ones, back, ones, request++));
    OK(nw_start_allreduce(worker, world, back, sums, RANKS, NW_TYPE_UINT8, NW_OP_SUM, request++));
    OK(nw_start_reduce_scatter(worker, world, sums, NULL, &own, 1, NW_TYPE_UINT8, NW_OP_SUM, request++));
    OK(nw_start_reduce(worker, world, 0, &own, &most, 1, NW_TYPE_UINT8, NW_OP_MAX, request++));
    OK(nw_start_barrier(worker, world, request++));
    while (request != requests) OK(nw_wait(worker, *--request, NW_FOREVER, NULL));
    HOLDS(own == 9 * (rank + 1) && most == (rank == 0 ? 27 : 0));
    REFUSED(nw_start_alltoall(worker, world, all, all, 1, request), "overlap");

    // Rank 0 makes no call until it has the sum, so its service thread must add and pass it on.
    const volatile uint8_t *sum = &sums[0];
    if (rank != 0) OK(nw_recv(worker, NW_ANY_SOURCE, 90, NULL, 0, NULL, NULL));
    OK(nw_start_allreduce(worker, world, all, sums, 1, NW_TYPE_UINT8, NW_OP_SUM, request));
    if (rank != RANKS - 1) OK(nw_send(worker, next, 90, NULL, 0, NULL));
    while (rank == 0 && *sum != RANKS) continue;
    OK(nw_wait(worker, *request, NW_FOREVER, NULL));
}

int main(void) {
    size_t size;
    OK(nw_job_join(NULL, &worker));
    OK(nw_job_rank(worker, &rank, &size));
    HOLDS(size == RANKS);
    before = (rank + RANKS - 1) % RANKS;
    OK(nw_job_endpoint(worker, rank, &self));
    OK(nw_job_endpoint(worker, (rank + 1) % RANKS, &next));
    OK(nw_job_endpoint(worker, before, &previous));
    OK(nw_job_world(worker, &world));

    contexts_and_addresses();
    bad_arguments();
    options_of_other_releases();
    tags();
    active_messages();
    windows();
    sleeping();
    services();
    collectives();
    reductions();
    started_collectives();

    OK(nw_barrier(worker, world));
    OK(nw_group_destroy(world));
    OK(nw_worker_destroy(worker));
    if (rank == 0) puts("every call did as it says");
    return EXIT_SUCCESS;
}
