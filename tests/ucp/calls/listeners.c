/* Endpoints by host and port. Side 0 is the server. */
#include "calls.h"
#include <netinet/in.h>

static ucp_conn_request_h waiting;
static ucs_status_t failure;

static void on_connection(ucp_conn_request_h request, void *arg) { (void)arg, waiting = request; }
static void on_failure(void *arg, ucp_ep_h ep, ucs_status_t status) { (void)arg, (void)ep, failure = status; }

static ucp_ep_h open_endpoint(ucp_ep_params_t params) {
    ucp_ep_h ep;
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER, params.err_handler.cb = on_failure;
    failure = UCS_OK, waiting = NULL;
    OK(ucp_ep_create(worker, &params, &ep));
    return ep;
}

static void await_failure(ucp_ep_h ep, ucs_status_t status) {
    ucp_request_param_t force = flagged(UCP_EP_CLOSE_FLAG_FORCE);
    UNTIL(failure != UCS_OK);
    CHECK(failure == status);
    finish(ucp_ep_close_nbx(ep, &force));
}

static void serve(struct sockaddr_in address) {
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(const struct sockaddr *)&address, sizeof address}, .conn_handler = {on_connection, NULL}};
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_listener_h listener, second;
    OK(ucp_listener_create(worker, &params, &listener));
    OK(ucp_listener_query(listener, &attr));
    memcpy(&address, &attr.sockaddr, sizeof address);
    CHECK(ucp_listener_create(worker, &params, &second) == UCS_ERR_BUSY);
    swap(&address, sizeof address);

    UNTIL(waiting);
    ucp_conn_request_h first = waiting;
    waiting = NULL;
    OK(ucp_listener_reject(listener, first));

    UNTIL(waiting);
    ucp_conn_request_attr_t client = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR};
    OK(ucp_conn_request_query(waiting, &client));
    CHECK(client.client_address.ss_family == AF_INET);
    ucp_ep_h ep = open_endpoint((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = waiting});
    FOR_SIZES(len) exchange(ep, 1, len);
    barrier();
    await_failure(ep, UCS_ERR_CONNECTION_RESET);
    ucp_listener_destroy(listener);
}

static void call(struct sockaddr_in address) {
    memcpy(&address, swap("", 1), sizeof address);
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER, .sockaddr = {(const struct sockaddr *)&address, sizeof address}};
    await_failure(open_endpoint(params), UCS_ERR_REJECTED);

    ucp_ep_h ep = open_endpoint(params);
    FOR_SIZES(len) exchange(ep, 1, len);
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    OK(ucp_ep_query(ep, &attr));
    CHECK(((struct sockaddr_in *)&attr.remote_sockaddr)->sin_port == address.sin_port);
    barrier();
    OK(finish(ucp_ep_close_nbx(ep, plain())));
}

void listeners(void) {
    start(UCP_FEATURE_TAG);
    (side == 0 ? serve : call)((struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)});
}
