/* Who owns a request's memory, and when its callback runs. */
#include "calls.h"

enum { CLIENT_BYTES = 40, LINKS = 50 };

/* Each object that has been initialised and not cleaned up, and the seed of what the client last wrote in it. */
static struct object {
    void *request;
    size_t seed;
} objects[16384];
static size_t object_count;

static struct object *find(const void *request) {
    for (size_t at = 0; at < object_count; at++)
        if (objects[at].request == request) return &objects[at];
    return NULL;
}

static void on_init(void *request) {
    CHECK(!find(request) && object_count < COUNT(objects) && (uintptr_t)request % sizeof(void *) == 0);
    objects[object_count++] = (struct object){memcpy(request, pattern(0), CLIENT_BYTES), 0};
}

static void on_cleanup(void *request) {
    struct object *object = find(request);
    CHECK(object && holds(request, object->seed, CLIENT_BYTES));
    *object = objects[--object_count];
}

static void rewrite(void *request, size_t seed) {
    struct object *object = find(request);
    CHECK(object && holds(request, object->seed, CLIENT_BYTES));
    memcpy(request, pattern(seed), CLIENT_BYTES), object->seed = seed;
}

static void pooled(void) {
    static struct op ops[300];
    static unsigned char in[COUNT(ops)][8];
    void *sends[COUNT(ops)];
    for (size_t round = 1; round <= 3; round++) {
        for (size_t at = 0; at < COUNT(ops); at++)
            receive(&ops[at], in[at], 8, 1), rewrite(ops[at].request, round * 1000 + at);
        barrier();
        for (size_t at = 0; at < COUNT(ops); at++) {
            sends[at] = ucp_tag_send_sync_nbx(peer, pattern(round + at), 8, 1, plain());
            if (sends[at]) rewrite(sends[at], round * 5000 + at);
        }
        for (size_t at = 0; at < COUNT(ops); at++) {
            UNTIL(ops[at].calls);
            rewrite(ops[at].request, at);
            CHECK(await(&ops[at]) == UCS_OK && finish(sends[at]) == UCS_OK && holds(in[at], round + at, 8));
        }
    }
}

/* The library may use `request_size` bytes before the handle, and nothing on either side of them. */
static void supplied(void) {
    enum { GUARD = 64 };
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attr));
    size_t before = GUARD + attr.request_size;
    FOR_SIZES(len) for (int is_expected = 0; is_expected < 2; is_expected++) {
        ucp_tag_recv_info_t info;
        unsigned char *in = blank(len), *memory[2] = {blank(before + GUARD), blank(before + GUARD)};
        ucp_request_param_t sending = fields(UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FLAG_FAST_CMPL);
        ucp_request_param_t receiving = fields(UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        sending.request = memory[0] + before, receiving.request = memory[1] + before;
        if (is_expected) CHECK(ucp_tag_recv_nbx(worker, in, len, 2, EXACT, &receiving) == receiving.request);
        barrier();
        void *send = ucp_tag_send_nbx(peer, pattern(side), len, 2, &sending);
        CHECK(!send || send == sending.request);
        if (!is_expected) await_arrival(2);
        if (!is_expected) CHECK(ucp_tag_recv_nbx(worker, in, len, 2, EXACT, &receiving) == receiving.request);
        UNTIL(ucp_request_test(receiving.request, &info) != UCS_INPROGRESS);
        OK(ucp_request_check_status(receiving.request));
        CHECK(info.length == len && holds_only(in, other, len));
        UNTIL(!send || ucp_request_check_status(send) != UCS_INPROGRESS);
        CHECK(!send || ucp_request_check_status(send) == UCS_OK);
        for (int at = 0; at < 2; at++) CHECK(is_blank(memory[at], GUARD) && is_blank(memory[at] + before, GUARD));
        free(in), free(memory[0]), free(memory[1]);
    }
}

/* Either way the operation goes on. */
static void given_up(void (*give_up)(void *), int calls) {
    struct op op, send;
    unsigned char *in = blank(8);
    receive(&op, in, 8, 3), give_up(op.request);
    ucp_request_param_t param = reporting(&send, 0);
    give_up(ucp_tag_send_sync_nbx(peer, pattern(side), 8, 4, &param));
    barrier();
    OK(finish(send_tag(peer, pattern(side), 8, 3)));
    expect(4, other, 8);
    UNTIL(holds(in, other, 8) && op.calls >= calls && send.calls >= calls);
    exchange(peer, 5, 8), barrier(), exchange(peer, 5, 8);
    CHECK(op.calls == calls && send.calls == calls);
    free(in);
}

/* Two chains, in which each callback frees its own request and starts the next operation. */
static size_t sent, received;
static unsigned char links[LINKS][8];
static void send_link(void), receive_link(void);

static void on_link_sent(void *request, ucs_status_t status, void *unused) {
    (void)unused, OK(status);
    ucp_request_free(request);
    if (++sent < LINKS) send_link();
}

static void on_link_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *unused) {
    (void)unused, CHECK(status == UCS_OK && info->length == 8 && holds(links[received], received, 8));
    ucp_request_free(request);
    if (++received < LINKS) receive_link();
}

static void send_link(void) {
    ucp_request_param_t param = fields(UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    param.cb.send = on_link_sent;
    CHECK(UCS_PTR_IS_PTR(ucp_tag_send_sync_nbx(peer, pattern(sent), 8, 6, &param)));
}

static void receive_link(void) {
    ucp_request_param_t param = fields(UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    param.cb.recv = on_link_received;
    CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(worker, links[received], 8, 6, EXACT, &param)));
}

/* MPICH and MPI_Bsend fill in a request after the call returns. A posted receive tempts the call to finish early. */
static void late_callbacks(ucp_ep_h ep, int sender) {
    FOR_SIZES(len) for (int is_synchronous = 0; is_synchronous < 2; is_synchronous++) {
        struct op op, send;
        unsigned char *in = blank(len);
        receive(&op, in, len, 7);
        barrier();
        ucp_request_param_t param = reporting(&send, 0);
        send.request = (is_synchronous ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(ep, pattern(side), len, 7, &param);
        CHECK(send.calls == 0);
        CHECK(await(&send) == UCS_OK && await(&op) == UCS_OK && holds_only(in, sender, len));
        free(in);
    }
}

void requests(void) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE |
                                         UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP,
                           .features = UCP_FEATURE_TAG, .request_size = CLIENT_BYTES, .request_init = on_init,
                           .request_cleanup = on_cleanup};
    OK(ucp_init(&params, NULL, &context));
    start_with((ucp_worker_params_t){0});
    pooled(), supplied();
    given_up(ucp_request_free, 0), given_up(ucp_request_release, 1);
    send_link(), receive_link();
    UNTIL(sent == LINKS && received == LINKS);
    late_callbacks(peer, other), late_callbacks(connect_self(), side);
    stop();
    CHECK(object_count == 0);
}
