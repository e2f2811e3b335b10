/* Calls the provider through libfabric, for what no MPI library shows: refusals, failures and the
 * order of completions. Two endpoints of one domain talk to each other, and to a child that dies. */
#include <pthread.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define VERSION FI_VERSION(1, 9)
#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define OK(call) CHECK((call) == 0)

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *table;
static struct fid_cntr *writes;
/* An endpoint's number here is also its address. */
static struct fid_ep *ends[2];
static struct fid_cq *queues[2];
static char names[3][FI_NAME_MAX], contexts[4];
static enum fi_threading threading = FI_THREAD_SAFE;
static uint32_t api_version = VERSION;

static void fail(int line, const char *condition) {
    fprintf(stderr, "line %d: %s\n", line, condition);
    exit(1);
}

static void open_all(void) {
    OK(fi_getinfo(VERSION, NULL, NULL, 0, NULL, &info));
    info->domain_attr->threading = threading;
    /* The installed libfabric may be too old to be asked for this version. */
    info->fabric_attr->api_version = api_version;
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_domain(fabric, info, &domain, NULL));
    OK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &table, NULL));
    OK(fi_cntr_open(domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &writes, NULL));
    for (int at = 0; at < 2; at++) {
        struct fi_cq_attr queue = {.size = 1, .format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC};
        size_t len = 0;
        OK(fi_endpoint(domain, info, &ends[at], NULL));
        OK(fi_cq_open(domain, &queue, &queues[at], NULL));
        OK(fi_ep_bind(ends[at], &queues[at]->fid, FI_TRANSMIT | FI_RECV));
        OK(fi_ep_bind(ends[at], &writes->fid, FI_WRITE));
        CHECK(fi_enable(ends[at]) == -FI_ENOAV);
        OK(fi_ep_bind(ends[at], &table->fid, 0));
        OK(fi_enable(ends[at]));
        CHECK(fi_getname(&ends[at]->fid, NULL, &len) == -FI_ETOOSMALL && len == FI_NAME_MAX);
        OK(fi_getname(&ends[at]->fid, names[at], &len));
    }
    CHECK(fi_av_insert(table, names, 2, NULL, 0, NULL) == 2);
}

static struct fi_cq_tagged_entry success(int end, const void *context) {
    struct fi_cq_tagged_entry entry;
    CHECK(fi_cq_sread(queues[end], &entry, 1, NULL, 30000) == 1 && entry.op_context == context);
    return entry;
}

static struct fi_cq_err_entry failure(int end, const void *context, int error) {
    /* From 1.20 an entry ends with `src_addr`, which our headers may lack. */
    union {
        struct fi_cq_err_entry entry;
        fi_addr_t words[16];
    } room = {.words = {0}};
    fi_addr_t *source = &room.words[offsetof(struct fi_cq_err_entry, err_data_size) / 8 + 1];
    *source = 12345;
    CHECK(fi_cq_sread(queues[end], &room, 1, NULL, 30000) == -FI_EAVAIL);
    CHECK(fi_cq_readerr(queues[end], &room.entry, 0) == 1 && room.entry.op_context == context);
    CHECK(room.entry.err == error);
    CHECK((*source == 12345) == (api_version < FI_VERSION(1, 20)));
    CHECK(*source == 12345 || *source == (error == FI_ECONNRESET ? 2 : FI_ADDR_NOTAVAIL));
    return room.entry;
}

