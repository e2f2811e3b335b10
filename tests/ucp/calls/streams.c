/* Byte streams. */
#include "calls.h"

static void write_stream(ucp_ep_h ep, size_t seed, size_t len) {
    unsigned char *out = filled(seed, len);
    OK(finish(ucp_stream_send_nbx(ep, out, len, plain())));
    erase(out, len), free(out);
}

static void read_all(ucp_ep_h ep, size_t seed, size_t len) {
    unsigned char *in = blank(len);
    CHECK(read_stream(ep, in, len, BYTES, UCP_STREAM_RECV_FLAG_WAITALL) == len && holds_only(in, seed, len));
    free(in);
}

/* A read gives at least one element, and does not wait for more than was sent. */
static void read_in_steps(size_t seed, size_t len, size_t element, size_t most) {
    unsigned char *in = blank(len + element * most);
    for (size_t at = 0, got; at < len; at += got) {
        got = read_stream(peer, in + at, most, ucp_dt_make_contig(element), 0);
        CHECK(got > 0 && got % element == 0 && got <= element * most && got <= len - at);
    }
    CHECK(holds_only(in, seed, len));
    free(in), barrier();
}

static void partial_reads(void) {
    write_stream(peer, side, 100), read_in_steps(other, 100, 1, 7);
    write_stream(peer, side, 100), read_in_steps(other, 100, 1, 1000);
    write_stream(peer, side, 100000), read_in_steps(other, 100000, 1, 3001);
    /* Most of these writes end inside an element. */
    for (size_t at = 0; at < 120; at += 5) write_stream(peer, side + at, 5);
    read_in_steps(other, 120, 12, 3);
}

static void ignore_length(void *request, ucs_status_t status, size_t len) { (void)len, ignore(request, status); }

/* The receive is posted first, and must not end with a part of what it needs. */
static void waiting(size_t element, uint32_t flags) {
    size_t len;
    unsigned char *in = blank(8);
    void *request = ucp_stream_recv_nb(peer, in, 8 / element, ucp_dt_make_contig(element), ignore_length, &len, flags);
    barrier();
    write_stream(peer, side, 5);
    flush(peer), barrier(), progress();
    CHECK(UCS_PTR_IS_PTR(request) && ucp_stream_recv_request_test(request, &len) == UCS_INPROGRESS);
    barrier();
    OK(finish(ucp_stream_send_nb(peer, pattern(side + 5), 6, BYTES, ignore, 0)));
    UNTIL(ucp_stream_recv_request_test(request, &len) != UCS_INPROGRESS);
    CHECK(finish(request) == UCS_OK && len == 8 && holds_only(in, other, 8));
    read_all(peer, other + 8, 3);
    free(in), barrier();
}

/* Each piece is held while the next is fetched. */
static void library_buffers(void) {
    size_t len, held_len = 0;
    void *held = NULL, *data = ucp_stream_recv_data_nb(peer, &len);
    CHECK(!data);
    barrier();
    write_stream(peer, side, 100), write_stream(peer, side + 100, 99900);
    read_all(peer, other, 3);
    for (size_t at = 3; at < 100000; at += len, held = data, held_len = len) {
        UNTIL(data = ucp_stream_recv_data_nb(peer, &len));
        CHECK(UCS_PTR_IS_PTR(data) && len > 0 && len <= 100000 - at && holds(data, other + at, len));
        if (held) CHECK(holds(held, other + at - held_len, held_len)), ucp_stream_data_release(peer, held);
    }
    ucp_stream_data_release(peer, held);
    barrier();
}

/* Endpoints between two workers pair up in the order of their creation, whichever is used first. */
static void several_endpoints(void) {
    ucp_ep_h eps[2];
    ucp_stream_poll_ep_t ready[4];
    for (int at = 0; at < 2; at++) {
        ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_USER_DATA, .user_data = &eps[at]};
        eps[at] = connect_workers(worker, worker, params);
    }
    for (int at = 1; at >= 0; at--) {
        ssize_t count;
        CHECK(ucp_stream_worker_poll(worker, ready, COUNT(ready), 0) == 0);
        barrier();
        write_stream(eps[at], side, 10);
        UNTIL(count = ucp_stream_worker_poll(worker, ready, COUNT(ready), 0));
        CHECK(count == 1 && ready[0].ep == eps[at] && ready[0].user_data == &eps[at]);
        read_all(eps[at], other, 10);
    }
    barrier();
    for (size_t at = 0; at < 30000; at += 3000)
        write_stream(eps[0], side + at, 3000), write_stream(eps[1], side + 2 + at, 3000);
    read_all(eps[1], other + 2, 30000), read_all(eps[0], other, 30000);
}

void streams(void) {
    start(UCP_FEATURE_STREAM);
    /* Neither side reads until its send has finished, so a send must not wait for a receive. */
    write_stream(peer, side, MIB), read_all(peer, other, MIB);
    FOR_SIZES(len) {
        void *send = ucp_stream_send_nbx(peer, pattern(side), len, plain());
        if (len > 0) read_all(peer, other, len);
        OK(finish(send));
    }
    partial_reads(), waiting(1, UCP_STREAM_RECV_FLAG_WAITALL), waiting(8, 0), library_buffers(), several_endpoints();
}
