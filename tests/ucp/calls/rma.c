/* Mapped memory, puts and gets. */
#include "calls.h"
#include <sys/mman.h>

/* Transfers start at an odd offset. The flag is an aligned word beyond the longest of them. */
#define OFFSET 3
#define FLAG (LARGE + 64)
#define ROOM (LARGE + 4096)

enum form { NBX, NBI, NB, BLOCKING };

static void put(ucp_ep_h ep, enum form form, unsigned char *out, size_t len, uint64_t to, ucp_rkey_h rkey) {
    if (form == NBX) OK(finish(ucp_put_nbx(ep, out, len, to, rkey, plain())));
    if (form == NBI) CHECK(!UCS_STATUS_IS_ERR(ucp_put_nbi(ep, out, len, to, rkey)));
    if (form == NB) OK(finish(ucp_put_nb(ep, out, len, to, rkey, ignore)));
    if (form == BLOCKING) OK(ucp_put(ep, out, len, to, rkey));
    /* A finished put has no more use for its buffer, even before the flush. */
    if (form != NBI) erase(out, len);
    if (form == NBX) flush(ep);
    if (form == NBI) OK(finish(ucp_worker_flush_nbx(worker, plain())));
    if (form == NB) OK(finish(len % 2 ? ucp_ep_flush_nb(ep, 0, ignore) : ucp_worker_flush_nb(worker, 0, ignore)));
    if (form == BLOCKING) OK(len % 2 ? ucp_ep_flush(ep) : ucp_worker_flush(worker));
}

static void get(ucp_ep_h ep, enum form form, unsigned char *in, size_t len, uint64_t from, ucp_rkey_h rkey) {
    if (form == NBX) OK(finish(ucp_get_nbx(ep, in, len, from, rkey, plain())));
    if (form == NBI) CHECK(!UCS_STATUS_IS_ERR(ucp_get_nbi(ep, in, len, from, rkey))), flush(ep);
    if (form == NB) OK(finish(ucp_get_nb(ep, in, len, from, rkey, ignore)));
    if (form == BLOCKING) OK(ucp_get(ep, in, len, from, rkey));
}

static void transfers(const struct region *region, ucp_ep_h ep, enum form form) {
    FOR_SIZES(len) {
        unsigned char *out = filled(side, len), *in = blank(len);
        erase(region->bytes, len + 64);
        barrier();
        put(ep, form, out, len, region->remote + OFFSET, region->rkey);
        barrier();
        CHECK(is_blank(region->bytes, OFFSET) && holds_only(region->bytes + OFFSET, other, len));
        get(ep, form, in, len, region->remote + OFFSET, region->rkey);
        CHECK(holds_only(in, side, len));
        free(out), free(in), barrier();
    }
}

/* The short put must land on top of the long one, and the flag after both. */
static void fence(const struct region *region) {
    static const uint64_t one = 1;
    uint64_t *flag = (uint64_t *)(void *)(region->bytes + FLAG);
    erase(region->bytes, ROOM), barrier();
    void *first = ucp_put_nbx(peer, pattern(side), LARGE, region->remote, region->rkey, plain());
    OK(ucp_worker_fence(worker));
    void *second = ucp_put_nbx(peer, pattern(side + 2), 8, region->remote + LARGE - 8, region->rkey, plain());
    OK(ucp_worker_fence(worker));
    OK(finish(ucp_put_nbx(peer, &one, 8, region->remote + FLAG, region->rkey, plain())));
    UNTIL(__atomic_load_n(flag, __ATOMIC_ACQUIRE) == one);
    CHECK(holds_only(region->bytes + LARGE - 8, other + 2, 8) && holds(region->bytes, other, LARGE - 8));
    OK(finish(first)), OK(finish(second)), flush(peer), barrier();
}