static void refusals(void) {
    for (int wish = 0; wish < 6; wish++) {
        struct fi_info *hints = fi_dupinfo(info), *found = NULL;
        CHECK(hints);
        if (wish == 1) hints->caps |= FI_HMEM;
        if (wish == 2) hints->ep_attr->type = FI_EP_MSG;
        if (wish == 3) hints->domain_attr->data_progress = FI_PROGRESS_AUTO;
        if (wish == 4) hints->tx_attr->msg_order |= FI_ORDER_WAW;
        if (wish == 5) hints->domain_attr->mr_mode = 0;
        CHECK(fi_getinfo(VERSION, NULL, NULL, 0, hints, &found) == (wish ? -FI_ENODATA : 0));
        fi_freeinfo(hints), fi_freeinfo(found);
    }
    /* A caller that names no capability is offered only those whose modes it accepts. */
    struct fi_info *vague = fi_allocinfo(), *offer = NULL;
    OK(fi_getinfo(VERSION, NULL, NULL, 0, vague, &offer));
    CHECK(offer->domain_attr->mr_mode == 0 && (offer->caps & (FI_TAGGED | FI_RMA)) == FI_TAGGED);
    CHECK(offer->src_addr && offer->src_addrlen);
    fi_freeinfo(vague), fi_freeinfo(offer);
    static char long_message[1 << 16];
    fi_addr_t address;
    size_t count;
    CHECK(fi_av_insert(table, names[2], 1, &address, 0, NULL) == 0 && address == FI_ADDR_NOTAVAIL);
    CHECK(fi_tinject(ends[0], "x", 1, 77, 0) == -FI_EINVAL);
    CHECK(fi_tsend(ends[0], NULL, 1, NULL, 1, 0, NULL) == -FI_EINVAL);
    CHECK(fi_tinject(ends[0], long_message, sizeof long_message, 1, 0) == -FI_EMSGSIZE);
    CHECK(fi_trecvmsg(ends[0], &(struct fi_msg_tagged){.context = contexts}, FI_CLAIM) == -FI_EINVAL);
    CHECK(fi_atomicvalid(ends[0], FI_DOUBLE, FI_SUM, &count) == -FI_EOPNOTSUPP);
    CHECK(fi_close(&domain->fid) == -FI_EBUSY && fi_close(&table->fid) == -FI_EBUSY);
    CHECK(fi_close(&queues[0]->fid) == -FI_EBUSY && fi_close(&writes->fid) == -FI_EBUSY);
}

static void failures_keep_their_place(void) {
    char in[3][4];
    for (int at = 0; at < 3; at++) OK(fi_trecv(ends[1], in[at], 4, NULL, 0, 0x10, 0xf, contexts + at));
    OK(fi_tsenddata(ends[0], "abc", 3, NULL, 0, 1, 0x11, NULL));
    OK(fi_tsenddata(ends[0], "too long", 8, NULL, 9, 1, 0x12, NULL));
    OK(fi_tsend(ends[0], "d", 1, NULL, 1, 0x13, NULL));
    for (int at = 0; at < 3; at++) CHECK(success(0, NULL).flags == (FI_TAGGED | FI_SEND));
    CHECK(success(1, contexts).flags == (FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA));
    struct fi_cq_err_entry cut = failure(1, contexts + 1, FI_ETRUNC);
    CHECK(cut.len == 4 && cut.olen == 4 && cut.tag == 0x12 && cut.data == 9);
    CHECK(strstr(fi_cq_strerror(queues[1], cut.prov_errno, cut.err_data, NULL, 0), "longer buffer"));
    CHECK(success(1, contexts + 2).flags == (FI_TAGGED | FI_RECV));
}

static void a_shared_buffer_is_filled_before_a_later_receive(void) {
    char shared[10], later[4];
    struct iovec room = {shared, sizeof shared};
    struct fi_msg message = {.msg_iov = &room, .iov_count = 1, .addr = FI_ADDR_UNSPEC, .context = contexts};
    OK(fi_setopt(&ends[1]->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){4}, sizeof(size_t)));
    OK(fi_recvmsg(ends[1], &message, FI_MULTI_RECV));
    OK(fi_recv(ends[1], later, 4, NULL, FI_ADDR_UNSPEC, contexts + 1));
    OK(fi_recv(ends[1], later, 4, NULL, FI_ADDR_UNSPEC, contexts + 2));
    OK(fi_cancel(&ends[1]->fid, contexts + 1));
    failure(1, contexts + 1, FI_ECANCELED);
    for (int at = 0; at < 3; at++) OK(fi_inject(ends[0], &"abcdefghijkl"[4 * at], 4, 1));
    CHECK(!(success(1, contexts).flags & FI_MULTI_RECV));
    struct fi_cq_tagged_entry last = success(1, contexts);
    CHECK(last.flags & FI_MULTI_RECV && last.buf == shared + 4 && last.len == 4);
    success(1, contexts + 2);
    CHECK(memcmp(shared, "abcdefgh", 8) == 0 && memcmp(later, "ijkl", 4) == 0);

    /* A cancel gives the buffer back, even if a message has just been matched in it. */
    OK(fi_inject(ends[0], "m", 1, 1));
    CHECK(fi_cq_sread(queues[1], &last, 1, NULL, 20) == -FI_EAGAIN);
    OK(fi_recvmsg(ends[1], &message, FI_MULTI_RECV));
    OK(fi_cancel(&ends[1]->fid, contexts));
    CHECK(success(1, contexts).flags & FI_MULTI_RECV);
    message.addr = 0;
    CHECK(fi_recvmsg(ends[1], &message, FI_MULTI_RECV) == -FI_EBADFLAGS);
}

