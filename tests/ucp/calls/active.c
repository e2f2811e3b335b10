/* Active messages, through both APIs. */
#include "calls.h"

enum { PLAIN, PERSISTENT, QUESTION, OLD = 40, ALIGNMENT = 64 };
enum { EAGER = UCP_AM_SEND_FLAG_EAGER, RNDV = UCP_AM_SEND_FLAG_RNDV, REPLY = UCP_AM_SEND_FLAG_REPLY };

static struct inbox inbox, persistent;

static int is_rendezvous(const struct message *message) {
    return !!(message->param.recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
}

static void one_each_way(size_t header_len, size_t len, uint32_t flags) {
    void *send = send_active(PLAIN, side, header_len, len, flags);
    struct message *message = next_message(&inbox);
    CHECK(!(flags & EAGER) || !is_rendezvous(message));
    CHECK(!(flags & RNDV) || is_rendezvous(message));
    CHECK(!(flags & REPLY) || (message->param.recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP));
    CHECK(!(flags & REPLY) || message->param.reply_ep == peer);
    /* UCX aligns only data that may be kept, though its header makes no such exception. */
    if (len > 0 && message->param.recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA)
        CHECK((uintptr_t)message->data % ALIGNMENT == 0);
    check_message(message, other, header_len, len);
    OK(finish(send));
}

static void sizes(void) {
    static const uint32_t flags[] = {0, EAGER, RNDV, REPLY, REPLY | EAGER, REPLY | RNDV};
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    CHECK(ucp_worker_query(worker, &attr) == UCS_OK && attr.max_am_header > 0);
    size_t most = attr.max_am_header < MIB ? attr.max_am_header : MIB;
    const size_t headers[] = {0, 1, most < 41 ? most : 41, most};
    for (size_t flag = 0; flag < COUNT(flags); flag++)
        for (size_t header = 0; header < COUNT(headers); header++)
            FOR_SIZES(len) {
                if (len == 0 && flags[flag] & RNDV) continue;
                one_each_way(headers[header], len == LARGE && header != 2 ? MIB : len, flags[flag]);
            }
}

static void set_policy(int policy) { inbox.policy = policy, barrier(); }

/* MPICH keeps descriptors until their receives are posted, in any order. */
static void received_later(size_t len) {
    set_policy(KEEP);
    void *sends[2] = {send_active(PLAIN, side, 8, len, RNDV), send_active(PLAIN, side + 4, 8, len, RNDV)};
    struct message *first = next_message(&inbox), *second = next_message(&inbox);
    barrier();
    CHECK(is_rendezvous(first) && is_rendezvous(second));
    receive_data(second, second->bytes), check_message(second, other + 4, 8, len);
    receive_data(first, first->bytes), check_message(first, other, 8, len);
    OK(finish(sends[0])), OK(finish(sends[1]));
}

/* The send ends with the status that the handler returned. A kept descriptor is dropped by releasing it. */
static void dropped(size_t len, int policy) {
    set_policy(policy);
    void *send = send_active(PLAIN, side, 0, len, RNDV);
    struct message *message = next_message(&inbox);
    CHECK(is_rendezvous(message) && message->len == len);
    if (policy == KEEP) ucp_am_data_release(worker, message->data);
    CHECK(finish(send) == (policy == REFUSE ? UCS_ERR_REJECTED : UCS_OK));
    free(message->header), free(message->bytes);
}

/* Later messages must not overwrite the data of those that are kept. */
static void kept(void) {
    static const size_t lens[] = {1, 100, 4000, 8193, 70000};
    struct message *messages[200];
    for (size_t at = 0; at < COUNT(messages); at++) {
        OK(finish(send_active(PERSISTENT, side + at, 8, lens[at % COUNT(lens)], EAGER)));
        messages[at] = next_message(&persistent);
    }
    for (size_t at = 0; at < COUNT(messages); at++) {
        struct message *message = messages[at];
        CHECK(!is_rendezvous(message) && (uintptr_t)message->data % ALIGNMENT == 0);
        /* Receiving the data releases it too. */
        if (at % 2) receive_data(message, message->bytes);
        else memcpy(message->bytes, message->data, message->len), ucp_am_data_release(worker, message->data);
        check_message(message, other + at, 8, lens[at % COUNT(lens)]);
    }
}

/* There are enough of these that some must wait in a queue, after their header has been overwritten. */
static void copied_headers_in_order(void) {
    static const size_t lens[] = {8, 100000, 0, 4000, 20000, 1, 4000};
    void *sends[490];
    for (size_t at = 0; at < COUNT(sends); at++) {
        unsigned char header[24];
        ucp_request_param_t param = flagged(UCP_AM_SEND_FLAG_COPY_HEADER | (at % 5 == 4 ? EAGER : 0));
        memcpy(header, pattern(at + 2), sizeof header);
        sends[at] = ucp_am_send_nbx(peer, PLAIN, header, sizeof header, pattern(at), lens[at % COUNT(lens)], &param);
        erase(header, sizeof header);
    }
    for (size_t at = 0; at < COUNT(sends); at++) check_message(next_message(&inbox), at, 24, lens[at % COUNT(lens)]);
    for (size_t at = 0; at < COUNT(sends); at++) OK(finish(sends[at]));
}

static void gathered(uint32_t flags) {
    FOR_SIZES(len) {
        size_t cut = len / 3;
        ucp_dt_iov_t iov[] = {{filled(side, cut), cut}, {NULL, 0}, {filled(side + cut, len - cut), len - cut}};
        ucp_request_param_t param = typed(ucp_dt_make_iov());
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS, param.flags = len ? flags : 0;
        void *send = ucp_am_send_nbx(peer, PLAIN, pattern(side + 2), 8, iov, COUNT(iov), &param);
        check_message(next_message(&inbox), other, 8, len);
        OK(finish(send));
        free(iov[0].buffer), free(iov[2].buffer);
    }
}

static ucs_status_t answer(void *send, const void *header, size_t header_len, void *data, size_t len,
                           const ucp_am_recv_param_t *param) {
    (void)header, (void)data, CHECK(header_len == 0 && len == 0);
    *(void **)send = ucp_am_send_nbx(param->reply_ep, PLAIN, NULL, 0, pattern(side), 20000, plain());
    return UCS_OK;
}

static void replies(void) {
    static void *send;
    set_handler(worker, QUESTION, 0, answer, &send);
    barrier();
    OK(finish(send_active(QUESTION, 0, 0, 0, REPLY)));
    check_message(next_message(&inbox), other, 0, 20000);
    barrier();
    OK(finish(send));
}

static struct {
    size_t calls, len;
    void *kept;
} old;

static ucs_status_t on_old(void *arg, void *data, size_t len, ucp_ep_h reply_ep, unsigned flags) {
    CHECK(arg == &old && holds(data, other, len) && (len % 2 == 0 || reply_ep == peer));
    old.calls++, old.len = len, old.kept = flags & UCP_CB_PARAM_FLAG_DATA ? data : NULL;
    return old.kept ? UCS_INPROGRESS : UCS_OK;
}

static void old_calls(void) {
    OK(ucp_worker_set_am_handler(worker, OLD, on_old, &old, UCP_AM_FLAG_WHOLE_MSG));
    FOR_SIZES(len) {
        old.calls = 0;
        barrier();
        OK(finish(ucp_am_send_nb(peer, OLD, pattern(side), len, BYTES, ignore, len % 2 ? UCP_AM_SEND_REPLY : 0)));
        UNTIL(old.calls);
        CHECK(old.calls == 1 && old.len == len && (!old.kept || holds(old.kept, other, len)));
        if (old.kept) ucp_am_data_release(worker, old.kept);
    }
}

void active(void) {
    open_context(UCP_FEATURE_AM);
    start_with((ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, .am_alignment = ALIGNMENT});
    persistent.policy = KEEP;
    open_inbox(&inbox, PLAIN, 0);
    open_inbox(&persistent, PERSISTENT, UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA);
    sizes(), kept(), copied_headers_in_order(), gathered(EAGER), gathered(RNDV), replies(), old_calls();
    for (size_t len = 3; len <= LARGE; len *= 1024)
        received_later(len), dropped(len, DROP), dropped(len, KEEP), dropped(len, REFUSE);
    set_policy(RECEIVE), one_each_way(8, 8, 0);
}
