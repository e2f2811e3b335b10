/* Every kind of datatype against every other. */
#include "calls.h"

enum { ELEMENT = 12, GAP = 4, ENTRIES = 8 };
enum kind { CONTIGUOUS, IOV, GENERIC };

static ucp_datatype_t strided;
static int starts, finishes;

struct state {
    unsigned char *bytes;
    size_t len;
};

static void *start_unpack(void *type_context, void *buffer, size_t count) {
    struct state *state = malloc(sizeof *state);
    CHECK(state && type_context == &strided);
    *state = (struct state){buffer, count * ELEMENT}, starts++;
    return state;
}

static void *start_pack(void *type_context, const void *buffer, size_t count) {
    return start_unpack(type_context, (void *)buffer, count);
}

static size_t packed_size(void *state) { return ((struct state *)state)->len; }

static unsigned char *place(const struct state *state, size_t offset) {
    return state->bytes + offset + offset / ELEMENT * GAP;
}

/* Like Open MPI's convertor, this does not split an element, so it often gives less than there is room for. */
static size_t pack(void *state, size_t offset, void *to, size_t room) {
    size_t len = 0;
    CHECK(offset % ELEMENT == 0 && offset <= packed_size(state));
    for (; len + ELEMENT <= room && offset + len < packed_size(state); len += ELEMENT)
        memcpy((char *)to + len, place(state, offset + len), ELEMENT);
    return len;
}

static ucs_status_t unpack(void *state, size_t offset, const void *from, size_t len) {
    CHECK(offset + len <= packed_size(state));
    for (size_t at = 0, step; at < len; at += step) {
        step = ELEMENT - (offset + at) % ELEMENT;
        memcpy(place(state, offset + at), (const char *)from + at, step < len - at ? step : len - at);
    }
    return UCS_OK;
}

static void finish_state(void *state) { CHECK(++finishes <= starts), free(state); }

/* A message's bytes, in pieces with a blank gap after each. */
struct layout {
    enum kind kind;
    const size_t *cuts;
    size_t len, pieces, count;
    unsigned char *bytes;
    void *buffer;
    ucp_datatype_t type;
    ucp_dt_iov_t iov[ENTRIES];
};

static size_t piece_start(const struct layout *layout, size_t at) {
    if (at == layout->pieces) return layout->len;
    return layout->kind == IOV ? layout->len * layout->cuts[at] / 100 : at * ELEMENT;
}

static size_t piece_len(const struct layout *layout, size_t at) {
    return piece_start(layout, at + 1) - piece_start(layout, at);
}

static unsigned char *piece(const struct layout *layout, size_t at) {
    return layout->bytes + piece_start(layout, at) + at * GAP;
}

static void lay_out(struct layout *layout, enum kind kind, size_t elements, int is_sent) {
    /* Where each iov entry starts, in percent. The first, the last and some between are empty at one end or both. */
    static const size_t cuts[2][ENTRIES] = {{0, 1, 1, 1, 37, 90, 99, 100}, {0, 0, 10, 50, 50, 51, 75, 98}};
    size_t pieces = kind == CONTIGUOUS ? 1 : kind == IOV ? ENTRIES : elements;
    *layout = (struct layout){.kind = kind, .cuts = cuts[is_sent], .len = elements * ELEMENT, .pieces = pieces};
    layout->bytes = blank(layout->len + pieces * GAP);
    layout->buffer = kind == IOV ? (void *)layout->iov : layout->bytes;
    layout->count = kind == IOV ? ENTRIES : elements;
    layout->type = kind == CONTIGUOUS ? ucp_dt_make_contig(ELEMENT) : kind == IOV ? ucp_dt_make_iov() : strided;
    for (size_t at = 0; at < pieces; at++) {
        size_t len = piece_len(layout, at);
        if (kind == IOV) layout->iov[at] = (ucp_dt_iov_t){len ? piece(layout, at) : NULL, len};
        if (is_sent) memcpy(piece(layout, at), pattern(side + piece_start(layout, at)), len);
    }
}

static void transfer(enum kind from, enum kind to, size_t elements, int is_expected) {
    struct op op;
    struct layout out, in;
    lay_out(&out, from, elements, 1), lay_out(&in, to, elements, 0);
    ucp_datatype_attr_t attr = {.buffer = out.buffer, .count = out.count};
    attr.field_mask =
        UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE | UCP_DATATYPE_ATTR_FIELD_BUFFER | UCP_DATATYPE_ATTR_FIELD_COUNT;
    CHECK(ucp_dt_query(out.type, &attr) == UCS_OK && attr.packed_size == out.len);

    if (is_expected) receive_typed(&op, in.buffer, in.count, in.type, 1, EXACT);
    barrier();
    ucp_request_param_t param = typed(out.type);
    void *send = ucp_tag_send_nbx(peer, out.buffer, out.count, 1, &param);
    if (!is_expected) await_arrival(1), receive_typed(&op, in.buffer, in.count, in.type, 1, EXACT);
    CHECK(await(&op) == UCS_OK && finish(send) == UCS_OK && op.info.length == in.len && starts == finishes);
    for (size_t at = 0; at < in.pieces; at++) {
        size_t len = piece_len(&in, at);
        CHECK(holds(piece(&in, at), other + piece_start(&in, at), len) && is_blank(piece(&in, at) + len, GAP));
    }
    free(out.bytes), free(in.bytes);
}

/* A truncated receive must still finish its state. UCX does not do so for a cancelled one, which is left out. */
static void truncation(void) {
    struct op op;
    unsigned char *in = blank(ELEMENT + GAP);
    for (size_t len = 2 * ELEMENT; len < LARGE; len *= 300) {
        receive_typed(&op, in, 1, strided, 3, EXACT);
        OK(finish(send_tag(peer, pattern(side), len, 3)));
        CHECK(await(&op) == UCS_ERR_MESSAGE_TRUNCATED && starts == finishes);
    }
    free(in);
}

void datatypes(void) {
    static const size_t counts[] = {0, 1, 7, 1000, 30000};
    const ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, finish_state};
    start(UCP_FEATURE_TAG);
    OK(ucp_dt_create_generic(&ops, &strided, &strided));
    for (enum kind from = CONTIGUOUS; from <= GENERIC; from++)
        for (enum kind to = CONTIGUOUS; to <= GENERIC; to++) {
            for (size_t at = 0; at < 2 * COUNT(counts); at++) transfer(from, to, counts[at / 2], at % 2);
            transfer(from, to, 300000, (from + to) % 2);
        }
    truncation();
    ucp_dt_destroy(strided);
}