static void a_delivered_send_has_left(void) {
    enum { LEN = 8192, COUNT = 500 };
    static char bytes[LEN];
    struct iovec all = {bytes, LEN};
    struct fi_msg_tagged message = {.msg_iov = &all, .iov_count = 1, .addr = 1, .tag = 5};
    struct fi_cq_tagged_entry entry;
    int delivered = 0;
    for (int at = 0; at < COUNT; at++) {
        bytes[0] = (char)at;
        OK(fi_tsendmsg(ends[0], &message, FI_INJECT | FI_DELIVERY_COMPLETE | FI_COMPLETION));
    }
    /* The receiver holds 3 MiB at most. */
    while (fi_cq_sread(queues[0], &entry, 1, NULL, 50) == 1) delivered++;
    CHECK(delivered > 0 && delivered < COUNT);
    for (int at = 0; at < COUNT; at++) {
        OK(fi_trecv(ends[1], bytes, LEN, NULL, 0, 5, 0, NULL));
        success(1, NULL);
        CHECK(bytes[0] == (char)at);
    }
    while (delivered++ < COUNT) success(0, NULL);
}

/* The sender makes no call after its last inject, so none may have been left with it. */
static void an_injected_send_has_left(void) {
    enum { LEN = 1024, TRIES = 5000 };
    static char bytes[LEN];
    struct fi_cq_tagged_entry entry;
    int injected = 0;
    for (int at = 0; at < TRIES; at++) {
        ssize_t result = fi_tinject(ends[0], bytes, LEN, 1, 6);
        CHECK(result == 0 || result == -FI_EAGAIN);
        injected += result == 0;
        CHECK(fi_cq_read(queues[1], &entry, 1) == -FI_EAGAIN);
    }
    CHECK(injected > 0 && injected < TRIES);
    while (injected--) {
        OK(fi_trecv(ends[1], bytes, LEN, NULL, 0, 6, 0, NULL));
        ssize_t result;
        for (int tries = 0; (result = fi_cq_read(queues[1], &entry, 1)) != 1 && tries < 1000; tries++) {}
        CHECK(result == 1);
    }
}

static void an_atomic_read_writes_nothing(void) {
    static const uint64_t constant = 7;
    uint64_t old;
    struct fid_mr *region;
    OK(fi_mr_reg(domain, &constant, 8, FI_REMOTE_READ, 0, 0, 0, &region, NULL));
    OK(fi_fetch_atomic(ends[0], &old, 1, NULL, &old, NULL, 1, 0, fi_mr_key(region), FI_UINT64, FI_ATOMIC_READ, NULL));
    success(0, NULL);
    CHECK(old == 7);
    OK(fi_close(&region->fid));
}

