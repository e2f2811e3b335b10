/* Sleeping until there is something to do. No wait has a timeout, so a lost wake-up is a hang. */
#include "calls.h"
#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <unistd.h>

static int descriptor, cookie;

static int is_armed(void) {
    ucs_status_t status = ucp_worker_arm(worker);
    CHECK(status == UCS_OK || status == UCS_ERR_BUSY);
    return status == UCS_OK;
}

static int is_readable(int timeout) { return poll(&(struct pollfd){descriptor, POLLIN, 0}, 1, timeout) == 1; }

static void in_poll(void) { CHECK(!is_armed() || is_readable(-1)); }

static void in_wait(void) { OK(ucp_worker_wait(worker)); }

static void in_epoll(void) {
    struct epoll_event event;
    CHECK(!is_armed() || (epoll_wait(descriptor, &event, 1, -1) == 1 && event.data.ptr == &cookie));
}

/* A wake-up may be spurious, but an idle worker must let its caller sleep in the end. */
static void settle(void) { UNTIL(ucp_worker_progress(worker) == 0 && is_armed() && !is_readable(0)); }

static ucs_status_t sleep_through(void *request, void (*sleep_once)(void)) {
    while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS)
        if (ucp_worker_progress(worker) == 0 && ucp_request_check_status(request) == UCS_INPROGRESS) sleep_once();
    return finish(request);
}

/* The pauses make it likely that the other end is asleep. Nothing depends on their length. */
static void messages(void (*sleep_once)(void)) {
    for (size_t len = 3; len <= LARGE; len *= 1024)
        for (int sender = 0; sender < 2; sender++) {
            unsigned char *in = blank(len);
            void *request = side == sender ? NULL : ucp_tag_recv_nbx(worker, in, len, 1, EXACT, plain());
            barrier();
            if (side == sender) usleep(2000), request = ucp_tag_send_sync_nbx(peer, pattern(side), len, 1, plain());
            OK(sleep_through(request, sleep_once));
            CHECK(side == sender || holds_only(in, other, len));
            free(in);
        }
}

static _Atomic int is_signalled;

static void *signal_later(void *unused) {
    usleep(2000);
    is_signalled = 1;
    OK(ucp_worker_signal(worker));
    return unused;
}

static void signals(void (*sleep_once)(void)) {
    pthread_t thread;
    barrier(), settle();
    is_signalled = 0;
    CHECK(pthread_create(&thread, NULL, signal_later, NULL) == 0);
    while (!is_signalled)
        if (ucp_worker_progress(worker) == 0 && !is_signalled) sleep_once();
    CHECK(pthread_join(thread, NULL) == 0);

    /* A signal that comes before the sleep is not lost, even to a call of progress. */
    settle();
    OK(ucp_worker_signal(worker));
    UNTIL(ucp_worker_progress(worker) == 0);
    sleep_once();
    barrier();
}

/* The message comes after the arming, and the receiver makes no call until the descriptor says so. */
static void descriptor_alone(void) {
    char token = 0;
    for (int sender = 0; sender < 2; sender++) {
        barrier();
        if (side == sender) {
            CHECK(read(channel, &token, 1) == 1);
            OK(finish(send_tag(peer, pattern(side), 8, 2)));
        } else {
            settle();
            CHECK(write(channel, &token, 1) == 1 && is_readable(-1));
            expect(2, other, 8);
        }
    }
}

void wakeup(void) {
    int unused;
    start(UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP);
    OK(ucp_worker_get_efd(worker, &descriptor));
    messages(in_poll), messages(in_wait), signals(in_poll), signals(in_wait), descriptor_alone();
    stop();

    CHECK((descriptor = epoll_create1(0)) >= 0);
    open_context(UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP);
    start_with((ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA,
                                     .event_fd = descriptor, .user_data = &cookie});
    CHECK(ucp_worker_get_efd(worker, &unused) != UCS_OK);
    messages(in_epoll), signals(in_epoll), descriptor_alone();
    stop();
    /* The descriptor is still the caller's. */
    CHECK(close(descriptor) == 0);
}
