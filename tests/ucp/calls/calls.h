/* What the parts share. Both sides run the same code, and so each is a sender and a receiver at once. */
#pragma once
#include <stdlib.h>
#include <string.h>

/* UCX's header does not pass -Wextra unless it is in a system directory. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wsign-compare"
#include <ucp/api/ucp.h>
#pragma GCC diagnostic pop

#define MIB ((size_t)1 << 20)
#define LARGE (3 * MIB)
#define SPARE 16
#define EXACT (~(ucp_tag_t)0)
#define BYTES ucp_dt_make_contig(1)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == UCS_OK)
#define UNTIL(condition) while (!(condition)) progress()
#define FOR_SIZES(len) for (size_t len = 0; len <= LARGE; len = next_size(len))

/* main.c */
extern int side, other, channel;
_Noreturn void fail(const char *file, int line, const char *condition);

/* bytes.c */
void make_patterns(void);
size_t next_size(size_t len);
const unsigned char *pattern(size_t seed);
unsigned char *blank(size_t len);
unsigned char *filled(size_t seed, size_t len);
void erase(void *bytes, size_t len);
int is_blank(const unsigned char *bytes, size_t len);
int holds(const void *bytes, size_t seed, size_t len);
int holds_only(const unsigned char *bytes, size_t seed, size_t len);

/* pair.c */
extern ucp_context_h context;
extern ucp_worker_h worker;
extern ucp_ep_h peer;
void progress(void);
const void *swap(const void *bytes, size_t len);
void barrier(void);
void open_context(uint64_t features);
ucp_worker_h open_worker(ucp_worker_params_t params);
ucp_ep_h connect_workers(ucp_worker_h from, ucp_worker_h to, ucp_ep_params_t params);
ucp_ep_h connect_self(void);
void start_with(ucp_worker_params_t params);
void start(uint64_t features);
void stop(void);
void stop_alone(void);

/* operations.c */
struct op {
    void *request;
    _Atomic int calls;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
};
ucp_request_param_t fields(uint32_t mask);
ucp_request_param_t typed(ucp_datatype_t type);
ucp_request_param_t flagged(uint32_t flags);
ucp_request_param_t reporting(struct op *op, uint32_t mask);
const ucp_request_param_t *plain(void);
void on_length(void *request, ucs_status_t status, size_t len, void *op);
void on_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *op);
void ignore(void *request, ucs_status_t status);
ucs_status_t finish(void *request);
ucs_status_t await(struct op *op);
void *send_tag(ucp_ep_h ep, const void *bytes, size_t len, ucp_tag_t tag);
void receive_typed(struct op *op, void *buffer, size_t count, ucp_datatype_t type, ucp_tag_t tag, ucp_tag_t mask);
void receive(struct op *op, void *bytes, size_t len, ucp_tag_t tag);
void expect(ucp_tag_t tag, size_t seed, size_t len);
void await_arrival(ucp_tag_t tag);
void exchange(ucp_ep_h ep, ucp_tag_t tag, size_t len);
size_t read_stream(ucp_ep_h ep, void *buffer, size_t count, ucp_datatype_t type, uint32_t flags);

/* inbox.c */
struct message {
    unsigned char *header, *bytes;
    size_t header_len, len;
    void *data;
    ucp_am_recv_param_t param;
    struct op op;
};
struct inbox {
    enum { RECEIVE, KEEP, DROP, REFUSE } policy;
    _Atomic size_t arrived, taken;
    struct message messages[512];
};
void set_handler(ucp_worker_h on, unsigned id, uint32_t flags, ucp_am_recv_callback_t handler, void *arg);
void open_inbox(struct inbox *inbox, unsigned id, uint32_t flags);
void receive_data(struct message *message, void *into);
struct message *next_message(struct inbox *inbox);
void check_message(struct message *message, size_t seed, size_t header_len, size_t len);
void *send_active(unsigned id, size_t seed, size_t header_len, size_t len, uint32_t flags);

/* regions.c */
struct region {
    ucp_mem_h memh;
    ucs_memory_type_t type;
    unsigned char *bytes;
    size_t len, key_len;
    uint64_t remote;
    ucp_rkey_h rkey;
};
struct region map(void *address, size_t len, unsigned flags);
void share(struct region *region, ucp_ep_h ep);
void unmap(struct region *region);
void flush(ucp_ep_h ep);

/* The parts. */
void tags(void), requests(void), datatypes(void), active(void), streams(void), rma(void), atomics(void), wakeup(void);
void threads(void), closing(void), realm(void), death(void), force(void), ordering(void), listeners(void);
void flushes(void), foreign(void), gpu(void), gpu_faults(void);
