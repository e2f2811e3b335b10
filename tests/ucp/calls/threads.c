/* Three threads on one worker. Any of them may run another's callbacks. */
#include "calls.h"
#include <pthread.h>

static struct inbox inboxes[3];

static void *converse(void *arg) {
    struct inbox *inbox = arg;
    unsigned id = (unsigned)(inbox - inboxes);
    for (int round = 0; round < 3; round++)
        for (size_t len = 1; len < 400000; len += len / 2 + 1) {
            void *send = send_active(id, 10 * id + side, 8, len, round == 1 ? UCP_AM_SEND_FLAG_RNDV : 0);
            exchange(peer, 100 * id, len);
            check_message(next_message(inbox), 10 * id + other, 8, len);
            OK(finish(send));
        }
    return NULL;
}

void threads(void) {
    pthread_t all[COUNT(inboxes)];
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    open_context(UCP_FEATURE_TAG | UCP_FEATURE_AM);
    start_with((ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCS_THREAD_MODE_MULTI});
    CHECK(ucp_worker_query(worker, &attr) == UCS_OK && attr.thread_mode == UCS_THREAD_MODE_MULTI);
    for (unsigned at = 0; at < COUNT(all); at++) open_inbox(&inboxes[at], at, 0);
    for (unsigned at = 0; at < COUNT(all); at++) CHECK(pthread_create(&all[at], NULL, converse, &inboxes[at]) == 0);
    for (unsigned at = 0; at < COUNT(all); at++) CHECK(pthread_join(all[at], NULL) == 0);
}
