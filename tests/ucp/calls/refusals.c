/* Calls that must fail, and leave the worker usable. */
#include "calls.h"
#include <netinet/in.h>

static void on_connection(ucp_conn_request_h request, void *arg) { (void)request, (void)arg, CHECK(0); }

void listener(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(const struct sockaddr *)&address, sizeof address}, .conn_handler = {on_connection, NULL}};
    ucp_listener_h created;
    start(UCP_FEATURE_TAG);
    for (int round = 0; round < 2; round++)
        CHECK(ucp_listener_create(worker, &params, &created) == UCS_ERR_UNSUPPORTED);
    exchange(peer, 1, 8);
}

void foreign(void) {
    unsigned char *samples[] = {filled(1, 64), blank(64), memset(blank(64), 0, 64)};
    start(UCP_FEATURE_TAG | UCP_FEATURE_RMA);
    for (size_t at = 0; at < COUNT(samples); at++) {
        ucp_ep_h ep;
        ucp_rkey_h rkey;
        ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)samples[at]};
        CHECK(UCS_STATUS_IS_ERR(ucp_ep_create(worker, &params, &ep)));
        CHECK(UCS_STATUS_IS_ERR(ucp_ep_rkey_unpack(peer, samples[at], &rkey)));
        free(samples[at]);
    }
    exchange(peer, 1, 8);
}
