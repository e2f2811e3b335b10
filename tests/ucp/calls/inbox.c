/* An active-message handler that records what it was given, for a part to check afterwards. */
#include "calls.h"

void set_handler(ucp_worker_h on, unsigned id, uint32_t flags, ucp_am_recv_callback_t handler, void *arg) {
    ucp_am_handler_param_t param = {.id = id, .flags = flags, .cb = handler, .arg = arg};
    param.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
    if (flags) param.field_mask |= UCP_AM_HANDLER_PARAM_FIELD_FLAGS;
    OK(ucp_worker_set_am_recv_handler(on, &param));
}

void receive_data(struct message *message, void *into) {
    ucp_request_param_t param = reporting(&message->op, UCP_OP_ATTR_FIELD_RECV_INFO);
    param.cb.recv_am = on_length, param.recv_info.length = &message->op.info.length;
    message->op.request = ucp_am_recv_data_nbx(worker, message->data, into, message->len, &param);
}

static ucs_status_t record(void *arg, const void *header, size_t header_len, void *data, size_t len,
                           const ucp_am_recv_param_t *param) {
    struct inbox *inbox = arg;
    struct message *message = &inbox->messages[inbox->arrived % COUNT(inbox->messages)];
    int is_rendezvous = !!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
    int can_stay = !!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA);
    CHECK(inbox->arrived - inbox->taken < COUNT(inbox->messages) && !(is_rendezvous && can_stay));
    CHECK(inbox->policy != KEEP || is_rendezvous || can_stay);
    *message = (struct message){.header = blank(header_len), .header_len = header_len, .bytes = blank(len), .len = len,
                                .data = data, .param = *param, .op.info.length = len};
    if (header_len > 0) memcpy(message->header, header, header_len);
    if (inbox->policy == RECEIVE && is_rendezvous) receive_data(message, message->bytes);
    if (inbox->policy == RECEIVE && !is_rendezvous && len > 0) memcpy(message->bytes, data, len);
    inbox->arrived++;
    return inbox->policy == KEEP ? UCS_INPROGRESS : inbox->policy == REFUSE ? UCS_ERR_REJECTED : UCS_OK;
}

/* A message that has no handler yet is lost, so this waits for the other side to have one. */
void open_inbox(struct inbox *inbox, unsigned id, uint32_t flags) {
    set_handler(worker, id, flags, record, inbox);
    barrier();
}

struct message *next_message(struct inbox *inbox) {
    UNTIL(inbox->arrived > inbox->taken);
    return &inbox->messages[inbox->taken++ % COUNT(inbox->messages)];
}

/* The header's seed is two more than the payload's. */
void *send_active(unsigned id, size_t seed, size_t header_len, size_t len, uint32_t flags) {
    ucp_request_param_t param = flags ? flagged(flags) : fields(0);
    return ucp_am_send_nbx(peer, id, header_len ? pattern(seed + 2) : NULL, header_len, len ? pattern(seed) : NULL, len,
                           &param);
}

void check_message(struct message *message, size_t seed, size_t header_len, size_t len) {
    OK(await(&message->op));
    CHECK(message->header_len == header_len && holds(message->header, seed + 2, header_len));
    CHECK(message->len == len && message->op.info.length == len && holds_only(message->bytes, seed, len));
    free(message->header), free(message->bytes);
}
