/* Device memory, with no hint of its type. The driver is loaded at run time, so building needs no CUDA. */
#include "calls.h"
#include <dlfcn.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define FIND(name) CHECK((*(void **)&name = dlsym(driver, #name)))

static int (*cuInit)(unsigned), (*cuDeviceGet)(int *, int), (*cuDevicePrimaryCtxRetain)(void **, int);
static int (*cuCtxPushCurrent_v2)(void *), (*cuMemAlloc_v2)(void **, size_t), (*cuMemFree_v2)(void *);
static int (*cuMemcpyHtoD_v2)(void *, const void *, size_t), (*cuMemcpyDtoH_v2)(void *, const void *, size_t);

static void load_driver(void) {
    int device;
    void *primary, *driver = dlopen("libcuda.so.1", RTLD_NOW);
    CHECK(driver);
    FIND(cuInit), FIND(cuDeviceGet), FIND(cuDevicePrimaryCtxRetain), FIND(cuCtxPushCurrent_v2), FIND(cuMemAlloc_v2);
    FIND(cuMemFree_v2), FIND(cuMemcpyHtoD_v2), FIND(cuMemcpyDtoH_v2);
    CHECK(cuInit(0) == 0 && cuDeviceGet(&device, 0) == 0);
    CHECK(cuDevicePrimaryCtxRetain(&primary, device) == 0 && cuCtxPushCurrent_v2(primary) == 0);
}

struct buffer {
    unsigned char *bytes;
    size_t len;
    int is_device;
};

/* Takes over the host's bytes. */
static struct buffer place(unsigned char *host, size_t len, int is_device) {
    void *device;
    unsigned char last;
    if (!is_device) return (struct buffer){host, len, 0};
    CHECK(cuMemAlloc_v2(&device, len + SPARE) == 0 && cuMemcpyHtoD_v2(device, host, len + SPARE) == 0);
    /* A copy from pageable memory may return before it is over. One in the other direction waits for it. */
    CHECK(cuMemcpyDtoH_v2(&last, device, 1) == 0);
    free(host);
    return (struct buffer){device, len, 1};
}

static void check_and_free(struct buffer buffer, size_t seed) {
    unsigned char *host = buffer.is_device ? blank(buffer.len) : buffer.bytes;
    if (buffer.is_device)
        CHECK(cuMemcpyDtoH_v2(host, buffer.bytes, buffer.len + SPARE) == 0 && cuMemFree_v2(buffer.bytes) == 0);
    CHECK(holds_only(host, seed, buffer.len));
    free(host);
}

/* Each of these moves this side's `out` to the other side's `in`. */
static void tagged(struct buffer out, struct buffer in, int is_iov, int is_expected) {
    struct op op;
    size_t len = out.len;
    ucp_dt_iov_t from[] = {{out.bytes, 3}, {out.bytes + 3, len - 3}};
    ucp_dt_iov_t to[] = {{in.bytes, len / 2}, {in.bytes + len / 2, len - len / 2}};
    ucp_request_param_t param = typed(is_iov ? ucp_dt_make_iov() : BYTES);
    void *source = is_iov ? (void *)from : out.bytes, *target = is_iov ? (void *)to : in.bytes;
    size_t count = is_iov ? 2 : len;
    if (is_expected) receive_typed(&op, target, count, param.datatype, 1, EXACT);
    barrier();
    void *send = ucp_tag_send_nbx(peer, source, count, 1, &param);
    if (!is_expected) await_arrival(1), receive_typed(&op, target, count, param.datatype, 1, EXACT);
    CHECK(await(&op) == UCS_OK && finish(send) == UCS_OK && op.info.length == len);
}

static struct inbox inbox = {.policy = KEEP};

static void as_active_message(struct buffer out, struct buffer in, uint32_t flags) {
    ucp_request_param_t param = flagged(flags);
    void *send = ucp_am_send_nbx(peer, 0, pattern(side), 8, out.bytes, out.len, &param);
    struct message *message = next_message(&inbox);
    CHECK(message->len == in.len && message->header_len == 8 && holds(message->header, other, 8));
    /* Eager data is in host memory, wherever it came from. */
    CHECK(message->param.recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV || holds(message->data, other, in.len));
    receive_data(message, in.bytes);
    CHECK(await(&message->op) == UCS_OK && finish(send) == UCS_OK && message->op.info.length == in.len);
    free(message->header), free(message->bytes);
}

static void streamed(struct buffer out, struct buffer in) {
    void *send = ucp_stream_send_nbx(peer, out.bytes, out.len, plain());
    CHECK(read_stream(peer, in.bytes, in.len, BYTES, UCP_STREAM_RECV_FLAG_WAITALL) == in.len && finish(send) == UCS_OK);
}

static void one_sided(struct buffer out, struct buffer in, int is_put) {
    struct buffer exposed = is_put ? in : out;
    struct region region = map(exposed.bytes, exposed.len, 0);
    CHECK(region.type == (exposed.is_device ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST));
    share(&region, peer);
    OK(finish(is_put ? ucp_put_nbx(peer, out.bytes, out.len, region.remote, region.rkey, plain())
                     : ucp_get_nbx(peer, in.bytes, in.len, region.remote, region.rkey, plain())));
    flush(peer), unmap(&region);
}

static void transfers(size_t len, int from_device, int to_device) {
    static const uint32_t flags[] = {0, UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV};
    struct buffer out = place(filled(side, len), len, from_device);
    for (int way = 0; way < 10; way++) {
        struct buffer in = place(blank(len), len, to_device);
        if (way < 4) tagged(out, in, way / 2, way % 2);
        else if (way < 7) as_active_message(out, in, flags[way - 4]);
        else if (way < 8) streamed(out, in);
        else one_sided(out, in, way == 8);
        check_and_free(in, other);
    }
    check_and_free(out, side);
}

static void refused_atomics(void) {
    struct buffer word = place(filled(side, 8), 8, 1);
    struct region region = map(word.bytes, word.len, 0);
    uint64_t one = 1, reply;
    share(&region, peer);
    for (int is_fetching = 0; is_fetching < 2; is_fetching++) {
        ucp_request_param_t param = typed(ucp_dt_make_contig(8));
        if (is_fetching) param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER, param.reply_buffer = &reply;
        void *request = ucp_atomic_op_nbx(peer, UCP_ATOMIC_OP_ADD, &one, 1, region.remote, region.rkey, &param);
        CHECK(finish(request) == UCS_ERR_UNSUPPORTED);
    }
    flush(peer), unmap(&region), check_and_free(word, side);
}

void gpu(void) {
    start(UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA | UCP_FEATURE_AMO64);
    open_inbox(&inbox, 0, UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA);
    /* Programs often load the driver after their first messages, so its absence must not be remembered. */
    FOR_SIZES(len) exchange(peer, 2, len);
    load_driver();
    for (size_t len = 8; len <= LARGE; len = next_size(len))
        transfers(len, 1, 1), transfers(len, 1, 0), transfers(len, 0, 1);
    refused_atomics();
    exchange(peer, 2, 8);
}

/* Unless the CPU faults on device memory, `gpu` would pass with a library that takes it for host memory. */
void gpu_faults(void) {
    int status;
    load_driver();
    struct buffer buffer = place(filled(side, 8), 8, 1);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        /* libucs has a handler that prints a backtrace, and nobody wants the core file. */
        signal(SIGSEGV, SIG_DFL), prctl(PR_SET_DUMPABLE, 0);
        _exit(*(volatile unsigned char *)buffer.bytes);
    }
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
    check_and_free(buffer, side);
}
