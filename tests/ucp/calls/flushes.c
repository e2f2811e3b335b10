/* What a flush or a fence promises, where UCX itself is laxer or needs its target. */
#include "calls.h"
#include <unistd.h>

static const uint64_t one = 1;

/* No progress is made between the two, so the second cannot be over before the first. */
static void overlapping(const struct region *region) {
    ucp_request_param_t word = typed(ucp_dt_make_contig(8));
    OK(finish(ucp_atomic_op_nbx(peer, UCP_ATOMIC_OP_ADD, &one, 1, region->remote, region->rkey, &word)));
    void *first = ucp_ep_flush_nbx(peer, plain()), *second = ucp_worker_flush_nbx(worker, plain());
    CHECK(first != NULL && second != NULL);
    OK(finish(second)), OK(finish(first)), barrier();
}

static void message_after_fence(const struct region *region) {
    erase(region->bytes, LARGE), barrier();
    void *put = ucp_put_nbx(peer, pattern(side), LARGE, region->remote, region->rkey, plain());
    OK(ucp_worker_fence(worker));
    OK(finish(send_tag(peer, pattern(side), 8, 1)));
    expect(1, other, 8);
    CHECK(holds(region->bytes + LARGE - 8, other + LARGE - 8, 8));
    OK(finish(put)), barrier();
}

/* Side 1 makes no call until side 0 is done. */
static void target_away(const struct region *region) {
    char word = 0;
    CHECK((side == 1 ? write(channel, &word, 1) : read(channel, &word, 1)) == 1);
    for (uint64_t count = 1, seen; side == 0 && count <= 500; count++) {
        OK(finish(ucp_put_nbx(peer, &count, 8, region->remote, region->rkey, plain()))), flush(peer);
        OK(finish(ucp_get_nbx(peer, &seen, 8, region->remote, region->rkey, plain())));
        CHECK(seen == count);
    }
    CHECK((side == 0 ? write(channel, &word, 1) : read(channel, &word, 1)) == 1);
}

/* The caller has no request to look at, so the call or the flush must fail. */
static void unmapped(struct region *region) {
    uint64_t word = 0;
    OK(ucp_mem_unmap(context, region->memh)), barrier();
    for (int is_put = 0; is_put < 2; is_put++) {
        ucs_status_t status = is_put ? ucp_put_nbi(peer, &word, 8, region->remote, region->rkey)
                                     : ucp_get_nbi(peer, &word, 8, region->remote, region->rkey);
        CHECK(finish(ucp_ep_flush_nbx(peer, plain())) != UCS_OK || UCS_STATUS_IS_ERR(status));
        flush(peer);
    }
    ucp_rkey_destroy(region->rkey), barrier();
}

void flushes(void) {
    unsigned char *heap = blank(2 * LARGE);
    start(UCP_FEATURE_RMA | UCP_FEATURE_AMO64 | UCP_FEATURE_TAG);
    struct region region = map(heap, LARGE, 0), doomed = map(heap + LARGE, 8, 0);
    share(&region, peer), share(&doomed, peer);
    exchange(peer, 0, 8);
    unmapped(&doomed), overlapping(&region), message_after_fence(&region), target_away(&region);
    unmap(&region), free(heap);
}
