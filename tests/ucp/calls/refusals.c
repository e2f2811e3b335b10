/* Calls that must fail, and leave the worker usable. */
#include "calls.h"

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