static void pointer(const struct region *region) {
    void *theirs;
    memcpy(region->bytes, pattern(side), ROOM), barrier();
    char has_pointer = ucp_rkey_ptr(region->rkey, region->remote + OFFSET, &theirs) == UCS_OK;
    if (has_pointer) CHECK(holds(theirs, other + OFFSET, ROOM - OFFSET)), memcpy(theirs, pattern(side + 100), 8);
    if (*(const char *)swap(&has_pointer, 1)) CHECK(holds(region->bytes + OFFSET, other + 100, 8));
}

static void exercise(struct region region, enum form last) {
    CHECK(region.type == UCS_MEMORY_TYPE_HOST);
    share(&region, peer);
    for (enum form form = NBX; form <= last; form++) transfers(&region, peer, form);
    fence(&region), pointer(&region), unmap(&region);
}

/* Open MPI maps an empty window, and exchanges its key like any other. */
static void empty(void *address, unsigned flags) {
    struct region region = map(address, 0, flags);
    share(&region, peer);
    OK(finish(ucp_put_nbx(peer, NULL, 0, region.remote, region.rkey, plain())));
    flush(peer), unmap(&region);
}

void rma(void) {
    unsigned char *heap = blank(ROOM + 8);
    open_context(UCP_FEATURE_RMA);
    struct region early[] = {map(heap, ROOM, 0), map(NULL, ROOM, UCP_MEM_MAP_ALLOCATE)};
    start_with((ucp_worker_params_t){0});
    ucp_ep_h to_second = connect_workers(worker, open_worker((ucp_worker_params_t){0}), (ucp_ep_params_t){0});
    for (size_t at = 0; at < COUNT(early); at++)
        share(&early[at], to_second), transfers(&early[at], to_second, NBX), unmap(&early[at]);
    /* The blocking calls drive only one worker, so they must not depend on the other side's second one. */
    OK(finish(ucp_ep_close_nbx(to_second, plain()))), barrier();

    exercise(map(heap + 8, ROOM, 0), BLOCKING);
    exercise(map(NULL, ROOM, UCP_MEM_MAP_ALLOCATE), BLOCKING);
    /* Open MPI's OpenSHMEM reserves the addresses of its heap, and has the allocation replace the reservation. */
    void *reserved = mmap(NULL, 2 * ROOM, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(reserved != MAP_FAILED);
    void *aligned = (void *)(((uintptr_t)reserved + 2 * MIB - 1) & ~(2 * MIB - 1));
    exercise(map(aligned, 4 * MIB, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED | UCP_MEM_MAP_NONBLOCK), NBX);
    empty(NULL, 0), empty(heap, 0), empty(NULL, UCP_MEM_MAP_ALLOCATE);
    free(heap);
}

static ucs_status_t after_put(void *arg, const void *header, size_t header_len, void *data, size_t len,
                              const ucp_am_recv_param_t *param) {
    struct region *region = arg;
    (void)header, (void)header_len, (void)data, (void)len, (void)param;
    CHECK(holds(region->bytes + LARGE - 8, other + LARGE - 8, 8) && holds_only(region->bytes, other, LARGE));
    region->bytes[FLAG] = 1;
    return UCS_OK;
}

/* NIXL announces a put with an active message, and does not flush between them. */
void ordering(void) {
    unsigned char *heap = blank(ROOM);
    start(UCP_FEATURE_RMA | UCP_FEATURE_AM);
    struct region regions[] = {map(heap, ROOM, 0), map(NULL, ROOM, UCP_MEM_MAP_ALLOCATE)};
    for (unsigned at = 0; at < COUNT(regions); at++) {
        struct region *region = &regions[at];
        set_handler(worker, at, 0, after_put, region), share(region, peer);
        for (int round = 0; round < 5; round++) {
            erase(region->bytes, ROOM), barrier();
            void *request = ucp_put_nbx(peer, pattern(side), LARGE, region->remote, region->rkey, plain());
            OK(finish(send_active(at, 0, 8, 0, UCP_AM_SEND_FLAG_EAGER))), OK(finish(request));
            UNTIL(region->bytes[FLAG] == 1);
        }
        flush(peer), unmap(region);
    }
    free(heap);
}
