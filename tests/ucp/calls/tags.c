/* Tagged messages. */
#include <unistd.h>

#include "calls.h"

static void sizes(ucp_ep_h ep, int sender) {
    FOR_SIZES(len) {
        struct op op;
        unsigned char *out = filled(side, len), *in = blank(len);
        receive(&op, in, len, 1);
        barrier();
        OK(finish(send_tag(ep, out, len, 1)));
        /* A finished send has no more use for its buffer. */
        erase(out, len);
        OK(await(&op));
        CHECK(op.info.sender_tag == 1 && op.info.length == len && holds_only(in, sender, len));

        void *send = send_tag(ep, pattern(side + 2), len, 2);
        await_arrival(2);
        expect(2, sender + 2, len);
        OK(finish(send));
        free(out), free(in);
    }
}

static void masks(void) {
    /* Bits outside the mask are ignored in the receive's tag too. The oldest receive that matches wins. */
    const ucp_tag_t high = (ucp_tag_t)0x8001 << 48, sent[] = {7, high | 7, high | 7, 7};
    const struct { ucp_tag_t tag, mask; size_t gets; } wanted[] = {
        {high | 99, EXACT << 48, 1}, {12345, 0, 0}, {7, EXACT, 3}, {0xf07, 0xff, 2}};
    for (int is_expected = 0; is_expected < 2; is_expected++) {
        struct op ops[4];
        unsigned char in[4][8];
        void *sends[4], *last = NULL;
        for (size_t at = 0; !is_expected && at < 4; at++) sends[at] = send_tag(peer, pattern(at), 8, sent[at]);
        if (!is_expected) last = send_tag(peer, NULL, 0, 3), expect(3, 0, 0);
        for (size_t at = 0; at < 4; at++) receive_typed(&ops[at], in[at], 8, BYTES, wanted[at].tag, wanted[at].mask);
        barrier();
        for (size_t at = 0; is_expected && at < 4; at++) sends[at] = send_tag(peer, pattern(at), 8, sent[at]);
        for (size_t at = 0; at < 4; at++) {
            OK(await(&ops[at])), OK(finish(sends[at]));
            CHECK(ops[at].info.sender_tag == sent[wanted[at].gets] && holds(in[at], wanted[at].gets, 8));
        }
        OK(finish(last));
    }
}

/* A short message must not overtake a long one, even when there are more than a peer will hold. */
static void order(void) {
    static const size_t lens[] = {8, 100000, 0, 4000, 20000, 1, 4000};
    void *sends[700];
    for (size_t at = 0; at < COUNT(sends); at++) sends[at] = send_tag(peer, pattern(at), lens[at % COUNT(lens)], 4);
    barrier();
    for (size_t at = 0; at < COUNT(sends); at++) expect(4, at, lens[at % COUNT(lens)]);
    for (size_t at = 0; at < COUNT(sends); at++) OK(finish(sends[at]));
}

static void synchronous(void) {
    FOR_SIZES(len) {
        void *send = len == 8 ? ucp_tag_send_sync_nb(peer, pattern(side), len, BYTES, 5, ignore)
                              : ucp_tag_send_sync_nbx(peer, pattern(side), len, 5, plain());
        await_arrival(5);
        barrier(), progress();
        CHECK(UCS_PTR_IS_PTR(send) && ucp_request_check_status(send) == UCS_INPROGRESS);
        barrier();
        expect(5, other, len);
        OK(finish(send));
    }
}

static void truncation(void) {
    FOR_SIZES(len) for (int is_expected = 0; len > 0 && is_expected < 2; is_expected++) {
        struct op op;
        size_t room = len / 2;
        unsigned char *in = blank(len);
        if (is_expected) receive(&op, in, room, 6);
        barrier();
        void *send = send_tag(peer, pattern(side), len, 6);
        if (!is_expected) await_arrival(6), receive(&op, in, room, 6);
        CHECK(await(&op) == UCS_ERR_MESSAGE_TRUNCATED && is_blank(in + room, len - room));
        OK(finish(send));
        free(in);
    }
}

static void cancellation(void) {
    struct op op;
    unsigned char *in = blank(8);
    receive(&op, in, 8, 7);
    ucp_request_cancel(worker, op.request);
    CHECK(await(&op) == UCS_ERR_CANCELED);
    barrier();
    exchange(peer, 7, 8);
    CHECK(is_blank(in, 8));

    /* It is too late to cancel a receive that has finished. */
    receive(&op, in, 8, 8);
    barrier();
    OK(finish(send_tag(peer, pattern(side), 8, 8)));
    UNTIL(op.calls);
    ucp_request_cancel(worker, op.request);
    CHECK(await(&op) == UCS_OK && holds_only(in, other, 8));
    free(in);
}

