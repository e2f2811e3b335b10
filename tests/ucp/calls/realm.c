/* The calls of Legion's Realm. One thread submits to a MULTI send worker while another polls it and the receive
 * workers. Endpoints go one way, and every request lies in the caller's memory, which its callback gives back. */
#include "calls.h"
#include <poll.h>
#include <pthread.h>
#include <sched.h>

enum { RECEIVERS = 2, MESSAGES = 240, SLOT = 70000, ALIGNMENT = 8 };
enum kind { FAST, EAGER, RENDEZVOUS, PUT, KINDS };

/* A message's number decides its route, its kind, its length and its bytes. */
static size_t route(size_t number) { return number % RECEIVERS; }
static enum kind kind(size_t number) { return (enum kind)(number / RECEIVERS % KINDS); }
static size_t length(size_t number) {
    static const size_t lens[] = {1, 64, 2000, 8192, SLOT};
    return lens[number % COUNT(lens)];
}

static struct receiver {
    ucp_worker_h worker;
    ucp_ep_h ep;
    struct region region;
    int descriptor, is_armed;
    size_t kept_count;
    struct { void *data; size_t number; } kept[MESSAGES];
} receivers[RECEIVERS];
static size_t request_size, delivered;
static _Atomic size_t outstanding, submitted;

static size_t slot(size_t number) { return number / RECEIVERS * SLOT; }

static ucp_request_param_t new_request(size_t number, uint32_t mask) {
    ucp_request_param_t param =
        fields(UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_MEMORY_TYPE | mask);
    param.request = blank(request_size + sizeof number) + request_size, param.memory_type = UCS_MEMORY_TYPE_HOST;
    memcpy(param.request, &number, sizeof number);
    outstanding++;
    return param;
}

/* The library must not touch a request after its callback has begun. */
static size_t end_request(void *request, ucs_status_t status) {
    size_t number;
    unsigned char *memory = (unsigned char *)request - request_size;
    OK(status);
    memcpy(&number, request, sizeof number);
    erase(memory, request_size + sizeof number), free(memory);
    outstanding--;
    return number;
}

static void on_sent(void *request, ucs_status_t status, void *user_data) {
    CHECK(user_data == request);
    end_request(request, status);
}

static ucp_request_param_t new_send(size_t number, uint32_t flags, ucp_send_nbx_callback_t callback) {
    ucp_request_param_t param = new_request(number, UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS);
    param.cb.send = callback, param.user_data = param.request, param.flags = flags;
    return param;
}

static void track(const void *result, const ucp_request_param_t *param) {
    CHECK(!result || result == param->request);
    if (!result) param->cb.send(param->request, UCS_OK, param->user_data);
}

static void send_message(size_t number, size_t len, uint32_t flags) {
    size_t header = number;
    ucp_request_param_t param = new_send(number, flags | UCP_AM_SEND_FLAG_COPY_HEADER, on_sent);
    track(ucp_am_send_nbx(receivers[route(number)].ep, 1, &header, sizeof header, pattern(side + number), len, &param),
          &param);
    erase(&header, sizeof header);
}

/* A message that is refused here must not be delivered as well. */
static int is_sent_at_once(size_t number) {
    ucp_request_param_t param = flagged(UCP_AM_SEND_FLAG_COPY_HEADER);
    param.op_attr_mask |= UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    param.memory_type = UCS_MEMORY_TYPE_HOST;
    void *result = ucp_am_send_nbx(receivers[route(number)].ep, 1, &number, sizeof number, pattern(side + number),
                                   length(number), &param);
    CHECK(!result || UCS_PTR_STATUS(result) == UCS_ERR_NO_RESOURCE);
    return !result;
}

static void on_flushed(void *request, ucs_status_t status, void *user_data) {
    size_t number;
    memcpy(&number, request, sizeof number);
    send_message(number, 0, UCP_AM_SEND_FLAG_EAGER);
    on_sent(request, status, user_data);
}

static void put_and_flush(size_t number) {
    const struct receiver *to = &receivers[route(number)];
    ucp_request_param_t param = new_send(number, 0, on_sent);
    track(ucp_put_nbx(to->ep, pattern(side + number), length(number), to->region.remote + slot(number), to->region.rkey,
                      &param), &param);
    param = new_send(number, 0, on_flushed);
    track(ucp_ep_flush_nbx(to->ep, &param), &param);
}

static void *submit(void *unused) {
    for (size_t number = 0; number < MESSAGES; number++, submitted++) {
        if (kind(number) == FAST && !is_sent_at_once(number)) send_message(number, length(number), 0);
        if (kind(number) == EAGER) send_message(number, length(number), UCP_AM_SEND_FLAG_EAGER);
        if (kind(number) == RENDEZVOUS) send_message(number, length(number), UCP_AM_SEND_FLAG_RNDV);
        if (kind(number) == PUT) put_and_flush(number);
    }
    return unused;
}

static void deliver(size_t number, const void *bytes) {
    static char seen[MESSAGES];
    CHECK(!seen[number] && holds(bytes, other + number, length(number)));
    seen[number] = 1, delivered++;
}

