/* Sets up and tears down each side's context, workers and endpoints, over the socket between the two. */
#include "calls.h"
#include <errno.h>
#include <sched.h>
#include <sys/socket.h>

ucp_context_h context;
ucp_worker_h worker;
ucp_ep_h peer;

static ucp_worker_h workers[4];
static size_t worker_count;

/* Yields when idle, because the two sides may share a core. */
void progress(void) {
    unsigned events = 0;
    for (size_t at = 0; at < worker_count; at++) events += ucp_worker_progress(workers[at]);
    if (events == 0) sched_yield();
}

/* Returns the other side's bytes, which last until the next swap or barrier. They are at an odd address, because
 * clients pack addresses and keys into their own messages. */
const void *swap(const void *bytes, size_t len) {
    static _Alignas(8) unsigned char in[1 + 8192];
    ssize_t got;
    CHECK(len < sizeof in && send(channel, bytes, len, MSG_NOSIGNAL) == (ssize_t)len);
    erase(in, sizeof in);
    UNTIL((got = recv(channel, in + 1, sizeof in - 1, MSG_DONTWAIT)) >= 0 || errno != EAGAIN);
    CHECK(got > 0);
    return in + 1;
}

void barrier(void) { swap("", 1); }

void open_context(uint64_t features) {
    OK(ucp_init(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features}, NULL, &context));
}

ucp_worker_h open_worker(ucp_worker_params_t params) {
    CHECK(worker_count < COUNT(workers));
    OK(ucp_worker_create(context, &params, &workers[worker_count]));
    return workers[worker_count++];
}

/* Connects `from` to the worker that the other side passes as `to`. */
ucp_ep_h connect_workers(ucp_worker_h from, ucp_worker_h to, ucp_ep_params_t params) {
    ucp_ep_h ep;
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    OK(ucp_worker_query(to, &attr));
    params.field_mask |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address = swap(attr.address, attr.address_length);
    ucp_worker_release_address(to, attr.address);
    OK(ucp_ep_create(from, &params, &ep));
    barrier();
    return ep;
}

ucp_ep_h connect_self(void) {
    ucp_ep_h ep;
    ucp_address_t *address;
    size_t len;
    OK(ucp_worker_get_address(worker, &address, &len));
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    OK(ucp_ep_create(worker, &params, &ep));
    ucp_worker_release_address(worker, address);
    return ep;
}

void start_with(ucp_worker_params_t params) {
    worker = open_worker(params);
    peer = connect_workers(worker, worker, (ucp_ep_params_t){0});
}

void start(uint64_t features) { open_context(features), start_with((ucp_worker_params_t){0}); }

/* Endpoints other than `peer` are left for their worker to destroy. */
void stop(void) {
    barrier();
    if (peer) OK(finish(ucp_ep_close_nbx(peer, plain())));
    barrier();
    stop_alone();
}

void stop_alone(void) {
    while (worker_count > 0) ucp_worker_destroy(workers[--worker_count]);
    ucp_cleanup(context);
    context = NULL, worker = NULL, peer = NULL;
}