/* All are started at once, so each must wait while the one before it is tried again. */
static void least_greatest_and_logical_atomics_keep_their_order(void) {
    static const struct {
        enum fi_datatype datatype;
        enum fi_op op;
        int32_t operand, result;
    } steps[] = {
        {FI_INT32, FI_MIN, -3, -3}, {FI_INT32, FI_SUM, 1, -2},  {FI_UINT32, FI_MAX, 9, -2},
        {FI_INT32, FI_MAX, 9, 9},   {FI_INT32, FI_LAND, 4, 1},  {FI_INT32, FI_LXOR, 6, 0},
        {FI_INT32, FI_LOR, 8, 1},   {FI_UINT32, FI_MIN, -1, 1}, {FI_INT32, FI_LAND, 0, 0},
    };
    enum { STEPS = sizeof steps / sizeof *steps };
    int32_t words[2] = {5, 77}, old[STEPS];
    struct fid_mr *region;
    OK(fi_mr_reg(domain, words, sizeof words, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
    for (int at = 0; at < STEPS; at++)
        OK(fi_fetch_atomic(ends[0], &steps[at].operand, 1, NULL, &old[at], NULL, 1, 0, fi_mr_key(region),
                           steps[at].datatype, steps[at].op, NULL));
    for (int at = 0; at < STEPS; at++) success(0, NULL);
    for (int at = 0; at < STEPS; at++) CHECK(old[at] == (at ? steps[at - 1].result : 5));
    CHECK(words[0] == 0 && words[1] == 77);
    OK(fi_close(&region->fid));
}

static void regions_are_guarded(void) {
    uint64_t words[2] = {5, 6}, operand = 2, old;
    struct fid_mr *open, *readable;
    OK(fi_mr_reg(domain, words, 8, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &open, NULL));
    OK(fi_mr_reg(domain, words + 1, 8, FI_REMOTE_READ, 0, 0, 0, &readable, NULL));
    uint64_t key = fi_mr_key(open);
    /* These three wait for the key together, and must keep their order. */
    OK(fi_inject_atomic(ends[0], &operand, 1, 1, 0, key, FI_UINT64, FI_ATOMIC_WRITE));
    OK(fi_inject_atomic(ends[0], &operand, 1, 1, 0, key, FI_UINT64, FI_SUM));
    OK(fi_fetch_atomic(ends[0], &operand, 1, NULL, &old, NULL, 1, 0, key, FI_UINT64, FI_BXOR, contexts));
    success(0, contexts);
    CHECK(old == 4 && words[0] == 6 && fi_cntr_read(writes) == 2);
    OK(fi_writedata(ends[0], &operand, 8, NULL, 42, 1, 0, key, contexts));
    success(0, contexts);
    CHECK(words[0] == 2 && success(1, NULL).data == 42);

    OK(fi_write(ends[0], &operand, 8, NULL, 1, 1, key, contexts));
    failure(0, contexts, FI_EACCES);
    OK(fi_write(ends[0], &operand, 8, NULL, 1, 0, fi_mr_key(readable), contexts));
    failure(0, contexts, FI_EKEYREJECTED);
    OK(fi_read(ends[0], &old, 8, NULL, 1, 0, fi_mr_key(readable), contexts));
    success(0, contexts);
    OK(fi_close(&open->fid));
    OK(fi_close(&readable->fid));
    for (uint64_t wrong = key; wrong < key + 200; wrong += 100) {
        OK(fi_write(ends[0], &old, 8, NULL, 1, 0, wrong, contexts));
        failure(0, contexts, FI_EKEYREJECTED);
    }
    CHECK(old == 6 && words[0] == 2 && words[1] == 6 && fi_cntr_readerr(writes) == 4);
    CHECK(fi_cntr_wait(writes, 4, 20) == -FI_ETIMEDOUT);
}

/* Names itself on `out`, and dies once it has been sent a message. */
static void child(int out) {
    alarm(60);
    open_all();
    CHECK(write(out, names[0], FI_NAME_MAX) == FI_NAME_MAX);
    OK(fi_trecv(ends[0], NULL, 0, NULL, FI_ADDR_UNSPEC, 0, 0, NULL));
    success(0, NULL);
    raise(SIGKILL);
}

static void a_death_is_an_error(int in) {
    fi_addr_t doomed;
    CHECK(read(in, names[2], FI_NAME_MAX) == FI_NAME_MAX);
    CHECK(fi_av_insert(table, names[2], 1, &doomed, 0, NULL) == 1);
    OK(fi_trecv(ends[0], NULL, 0, NULL, doomed, 0, 0, contexts));
    OK(fi_tsend(ends[0], NULL, 0, NULL, doomed, 0, NULL));
    success(0, NULL);
    failure(0, contexts, FI_ECONNRESET);
    CHECK(fi_tinject(ends[0], NULL, 0, doomed, 0) == -FI_ECONNRESET);

    /* Its address may then be given to another. */
    OK(fi_av_remove(table, &doomed, 1, 0));
    CHECK(fi_av_insert(table, names[1], 1, &doomed, 0, NULL) == 1 && doomed == 2);
    OK(fi_tinject(ends[0], NULL, 0, doomed, 0));
}

/* A child with its own domain, which makes no call but those that it is told to. It has address 2.
 * The orders are to receive (r), to receive and then close (R), and to stop (s). */
struct idler {
    int orders, answers;
    uint64_t key;
};

static struct idler start_idler(void) {
    int down[2], up[2];
    OK(pipe(down) | pipe(up));
    if (fork() == 0) {
        static uint64_t words[2] = {5, 6};
        static char in[1 << 20];
        struct fid_mr *region;
        close(down[1]), alarm(60), open_all();
        OK(fi_mr_reg(domain, words, sizeof words, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
        uint64_t key = fi_mr_key(region);
        CHECK(write(up[1], names[0], FI_NAME_MAX) == FI_NAME_MAX && write(up[1], &key, 8) == 8);
        for (char what; read(down[0], &what, 1) == 1; CHECK(write(up[1], &what, 1) == 1)) {
            if (what == 'r' || what == 'R') OK(fi_trecv(ends[0], in, sizeof in, NULL, FI_ADDR_UNSPEC, 0, 0, NULL));
            if (what == 'r' || what == 'R') success(0, NULL);
            if (what == 'R') OK(fi_close(&ends[0]->fid));
            if (what == 's') raise(SIGSTOP);
        }
        _exit(0);
    }
    struct idler idler = {down[1], up[0], 0};
    open_all();
    CHECK(read(up[0], names[2], FI_NAME_MAX) == FI_NAME_MAX && read(up[0], &idler.key, 8) == 8);
    CHECK(fi_av_insert(table, names[2], 1, NULL, 0, NULL) == 1);
    return idler;
}

static void send_to_idler(size_t len, uint64_t level) {
    static char bytes[1 << 20];
    struct iovec all = {bytes, len};
    struct fi_msg_tagged message = {.msg_iov = &all, .iov_count = 1, .addr = 2, .context = contexts};
    OK(fi_tsendmsg(ends[0], &message, level | FI_COMPLETION));
}

static void a_message_that_is_never_read_is_not_called_delivered(void) {
    static const uint64_t levels[] = {FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_DELIVERY_COMPLETE | FI_INJECT};
    struct idler idler = start_idler();
    struct fi_cq_tagged_entry entry;
    CHECK(write(idler.orders, "r", 1) == 1);
    send_to_idler(8, FI_DELIVERY_COMPLETE);
    success(0, contexts);
    CHECK(read(idler.answers, &entry, 1) == 1);
    CHECK(write(idler.orders, "s", 1) == 1);
    pid_t stopped = waitpid(-1, NULL, WUNTRACED);
    CHECK(stopped > 0);
    send_to_idler(8, FI_INJECT_COMPLETE);
    success(0, contexts);
    for (int at = 0; at < 3; at++) send_to_idler(8, levels[at]);
    CHECK(fi_cq_sread(queues[0], &entry, 1, NULL, 20) == -FI_EAGAIN);
    OK(kill(stopped, SIGKILL));
    for (int at = 0; at < 3; at++) failure(0, contexts, FI_ECONNRESET);
}

static void a_message_is_delivered_though_its_receiver_closes_at_once(void) {
    struct idler idler = start_idler();
    char done;
    CHECK(write(idler.orders, "R", 1) == 1);
    send_to_idler(1 << 20, FI_DELIVERY_COMPLETE);
    OK(fi_trecv(ends[0], NULL, 0, NULL, 2, 0, 0, contexts + 1));
    success(0, contexts);
    failure(0, contexts + 1, FI_ECONNRESET);
    CHECK(read(idler.answers, &done, 1) == 1);
}

static void first_accesses_need_no_call_by_their_target(void) {
    struct idler idler = start_idler();
    uint64_t operand = 2, old;
    OK(fi_fetch_atomic(ends[0], &operand, 1, NULL, &old, NULL, 2, 0, idler.key, FI_UINT64, FI_SUM, NULL));
    success(0, NULL);
    CHECK(old == 5);
    OK(fi_read(ends[1], &old, 8, NULL, 2, 0, idler.key, NULL));
    success(1, NULL);
    OK(fi_write(ends[1], &operand, 8, NULL, 2, 8, idler.key, NULL));
    success(1, NULL);
    CHECK(old == 7);
    send_to_idler(8, FI_DELIVERY_COMPLETE);
    success(0, contexts);
}

static atomic_int controllers = 2;

/* Each call here grows or changes a table that the data calls use. */
static void *control(void *unused) {
    enum { BATCH = 40 };
    for (int round = 0; round < 10; round++) {
        struct fid_cq *more[BATCH];
        struct fid_mr *regions[BATCH];
        fi_addr_t addresses[BATCH];
        for (int at = 0; at < BATCH; at++) {
            OK(fi_cq_open(domain, &(struct fi_cq_attr){0}, &more[at], NULL));
            OK(fi_mr_reg(domain, contexts, 4, FI_REMOTE_READ, 0, 0, 0, &regions[at], NULL));
            CHECK(fi_av_insert(table, names[1], 1, &addresses[at], 0, NULL) == 1);
        }
        struct fid_ep *end;
        OK(fi_endpoint(domain, info, &end, NULL));
        OK(fi_close(&end->fid));
        for (int at = 0; at < BATCH; at++) OK(fi_close(&more[at]->fid) | fi_close(&regions[at]->fid));
        OK(fi_av_remove(table, addresses, BATCH, 0));
    }
    controllers--;
    return unused;
}

static void control_calls_are_thread_safe_under_thread_domain(void) {
    pthread_t threads[2];
    threading = FI_THREAD_DOMAIN;
    open_all();
    for (int at = 0; at < 2; at++) OK(pthread_create(&threads[at], NULL, control, NULL));
    for (uint64_t out = 0, in; controllers != 0; out++) {
        OK(fi_trecv(ends[1], &in, 8, NULL, 0, 0, 0, NULL));
        OK(fi_tsend(ends[0], &out, 8, NULL, 1, 0, NULL));
        success(0, NULL), success(1, NULL);
        CHECK(in == out);
    }
    for (int at = 0; at < 2; at++) OK(pthread_join(threads[at], NULL));
}

/* An argument names one of the cases that need a domain of their own. */
int main(int count, char **words) {
    if (count > 1) {
        api_version = FI_VERSION(1, 20);
        if (strcmp(words[1], "unread") == 0) a_message_that_is_never_read_is_not_called_delivered();
        else if (strcmp(words[1], "closing") == 0) a_message_is_delivered_though_its_receiver_closes_at_once();
        else if (strcmp(words[1], "computing") == 0) first_accesses_need_no_call_by_their_target();
        else if (strcmp(words[1], "control") == 0) control_calls_are_thread_safe_under_thread_domain();
        else CHECK(!"a known case");
        return 0;
    }
    int pipe_ends[2];
    OK(pipe(pipe_ends));
    if (fork() == 0) child(pipe_ends[1]);
    close(pipe_ends[1]);
    open_all();
    refusals();
    failures_keep_their_place();
    a_shared_buffer_is_filled_before_a_later_receive();
    a_delivered_send_has_left();
    an_injected_send_has_left();
    an_atomic_read_writes_nothing();
    least_greatest_and_logical_atomics_keep_their_order();
    regions_are_guarded();
    a_death_is_an_error(pipe_ends[0]);
    struct fid *all[] = {&ends[0]->fid, &ends[1]->fid, &queues[0]->fid, &queues[1]->fid,
                         &writes->fid,  &table->fid,   &domain->fid,    &fabric->fid};
    for (size_t at = 0; at < sizeof all / sizeof *all; at++) OK(fi_close(all[at]));
    fi_freeinfo(info);
}
