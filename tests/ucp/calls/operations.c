/* Starts operations and waits for them. The waits accept immediate completion as well as a request. */
#include "calls.h"

/* Clients leave the fields outside the mask uninitialised, so those hold rubbish here. */
ucp_request_param_t fields(uint32_t mask) {
    ucp_request_param_t param;
    erase(&param, sizeof param);
    param.op_attr_mask = mask;
    return param;
}

const ucp_request_param_t *plain(void) {
    static _Thread_local ucp_request_param_t param;
    param = fields(0);
    return &param;
}

ucp_request_param_t typed(ucp_datatype_t type) {
    ucp_request_param_t param = fields(UCP_OP_ATTR_FIELD_DATATYPE);
    param.datatype = type;
    return param;
}

ucp_request_param_t flagged(uint32_t flags) {
    ucp_request_param_t param = fields(UCP_OP_ATTR_FIELD_FLAGS);
    param.flags = flags;
    return param;
}

static void on_send(void *request, ucs_status_t status, void *op) {
    CHECK(UCS_PTR_IS_PTR(request) && status != UCS_INPROGRESS);
    ((struct op *)op)->status = status;
    ((struct op *)op)->calls++;
}

void on_length(void *request, ucs_status_t status, size_t len, void *op) {
    ((struct op *)op)->info.length = len;
    on_send(request, status, op);
}

void on_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *op) {
    if (status == UCS_OK) ((struct op *)op)->info = *info;
    on_send(request, status, op);
}

/* The old calls need a callback. */
void ignore(void *request, ucs_status_t status) { (void)request, (void)status; }

/* Resets `op`, and reports a send's completion to it. A receive replaces the callback. */
ucp_request_param_t reporting(struct op *op, uint32_t mask) {
    ucp_request_param_t param = fields(UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | mask);
    *op = (struct op){.info = {.sender_tag = EXACT, .length = SIZE_MAX}};
    param.cb.send = on_send, param.user_data = op;
    return param;
}

ucs_status_t finish(void *request) {
    ucs_status_t status;
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    UNTIL((status = ucp_request_check_status(request)) != UCS_INPROGRESS);
    ucp_request_free(request);
    return status;
}

/* The callback runs once if there was a request, and otherwise not at all. */
ucs_status_t await(struct op *op) {
    int has_request = UCS_PTR_IS_PTR(op->request);
    UNTIL(op->calls >= has_request);
    ucs_status_t status = finish(op->request);
    CHECK(op->calls == has_request && (!has_request || op->status == status));
    return status;
}

void *send_tag(ucp_ep_h ep, const void *bytes, size_t len, ucp_tag_t tag) {
    return ucp_tag_send_nbx(ep, bytes, len, tag, plain());
}

void receive_typed(struct op *op, void *buffer, size_t count, ucp_datatype_t type, ucp_tag_t tag, ucp_tag_t mask) {
    ucp_request_param_t param = reporting(op, UCP_OP_ATTR_FIELD_RECV_INFO | UCP_OP_ATTR_FIELD_DATATYPE);
    param.cb.recv = on_tag, param.recv_info.tag_info = &op->info, param.datatype = type;
    op->request = ucp_tag_recv_nbx(worker, buffer, count, tag, mask, &param);
}

void receive(struct op *op, void *bytes, size_t len, ucp_tag_t tag) {
    receive_typed(op, bytes, len, BYTES, tag, EXACT);
}

/* Receives one message, with a byte to spare, and checks it. */
void expect(ucp_tag_t tag, size_t seed, size_t len) {
    struct op op;
    unsigned char *in = blank(len + 1);
    receive(&op, in, len + 1, tag);
    OK(await(&op));
    CHECK(op.info.sender_tag == tag && op.info.length == len && holds_only(in, seed, len));
    free(in);
}

void await_arrival(ucp_tag_t tag) {
    ucp_tag_recv_info_t info;
    UNTIL(ucp_tag_probe_nb(worker, tag, EXACT, 0, &info));
}

void exchange(ucp_ep_h ep, ucp_tag_t tag, size_t len) {
    void *send = send_tag(ep, pattern(tag + side), len, tag);
    expect(tag, tag + other, len);
    OK(finish(send));
}

/* Returns the number of bytes that one receive gave. */
size_t read_stream(ucp_ep_h ep, void *buffer, size_t count, ucp_datatype_t type, uint32_t flags) {
    struct op op;
    size_t len = SIZE_MAX;
    ucp_request_param_t param = reporting(&op, UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_FLAGS);
    param.cb.recv_stream = on_length, param.datatype = type, param.flags = flags;
    op.request = ucp_stream_recv_nbx(ep, buffer, count, &len, &param);
    OK(await(&op));
    return op.request ? op.info.length : len;
}