static void on_data(void *request, ucs_status_t status, size_t len, void *unused) {
    size_t number = end_request(request, status);
    (void)unused, CHECK(len == length(number));
    deliver(number, receivers[route(number)].region.bytes + slot(number));
}

static ucs_status_t on_message(void *arg, const void *header, size_t header_len, void *data, size_t len,
                               const ucp_am_recv_param_t *arrival) {
    struct receiver *receiver = arg;
    size_t number, got = 0;
    CHECK(header_len == sizeof number);
    memcpy(&number, header, sizeof number);
    CHECK(number < MESSAGES && receiver == &receivers[route(number)]);
    CHECK(len == (kind(number) == PUT ? 0 : length(number)));
    unsigned char *place = receiver->region.bytes + slot(number);
    if (kind(number) == PUT) return deliver(number, place), UCS_OK;
    if (arrival->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        ucp_request_param_t param = new_request(number, UCP_OP_ATTR_FIELD_RECV_INFO);
        param.cb.recv_am = on_data, param.recv_info.length = &got;
        void *result = ucp_am_recv_data_nbx(receiver->worker, data, place, len, &param);
        CHECK(kind(number) != EAGER && (!result || result == param.request));
        if (!result) on_data(param.request, UCS_OK, got, NULL);
        /* Realm returns this for a receive that has started, and never releases the descriptor. */
        return result ? UCS_INPROGRESS : UCS_OK;
    }
    CHECK(kind(number) != RENDEZVOUS);
    if (!(arrival->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA)) return deliver(number, data), UCS_OK;
    CHECK((uintptr_t)data % ALIGNMENT == 0);
    receiver->kept[receiver->kept_count].data = data, receiver->kept[receiver->kept_count++].number = number;
    return UCS_INPROGRESS;
}

/* An armed worker gets no progress until its descriptor is readable. */
static void serve(struct receiver *receiver) {
    while (receiver->kept_count > 0) {
        size_t at = --receiver->kept_count;
        deliver(receiver->kept[at].number, receiver->kept[at].data);
        ucp_am_data_release(receiver->worker, receiver->kept[at].data);
    }
    if (receiver->is_armed && poll(&(struct pollfd){receiver->descriptor, POLLIN, 0}, 1, 0) == 0) return;
    ucs_status_t status = ucp_worker_progress(receiver->worker) ? UCS_ERR_BUSY : ucp_worker_arm(receiver->worker);
    CHECK(status == UCS_OK || status == UCS_ERR_BUSY);
    receiver->is_armed = status == UCS_OK;
}

static void configure(void) {
    static const char *const settings[][2] = {
        {"NET_DEVICES", "all"}, {"TLS", "sm,self"}, {"IB_SEG_SIZE", "8192"}, {"ZCOPY_THRESH", "2048"}};
    ucp_config_t *config;
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS,
        .features = UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP,
        .mt_workers_shared = 1, .estimated_num_eps = 2};
    OK(ucp_config_read(NULL, NULL, &config));
    for (size_t at = 0; at < COUNT(settings); at++) OK(ucp_config_modify(config, settings[at][0], settings[at][1]));
    OK(ucp_init(&params, config, &context));
    ucp_config_release(config);
    OK(ucp_context_query(context, &attr));
    request_size = attr.request_size;
}

void realm(void) {
    pthread_t submitter;
    ucp_worker_params_t params = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT,
        .thread_mode = UCS_THREAD_MODE_MULTI, .am_alignment = ALIGNMENT};
    unsigned char *heap = blank(slot(MESSAGES));
    configure();
    worker = open_worker(params);
    params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    for (struct receiver *receiver = receivers; receiver < receivers + RECEIVERS; receiver++) {
        receiver->worker = open_worker(params);
        OK(ucp_worker_get_efd(receiver->worker, &receiver->descriptor));
        set_handler(receiver->worker, 1, 0, on_message, receiver);
        receiver->ep = connect_workers(worker, receiver->worker, (ucp_ep_params_t){0});
        receiver->region = receiver == receivers ? map(NULL, slot(MESSAGES), UCP_MEM_MAP_ALLOCATE)
                                                 : map(heap, slot(MESSAGES), 0);
        share(&receiver->region, receiver->ep);
        /* Realm has 384 bytes for a key and 13 of its own. */
        CHECK(receiver->region.key_len <= 384 - 13);
    }
    CHECK(pthread_create(&submitter, NULL, submit, NULL) == 0);
    while (submitted < MESSAGES || outstanding > 0 || delivered < MESSAGES) {
        for (size_t at = 0; at < RECEIVERS; at++) serve(&receivers[at]);
        if (ucp_worker_progress(worker) == 0) sched_yield();
    }
    CHECK(pthread_join(submitter, NULL) == 0);
    for (size_t at = 0; at < RECEIVERS; at++)
        unmap(&receivers[at].region), OK(finish(ucp_ep_close_nbx(receivers[at].ep, plain())));
    CHECK(delivered == MESSAGES && receivers[0].kept_count + receivers[1].kept_count == 0);
    free(heap);
}
