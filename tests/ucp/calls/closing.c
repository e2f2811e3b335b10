/* Endpoints: what they say of themselves, and the ways in which they end. */
#include "calls.h"
#include <signal.h>
#include <unistd.h>

static uint64_t uid(const void *address) {
    ucp_worker_address_attr_t attr = {.field_mask = UCP_WORKER_ADDRESS_ATTR_FIELD_UID};
    OK(ucp_worker_address_query((ucp_address_t *)address, &attr));
    return attr.worker_uid;
}

static void identities(void) {
    uint64_t mine[2], theirs[2], claimed;
    ucp_worker_h both[2] = {worker, open_worker((ucp_worker_params_t){0})};
    for (int at = 0; at < 2; at++) {
        ucp_address_t *address;
        size_t len;
        OK(ucp_worker_get_address(both[at], &address, &len));
        mine[at] = uid(address), theirs[at] = uid(swap(address, len));
        memcpy(&claimed, swap(&mine[at], sizeof claimed), sizeof claimed);
        CHECK(claimed == theirs[at]);
        ucp_worker_release_address(both[at], address);
    }
    CHECK(mine[0] != mine[1] && mine[0] != theirs[0] && mine[0] != theirs[1] && mine[1] != theirs[1]);

    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_NAME | UCP_EP_PARAM_FIELD_USER_DATA, .name = "named",
                              .user_data = &context};
    ucp_ep_attr_t attr;
    erase(&attr, sizeof attr);
    attr.field_mask = UCP_EP_ATTR_FIELD_NAME | UCP_EP_ATTR_FIELD_USER_DATA;
    OK(ucp_ep_query(connect_workers(worker, worker, params), &attr));
    /* The library may change a name. */
    CHECK(attr.user_data == &context && attr.name[0] && memchr(attr.name, 0, sizeof attr.name));
}

static void close_gracefully(ucp_ep_h ep, int form) {
    struct op op;
    ucp_request_param_t param = reporting(&op, 0);
    if (form == 0) op.request = ucp_ep_close_nbx(ep, &param), OK(await(&op));
    if (form == 1) OK(finish(ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FLUSH)));
    if (form == 2) OK(finish(ucp_disconnect_nb(ep)));
    if (form == 3) ucp_ep_destroy(ep);
}

/* There are more sends than a peer will hold, so the close finds some still queued. */
static void after_queued_sends(int form, int sender) {
    void *sends[1000];
    ucp_ep_h ep = connect_workers(worker, worker, (ucp_ep_params_t){0});
    if (side == sender) {
        for (size_t at = 0; at < COUNT(sends); at++) sends[at] = send_tag(ep, pattern(at), at, 1);
        close_gracefully(ep, form);
        for (size_t at = 0; at < COUNT(sends); at++) OK(finish(sends[at]));
    } else {
        for (size_t at = 0; at < COUNT(sends); at++) expect(1, at, at);
    }
    barrier();
    if (side != sender) close_gracefully(ep, form);
}

void closing(void) {
    start(UCP_FEATURE_TAG);
    identities();
    for (int form = 0; form < 4; form++) {
        after_queued_sends(form, form % 2);
        close_gracefully(connect_workers(worker, worker, (ucp_ep_params_t){0}), form);
    }
    /* Closing one endpoint leaves the others to the same worker alone. */
    exchange(peer, 2, LARGE);
}

static int errors;

static void on_error(void *arg, ucp_ep_h ep, ucs_status_t status) {
    CHECK(arg == &errors && ep == peer && UCS_STATUS_IS_ERR(status));
    errors++;
}

/* Leaves side 0 with a large send that has arrived, and that side 1 will never receive. */
static void start_unmatched_send(struct op *send) {
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER, .err_handler = {on_error, &errors}};
    open_context(UCP_FEATURE_TAG);
    worker = open_worker((ucp_worker_params_t){0});
    peer = connect_workers(worker, worker, params);
    exchange(peer, 1, 8);
    ucp_request_param_t param = reporting(send, 0);
    if (side == 0) send->request = ucp_tag_send_nbx(peer, pattern(side), LARGE, 2, &param);
    else await_arrival(2);
    barrier();
    CHECK(side == 1 || (UCS_PTR_IS_PTR(send->request) && send->calls == 0 && errors == 0));
}

static void close_by_force(void) {
    ucp_request_param_t param = flagged(UCP_EP_CLOSE_FLAG_FORCE);
    OK(finish(ucp_ep_close_nbx(peer, &param)));
    peer = NULL;
}

void death(void) {
    struct op send;
    pid_t mine = getpid(), theirs;
    memcpy(&theirs, swap(&mine, sizeof mine), sizeof theirs);
    start_unmatched_send(&send);
    while (side == 1) pause();
    CHECK(theirs > 1 && kill(theirs, SIGKILL) == 0);
    UNTIL(errors > 0);
    CHECK(UCS_STATUS_IS_ERR(await(&send)));
    for (int round = 0; round < 1000; round++) progress();
    close_by_force();
    for (int round = 0; round < 1000; round++) progress();
    stop_alone();
    CHECK(errors == 1);
}

void force(void) {
    struct op send;
    start_unmatched_send(&send);
    if (side == 0) close_by_force(), CHECK(await(&send) == UCS_ERR_CANCELED && errors == 0);
    barrier();
    if (side == 1) close_by_force();
}