static void probes(void) {
    FOR_SIZES(len) {
        struct op op;
        ucp_tag_recv_info_t info;
        unsigned char *in = blank(len);
        void *first = send_tag(peer, pattern(side), len, 0x109), *second = send_tag(peer, pattern(9), 5, 0x109);
        UNTIL(ucp_tag_probe_nb(worker, 9, 0xff, 0, &info));
        CHECK(info.sender_tag == 0x109 && info.length == len && !ucp_tag_probe_nb(worker, 9, EXACT, 1, &info));
        ucp_tag_message_h claimed = ucp_tag_probe_nb(worker, 0, 0, 1, &info);
        CHECK(claimed && info.sender_tag == 0x109 && info.length == len);
        expect(0x109, 9, 5);
        /* The header promises a request here, and Open MPI does not look for null. */
        ucp_request_param_t param = reporting(&op, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        param.cb.recv = on_tag;
        op.request = ucp_tag_msg_recv_nbx(worker, in, len, claimed, &param);
        CHECK(op.request && await(&op) == UCS_OK);
        CHECK(op.info.sender_tag == 0x109 && op.info.length == len && holds_only(in, other, len));
        OK(finish(first)), OK(finish(second));
        free(in);
    }
}

/* The pause lets the peer's message reach its lane, where no progress has seen it. */
static void probed_stays_first(void) {
    ucp_tag_recv_info_t info;
    ucp_ep_h self = connect_self();
    barrier();
    OK(finish(send_tag(peer, pattern(side), 8, 12)));
    usleep(20000);
    UNTIL(ucp_tag_probe_nb(worker, 12, EXACT, 0, &info));
    OK(finish(send_tag(self, pattern(9), 8, 12)));
    expect(12, other, 8), expect(12, 9, 8);
}

static void no_immediate_completion(void) {
    FOR_SIZES(len) {
        struct op send, op;
        unsigned char *in = blank(len);
        ucp_request_param_t param = reporting(&send, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        send.request = ucp_tag_send_nbx(peer, pattern(side), len, 10, &param);
        await_arrival(10);
        param = reporting(&op, UCP_OP_ATTR_FLAG_NO_IMM_CMPL), param.cb.recv = on_tag;
        op.request = ucp_tag_recv_nbx(worker, in, len, 10, EXACT, &param);
        CHECK(send.request && op.request && await(&op) == UCS_OK && await(&send) == UCS_OK);
        CHECK(op.info.sender_tag == 10 && op.info.length == len && holds_only(in, other, len));
        free(in);
    }
}

static struct op old_send, old_receive;

static void on_old_send(void *request, ucs_status_t status) { on_length(request, status, 0, &old_send); }

static void on_old_receive(void *request, ucs_status_t status, ucp_tag_recv_info_t *info) {
    on_tag(request, status, info, &old_receive);
}

static void old_calls(void) {
    FOR_SIZES(len) for (int is_claimed = 0; is_claimed < 2; is_claimed++) {
        ucp_tag_recv_info_t info;
        unsigned char *in = blank(len);
        old_send.calls = old_receive.calls = 0;
        old_send.request = ucp_tag_send_nb(peer, pattern(side), len, BYTES, 11, on_old_send);
        await_arrival(11);
        ucp_tag_message_h message = ucp_tag_probe_nb(worker, 11, EXACT, is_claimed, &info);
        old_receive.request = is_claimed ? ucp_tag_msg_recv_nb(worker, in, len, BYTES, message, on_old_receive)
                                         : ucp_tag_recv_nb(worker, in, len, BYTES, 11, EXACT, on_old_receive);
        CHECK(UCS_PTR_IS_PTR(old_receive.request));
        UNTIL(ucp_request_is_completed(old_receive.request));
        erase(&info, sizeof info);
        CHECK(ucp_request_test(old_receive.request, &info) == UCS_OK && info.sender_tag == 11 && info.length == len);
        OK(await(&old_receive)), OK(await(&old_send));
        CHECK(old_receive.info.length == len && holds_only(in, other, len));
        free(in);
    }
}

static void old_calls_with_own_requests(void) {
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attr));
    FOR_SIZES(len) {
        ucp_tag_recv_info_t info;
        size_t size = attr.request_size;
        unsigned char *in = blank(len), *sending = blank(size), *receiving = blank(size);
        ucs_status_t status, sent = ucp_tag_send_nbr(peer, pattern(side), len, BYTES, 12, sending + size);
        if (len % 2) await_arrival(12);
        CHECK(!UCS_STATUS_IS_ERR(ucp_tag_recv_nbr(worker, in, len, BYTES, 12, EXACT, receiving + size)));
        UNTIL((status = ucp_tag_recv_request_test(receiving + size, &info)) != UCS_INPROGRESS);
        CHECK(status == UCS_OK && info.sender_tag == 12 && info.length == len && holds_only(in, other, len));
        while (sent == UCS_INPROGRESS) progress(), sent = ucp_request_check_status(sending + size);
        OK(sent);
        free(in), free(sending), free(receiving);
    }
}

static void to_peer(void) { sizes(peer, other); }

static void to_self(void) { sizes(connect_self(), side); }

void tags(void) {
    static void (*const steps[])(void) = {to_peer,      to_self, masks,     order, synchronous, truncation,
                                          cancellation, probes,  old_calls, old_calls_with_own_requests,
                                          no_immediate_completion, probed_stays_first};
    start(UCP_FEATURE_TAG);
    /* The barrier keeps one step's wildcards from the next step's messages. */
    for (size_t at = 0; at < COUNT(steps); at++) steps[at](), barrier();
}
