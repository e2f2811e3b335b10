/* Atomic operations. The tests' hosts are little-endian, so a 32-bit value is the start of a 64-bit one. */
#include "calls.h"

enum form { NBX, NBX_POSTED, OLD, OLD_POSTED, BLOCKING, BLOCKING_POSTED };
enum { CELL = 24, TARGET = 8, COUNTER = 64, ROUNDS = 1000 };

struct word {
    ucp_ep_h ep;
    uint64_t address;
    ucp_rkey_h rkey;
    size_t size;
};

static int is_posted(enum form form) { return form == NBX_POSTED || form == OLD_POSTED || form == BLOCKING_POSTED; }

static int exists(enum form form, ucp_atomic_op_t op) {
    int is_swap = op == UCP_ATOMIC_OP_SWAP || op == UCP_ATOMIC_OP_CSWAP;
    return !(is_posted(form) && is_swap) && (form < BLOCKING || is_swap || op == UCP_ATOMIC_OP_ADD);
}

static ucs_status_t blocking(const struct word *to, ucp_atomic_op_t op, uint64_t value, uint64_t *reply) {
    uint32_t narrow = (uint32_t)value, old = (uint32_t)*reply;
    if (to->size == 8)
        return op == UCP_ATOMIC_OP_ADD    ? ucp_atomic_fadd64(to->ep, value, to->address, to->rkey, reply)
               : op == UCP_ATOMIC_OP_SWAP ? ucp_atomic_swap64(to->ep, value, to->address, to->rkey, reply)
                                          : ucp_atomic_cswap64(to->ep, value, *reply, to->address, to->rkey, reply);
    ucs_status_t status =
        op == UCP_ATOMIC_OP_ADD    ? ucp_atomic_fadd32(to->ep, narrow, to->address, to->rkey, &old)
        : op == UCP_ATOMIC_OP_SWAP ? ucp_atomic_swap32(to->ep, narrow, to->address, to->rkey, &old)
                                   : ucp_atomic_cswap32(to->ep, narrow, old, to->address, to->rkey, &old);
    memcpy(reply, &old, sizeof old);
    return status;
}

/* A compare-and-swap compares with `value`, and stores what `reply` holds. */
static void apply(const struct word *to, enum form form, ucp_atomic_op_t op, uint64_t value, uint64_t *reply) {
    static const ucp_atomic_post_op_t posts[UCP_ATOMIC_OP_LAST] = {
        [UCP_ATOMIC_OP_ADD] = UCP_ATOMIC_POST_OP_ADD, [UCP_ATOMIC_OP_AND] = UCP_ATOMIC_POST_OP_AND,
        [UCP_ATOMIC_OP_OR] = UCP_ATOMIC_POST_OP_OR,   [UCP_ATOMIC_OP_XOR] = UCP_ATOMIC_POST_OP_XOR};
    if (form == NBX || form == NBX_POSTED) {
        ucp_request_param_t param = typed(ucp_dt_make_contig(to->size));
        if (form == NBX) param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER, param.reply_buffer = reply;
        void *request = ucp_atomic_op_nbx(to->ep, op, &value, 1, to->address, to->rkey, &param);
        /* A posted operation has no more use for its operand once the call returns. */
        if (form == NBX_POSTED) erase(&value, sizeof value);
        OK(finish(request));
    }
    /* The old fetching operations have the same numbers as the new ones. */
    if (form == OLD)
        OK(finish(ucp_atomic_fetch_nb(to->ep, (ucp_atomic_fetch_op_t)op, value, reply, to->size, to->address, to->rkey,
                                      ignore)));
    if (form == OLD_POSTED) OK(ucp_atomic_post(to->ep, posts[op], value, to->size, to->address, to->rkey));
    if (form == BLOCKING) OK(blocking(to, op, value, reply));
    if (form == BLOCKING_POSTED)
        OK(to->size == 8 ? ucp_atomic_add64(to->ep, value, to->address, to->rkey)
                         : ucp_atomic_add32(to->ep, (uint32_t)value, to->address, to->rkey));
}

/* The sum carries out of 32 bits and of 64, and the bytes around the word and the reply must not change. */
static void one_operation(const struct region *region, size_t size, enum form form, ucp_atomic_op_t op, int is_equal) {
    const uint64_t before = 0xf123456789abcdef, stored = 0x1122334455667788;
    const uint64_t value = is_equal ? before : 0x9e3779b97f4a7c15, swapped = is_equal ? stored : before;
    const uint64_t after[] = {before + value, value, swapped, before & value, before | value, before ^ value};
    uint64_t reply = stored, expected = stored;
    erase(region->bytes, CELL), memcpy(region->bytes + TARGET, &before, size);
    barrier();
    apply(&(struct word){peer, region->remote + TARGET, region->rkey, size}, form, op, value, &reply);
    flush(peer), barrier();
    if (!is_posted(form)) memcpy(&expected, &before, size);
    CHECK(reply == expected && memcmp(region->bytes + TARGET, &after[op], size) == 0);
    CHECK(is_blank(region->bytes, TARGET) && is_blank(region->bytes + TARGET + size, CELL - TARGET - size));
}

/* Both sides add to a word of side 0, which reaches it through an endpoint to itself. */
static void contention(const struct region *region, ucp_ep_h self, size_t size) {
    struct word word = {peer, region->remote + COUNTER, region->rkey, size};
    uint64_t least = 0, total = 0;
    if (side == 0) {
        void *key;
        size_t len;
        word.ep = self, word.address = (uintptr_t)region->bytes + COUNTER;
        OK(ucp_rkey_pack(context, region->memh, &key, &len)), OK(ucp_ep_rkey_unpack(self, key, &word.rkey));
        ucp_rkey_buffer_release(key);
    }
    memset(region->bytes + COUNTER, 0, 8), barrier();
    for (int round = 0; round < ROUNDS; round++) {
        uint64_t old = 0;
        apply(&word, NBX_POSTED, UCP_ATOMIC_OP_ADD, 1, &old), apply(&word, NBX, UCP_ATOMIC_OP_ADD, 1, &old);
        CHECK(old >= least && old < 4 * ROUNDS);
        least = old + 1;
        /* Side 0 may have to carry out the other's operations, which must not all wait until its own are over. */
        ucp_worker_progress(worker);
    }
    flush(word.ep), barrier();
    memcpy(&total, region->bytes + COUNTER, 8);
    if (side == 0) CHECK(total == 4 * ROUNDS), ucp_rkey_destroy(word.rkey);
}

void atomics(void) {
    unsigned char *heap = blank(4096);
    start(UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64);
    ucp_ep_h self = connect_self();
    struct region regions[] = {map(heap, 4096, 0), map(NULL, 4096, UCP_MEM_MAP_ALLOCATE)};
    for (size_t at = 0; at < COUNT(regions); at++) {
        share(&regions[at], peer);
        for (size_t size = 4; size <= 8; size += 4) {
            for (enum form form = NBX; form <= BLOCKING_POSTED; form++)
                for (ucp_atomic_op_t op = 0; op < UCP_ATOMIC_OP_LAST; op++)
                    for (int is_equal = 0; is_equal < 2 && exists(form, op); is_equal++)
                        one_operation(&regions[at], size, form, op, is_equal);
            contention(&regions[at], self, size);
        }
        unmap(&regions[at]);
    }
    free(heap);
}
