/*
 * nearwire: messages between the processes of an HPC job.
 *
 * Written by cbindgen from src/capi; `make header` writes it again.
 *
 * - A call returns NW_OK or a code, and nw_last_error() then has the cause and the cure.
 * - A null or bad argument is NW_ERR_ARGUMENT. Any other pointer must be valid for the length
 *   given, and a handle must not be used once it is destroyed. Destroying NULL does nothing.
 * - A worker, with its requests, remotes and groups, is used by one thread at a time.
 * - `options` may be NULL, and zero is the default of every field. Set `size` with sizeof, so that
 *   the struct can grow.
 * - A callback must return: no exception or longjmp may leave it.
 */

#ifndef NEARWIRE_H
#define NEARWIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// As a timeout in nanoseconds, any negative number waits for ever, and 0 polls once.
#define NW_FOREVER -1

// The send ends only once a receive has matched it.
#define NW_SEND_SYNCHRONOUS 1

// What a call returns. Later releases may add codes.
typedef enum nw_error {
  // Success.
  NW_OK = 0,
  // An argument is null or bad, or the call cannot work as it was made.
  NW_ERR_ARGUMENT = 1,
  // What was waited for has not happened yet.
  NW_ERR_TIMEOUT = 2,
  // Nothing was sent, because the peer is behind.
  NW_ERR_WOULD_BLOCK = 3,
  // The operation was cancelled before anything matched it.
  NW_ERR_CANCELLED = 4,
  // The message was longer than the buffer, which holds its start. The status is filled in.
  NW_ERR_TRUNCATED = 5,
  // An endpoint has failed for good. The others are unharmed.
  NW_ERR_PEER = 6,
  // The peer has dropped an active message, for lack of a handler or of room.
  NW_ERR_UNHANDLED = 7,
  // The window has been destroyed.
  NW_ERR_STALE = 8,
  // The access goes past the end of the window, or its word is misaligned.
  NW_ERR_BOUNDS = 9,
  // A link failed under a put. Flush, and then repeat it.
  NW_ERR_INTERRUPTED = 10,
  // A setting is wrong, or names a CPU or node that cannot be used.
  NW_ERR_SETTING = 11,
  // The job cannot start.
  NW_ERR_JOB = 12,
  // This process is a fork of the one that made the context.
  NW_ERR_FORKED = 13,
  // The operating system refused something.
  NW_ERR_SYSTEM = 14,
  // A fault in nearwire. Destroy the worker.
  NW_ERR_INTERNAL = 15,
  // A signal or a waker has ended the wait. See `nw_set_interruptible`.
  NW_ERR_WOKEN = 16,
} nw_error;

// A client that waits for its answer, which frees this.
typedef struct nw_connection_request nw_connection_request;

// A process's settings, topology, RDMA devices and shared heap. Any thread may use it.
typedef struct nw_context nw_context;

// What `nw_reply` and `nw_keep` work on. It lasts until the handler returns.
typedef struct nw_delivery nw_delivery;

// Some workers in rank order, as one of them knows them. All make the same collective calls on
// it, in the same order. A call that is refused for a null or overlapping buffer has not been made.
typedef struct nw_group nw_group;

// A port at which clients ask to connect.
typedef struct nw_listener nw_listener;

// A payload that a handler has kept. It may go to any thread, and outlive its worker.
typedef struct nw_payload nw_payload;

// The caller's own memory, registered with the rails.
typedef struct nw_region nw_region;

// A peer's window, as one worker knows it.
typedef struct nw_remote nw_remote;

// Ends a worker's sleep. Any thread may use it, and it may outlive the worker.
typedef struct nw_waker nw_waker;

// Memory that peers may put to, get from and change atomically. Any thread may use it.
typedef struct nw_window nw_window;

// Sends and receives, inside the calls of one thread at a time.
typedef struct nw_worker nw_worker;

// A peer, as one worker knows it. It holds no resources, and can be compared with `==`.
typedef uint64_t nw_endpoint;

// An active message, lent to its handler. Later releases may add fields at the end.
typedef struct nw_message {
  // For `nw_reply` and `nw_keep`.
  const struct nw_delivery *delivery;
  // Who sent it.
  nw_endpoint source;
  // It may lie at any alignment.
  const void *header;
  // The header's length.
  size_t header_len;
  // Where it arrived, or where it was placed.
  const void *payload;
  // The payload's length.
  size_t payload_len;
} nw_message;

// Runs inside the calls that receive, wait or make progress. It may make any call that does not
// block, on its own worker too, and so may a placer. A wait needs a timeout of 0, and makes no progress.
typedef void (*nw_handler)(void *argument, const struct nw_message *message);

// Chooses where a payload of more than 8 KiB lands, or gives NULL to leave that to the library.
// The `len` bytes are in use until the message's handler runs, its source fails, or the worker is
// destroyed.
typedef void *(*nw_placer)(void *argument,
                           nw_endpoint source,
                           const void *header,
                           size_t header_len,
                           size_t len);

// Options of `nw_set_handler`.
typedef struct nw_handler_options {
  // `sizeof` this struct.
  size_t size;
  // It gets the handler's argument.
  nw_placer place;
} nw_handler_options;

// An operation that a worker has started. It is never 0. Its buffer is in use until `nw_wait` has
// given anything but NW_ERR_TIMEOUT, or the worker is destroyed.
typedef uint64_t nw_request;

// The type of a reduction's items: one of NW_TYPE_*.
typedef uint32_t nw_type;

// How two items are combined: one of NW_OP_*. Integers wrap around, and only they take the last three.
typedef uint32_t nw_op;

// Options of `nw_context_create` and `nw_job_join`.
typedef struct nw_context_options {
  // `sizeof` this struct.
  size_t size;
  // Strings such as "NEARWIRE_MOVERS=cma", ending in NULL. They override the environment.
  const char *const *settings;
} nw_context_options;

// Describes a message, or an access to a window.
typedef struct nw_status {
  // Who sent it, or the window's owner. It can be sent to.
  nw_endpoint source;
  // The whole tag.
  uint64_t tag;
  // The sender's immediate data, or a fetch's old value.
  uint64_t data;
  // Its whole length, even if it was truncated.
  size_t len;
  // The context in which it was sent.
  uint32_t context;
} nw_status;

// An atomic change to a word: one of NW_ATOMIC_*. The word must be aligned to its size.
typedef uint32_t nw_atomic_op;

// An atomic, and the word that it changes.
typedef struct nw_atomic {
  // Of the word in the window.
  size_t offset;
  // Of the word in bytes: 4 or 8.
  uint32_t width;
  // What to do.
  nw_atomic_op op;
  // What to do it with.
  uint64_t operand;
  // For NW_ATOMIC_COMPARE_SWAP.
  uint64_t expected;
} nw_atomic;

// Options of a put.
typedef struct nw_put_options {
  // `sizeof` this struct.
  size_t size;
  // If its `op` is not 0, an atomic of width 8 that follows. Whoever sees it sees the bytes.
  struct nw_atomic signal;
} nw_put_options;

// Options of a tagged send.
typedef struct nw_send_options {
  // `sizeof` this struct.
  size_t size;
  // It arrives in the status, and takes no part in matching.
  uint64_t data;
  // Only receives in the same context match, so libraries that share a worker can keep apart.
  uint32_t context;
  // NW_SEND_SYNCHRONOUS, or 0.
  uint32_t flags;
} nw_send_options;

// A message that `nw_probe` has set aside for one receive. It is never 0.
typedef uint64_t nw_claim;

// Options of a receive or a probe.
typedef struct nw_recv_options {
  // `sizeof` this struct.
  size_t size;
  // The bits of the tag that need not match.
  uint64_t ignore;
  // If not 0, receive this message, whatever the source, tag and context.
  nw_claim claim;
  // The context to receive in.
  uint32_t context;
  // Must be 0.
  uint32_t flags;
} nw_recv_options;

// Says whether a wait is over. It may call the waiting worker, but not destroy it.
typedef bool (*nw_condition)(void *argument);

// No endpoint. As a source, it accepts any.
#define NW_ANY_SOURCE 0

#define NW_TYPE_INT8 1

#define NW_TYPE_INT16 2

#define NW_TYPE_INT32 3

#define NW_TYPE_INT64 4

#define NW_TYPE_UINT8 5

#define NW_TYPE_UINT16 6

#define NW_TYPE_UINT32 7

#define NW_TYPE_UINT64 8

#define NW_TYPE_FLOAT 9

#define NW_TYPE_DOUBLE 10

#define NW_TYPE_FLOAT16 11

#define NW_TYPE_BFLOAT16 12

#define NW_OP_SUM 101

#define NW_OP_PRODUCT 102

#define NW_OP_MIN 103

#define NW_OP_MAX 104

#define NW_OP_AND 105

#define NW_OP_OR 106

#define NW_OP_XOR 107

// Adds, and wraps around.
#define NW_ATOMIC_ADD 1

// Bitwise and.
#define NW_ATOMIC_AND 2

// Bitwise or.
#define NW_ATOMIC_OR 3

// Bitwise exclusive or.
#define NW_ATOMIC_XOR 4

// Stores the operand.
#define NW_ATOMIC_SWAP 5

// Stores the operand if the word holds `expected`.
#define NW_ATOMIC_COMPARE_SWAP 6

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Has `handler` run for each active message to `id`, in the order that each peer sent them. NULL
// removes it, after which messages are dropped, and their senders' `nw_check` says so. Those that
// come before the first call for `id` are kept.
enum nw_error nw_set_handler(struct nw_worker *worker,
                             uint16_t id,
                             nw_handler handler,
                             void *argument,
                             const struct nw_handler_options *options);

// Sends a header of at most 8 KiB and a payload to the peer's handler `id`. It returns when
// `nw_send` would.
enum nw_error nw_send_active(struct nw_worker *worker,
                             nw_endpoint to,
                             uint16_t id,
                             const void *header,
                             size_t header_len,
                             const void *payload,
                             size_t payload_len);

// Starts an active message. The header is copied.
enum nw_error nw_start_send_active(struct nw_worker *worker,
                                   nw_endpoint to,
                                   uint16_t id,
                                   const void *header,
                                   size_t header_len,
                                   const void *payload,
                                   size_t payload_len,
                                   nw_request *request);

// Sends an active message to the source. It is copied, and never waits.
enum nw_error nw_reply(const struct nw_message *message,
                       uint16_t id,
                       const void *header,
                       size_t header_len,
                       const void *payload,
                       size_t payload_len);

// Takes the payload, for use after the handler has returned. One of more than 8 KiB is not copied.
// From now on, read it through `nw_payload_bytes`.
enum nw_error nw_keep(const struct nw_message *message, struct nw_payload **payload);

// Lends the payload's bytes, for as long as it lives.
enum nw_error nw_payload_bytes(const struct nw_payload *payload, const void **bytes, size_t *len);

// Frees a payload.
enum nw_error nw_payload_destroy(struct nw_payload *payload);

// Waits until every reply so far has been sent, or its peer is lost.
enum nw_error nw_flush_replies(struct nw_worker *worker);

// Returns once every rank has called it.
enum nw_error nw_barrier(struct nw_worker *worker, const struct nw_group *group);

// Copies the root's bytes to every other rank's.
enum nw_error nw_bcast(struct nw_worker *worker,
                       const struct nw_group *group,
                       size_t root,
                       void *bytes,
                       size_t len);

// Gives each rank its `len` bytes of the root's `input`, in rank order. For unequal blocks, the
// root has each rank's length in `lens`, and the others pass any pointer but NULL there.
enum nw_error nw_scatter(struct nw_worker *worker,
                         const struct nw_group *group,
                         size_t root,
                         const void *input,
                         const size_t *lens,
                         void *output,
                         size_t len);

// Puts each rank's `len` bytes in the root's `output`, in rank order. `lens` is as for a scatter.
enum nw_error nw_gather(struct nw_worker *worker,
                        const struct nw_group *group,
                        size_t root,
                        const void *input,
                        size_t len,
                        void *output,
                        const size_t *lens);

// Puts each rank's `len` bytes in every rank's `output`. `lens` is NULL, or has each rank's length.
enum nw_error nw_allgather(struct nw_worker *worker,
                           const struct nw_group *group,
                           const void *input,
                           size_t len,
                           void *output,
                           const size_t *lens);

// Makes block j of rank i's `input` block i of rank j's `output`. A block has `len` bytes.
enum nw_error nw_alltoall(struct nw_worker *worker,
                          const struct nw_group *group,
                          const void *input,
                          void *output,
                          size_t len);

// The same, with the length of the block for each rank, and of the block from each.
enum nw_error nw_alltoallv(struct nw_worker *worker,
                           const struct nw_group *group,
                           const void *input,
                           const size_t *input_lens,
                           void *output,
                           const size_t *output_lens);

// Combines all ranks' `count` items into the root's `output`. The others' is not looked at.
enum nw_error nw_reduce(struct nw_worker *worker,
                        const struct nw_group *group,
                        size_t root,
                        const void *input,
                        void *output,
                        size_t count,
                        nw_type item,
                        nw_op op);

// Combines all ranks' `count` items into every rank's `output`, which may be its `input`. All get
// the same bits, on every run.
enum nw_error nw_allreduce(struct nw_worker *worker,
                           const struct nw_group *group,
                           const void *input,
                           void *output,
                           size_t count,
                           nw_type item,
                           nw_op op);

// Combines all ranks' `input`, and gives each rank its `count` items of the result, in rank order.
// `counts` is NULL, or has each rank's count.
enum nw_error nw_reduce_scatter(struct nw_worker *worker,
                                const struct nw_group *group,
                                const void *input,
                                const size_t *counts,
                                void *output,
                                size_t count,
                                nw_type item,
                                nw_op op);

// The library's version, such as "0.1.0".
const char *nw_version(void);

// Makes a context. It installs no signal handler and hooks no allocator. A process has one service
// thread while it has a worker.
enum nw_error nw_context_create(const struct nw_context_options *options,
                                struct nw_context **context);

// Its workers and memory may outlive it.
enum nw_error nw_context_destroy(struct nw_context *context);

// The cause and cure of this thread's last error, or "". It is valid until the thread asks again.
const char *nw_last_error(void);

// Gives the group of all the job's ranks. Making a group sends nothing.
enum nw_error nw_job_world(struct nw_worker *worker, struct nw_group **group);

// Gives the group of the workers at `count` addresses, of which this worker is one.
enum nw_error nw_group_create(struct nw_worker *worker,
                              const void *const *addresses,
                              const size_t *lens,
                              size_t count,
                              struct nw_group **group);

// Gives the group of these ranks, numbered in the order given. Only they call this, and it works
// after a failure too.
enum nw_error nw_group_select(struct nw_worker *worker,
                              const struct nw_group *parent,
                              const size_t *ranks,
                              size_t count,
                              struct nw_group **group);

// Gives this worker's rank in the group, and the number of ranks. Either may be NULL.
enum nw_error nw_group_rank(const struct nw_group *group, size_t *rank, size_t *size);

// Frees a group, and tells nobody.
enum nw_error nw_group_destroy(struct nw_group *group);

// Joins the job of mpirun, mpiexec, srun or `nearwire run`, and gives its worker once all ranks
// have joined. With no launcher, it is a job of one.
enum nw_error nw_job_join(const struct nw_context_options *options, struct nw_worker **worker);

// Gives this process's rank, and the number of ranks. Either may be NULL.
enum nw_error nw_job_rank(struct nw_worker *worker, size_t *rank, size_t *size);

// Gives the endpoint of a rank.
enum nw_error nw_job_endpoint(struct nw_worker *worker, size_t rank, nw_endpoint *peer);

// Gives the rank behind an endpoint, such as a message's source.
enum nw_error nw_job_rank_of(struct nw_worker *worker, nw_endpoint peer, size_t *rank);

// Gives a handle to the job's context, for more workers. Destroy it like any other.
enum nw_error nw_job_context(struct nw_worker *worker, struct nw_context **context);

// Listens at a host and port, such as "0.0.0.0:7000" or "[::1]:0".
enum nw_error nw_listen(struct nw_worker *worker,
                        const char *host_port,
                        struct nw_listener **listener);

// Gives the listener's port, which the system has chosen if it was 0.
enum nw_error nw_listener_port(const struct nw_listener *listener, uint16_t *port);

// Closes the port, and rejects the clients that wait. The endpoints that it has made go on.
enum nw_error nw_listener_destroy(struct nw_listener *listener);

// Waits for the listener's next client. Answer it with `nw_accept` or `nw_reject`.
enum nw_error nw_incoming(struct nw_worker *worker,
                          const struct nw_listener *listener,
                          int64_t timeout_ns,
                          struct nw_connection_request **request);

// Lends the client's host and port as text, until it is answered.
enum nw_error nw_connection_request_peer(const struct nw_connection_request *request,
                                         const char **host_port);

// Lets the client in, on any worker of the process. One of the same user and host gets shared memory. Any other gets TCP, and only the bytes that
// are sent or exposed to it, unless it is `trusted` as a rank is.
enum nw_error nw_accept(struct nw_worker *worker,
                        struct nw_connection_request *request,
                        bool trusted,
                        nw_endpoint *peer);

// Turns the client down.
enum nw_error nw_reject(struct nw_connection_request *request);

// Gives a new endpoint to the worker that listens at a host and port, once the name has been looked up. Operations
// wait until the server has accepted, and fail if it rejects or cannot be reached.
enum nw_error nw_connect_to(struct nw_worker *worker,
                            const char *host_port,
                            nw_endpoint *peer);

// Waits until all that has been sent or put to the endpoint has been delivered, and then frees it. Its messages that
// nobody has received are discarded. Any later use of it gives NW_ERR_PEER.
enum nw_error nw_close(struct nw_worker *worker,
                       nw_endpoint peer);

// Starts to close the endpoint. A handler may do this.
enum nw_error nw_start_close(struct nw_worker *worker, nw_endpoint peer, nw_request *request);

// Closes the endpoint at once. Its unfinished operations fail, and what is on its way may be lost.
enum nw_error nw_abort(struct nw_worker *worker, nw_endpoint peer);

// Allocates zero bytes in the shared heap of the worker's context. A large message from them takes
// one plain copy, or over RDMA none. They are aligned to 64 bytes, and may outlive the worker.
enum nw_error nw_alloc(struct nw_worker *worker, size_t len, void **memory);

// Frees what `nw_alloc` gave, on any thread. NULL does nothing.
enum nw_error nw_free(void *memory);

// Registers memory with the rails once, instead of for each large message. It must stay mapped
// until the region is destroyed, and overlap no other region, nor the shared heap.
enum nw_error nw_region_create(struct nw_worker *worker,
                               void *memory,
                               size_t len,
                               struct nw_region **region);

// Ends the registration.
enum nw_error nw_region_destroy(struct nw_region *region);

// Waits for the operation, frees its request and gives its outcome. After NW_ERR_TIMEOUT it goes
// on. In a handler, the timeout counts as 0. `status` may be NULL.
enum nw_error nw_wait(struct nw_worker *worker,
                      nw_request request,
                      int64_t timeout_ns,
                      struct nw_status *status);

// Cancels the operation, unless it has been matched or has begun to move. Either way, wait for it.
enum nw_error nw_cancel(struct nw_worker *worker, nw_request request);

// Has `nw_next_done` give `token` once the operation is over. It must then still be waited for.
enum nw_error nw_watch(struct nw_worker *worker, nw_request request, uint64_t token);

// Waits for any watched operation to be over, and gives the token of the first.
enum nw_error nw_next_done(struct nw_worker *worker, int64_t timeout_ns, uint64_t *token);

// Copies bytes into the window, and returns once they may be reused. `nw_flush` waits for them to
// arrive.
enum nw_error nw_put(struct nw_worker *worker,
                     const struct nw_remote *remote,
                     size_t offset,
                     const void *bytes,
                     size_t len,
                     const struct nw_put_options *options);

// Starts a put.
enum nw_error nw_start_put(struct nw_worker *worker,
                           const struct nw_remote *remote,
                           size_t offset,
                           const void *bytes,
                           size_t len,
                           const struct nw_put_options *options,
                           nw_request *request);

// Fills the buffer from the window.
enum nw_error nw_get(struct nw_worker *worker,
                     const struct nw_remote *remote,
                     size_t offset,
                     void *buffer,
                     size_t len);

// Starts a get.
enum nw_error nw_start_get(struct nw_worker *worker,
                           const struct nw_remote *remote,
                           size_t offset,
                           void *buffer,
                           size_t len,
                           nw_request *request);

// Changes a word atomically, and gives its old value. If `old` is NULL it does not wait for that.
enum nw_error nw_fetch(struct nw_worker *worker,
                       const struct nw_remote *remote,
                       struct nw_atomic atomic,
                       uint64_t *old);

// Starts a fetch. The old value is the `data` of its status.
enum nw_error nw_start_fetch(struct nw_worker *worker,
                             const struct nw_remote *remote,
                             struct nw_atomic atomic,
                             nw_request *request);

// Changes a word of one's own window, atomically with respect to peers. `old` may be NULL.
enum nw_error nw_window_fetch(const struct nw_window *window,
                              struct nw_atomic atomic,
                              uint64_t *old);

// Makes the accesses to the peer's windows so far take effect before later ones. It does not wait.
enum nw_error nw_fence(struct nw_worker *worker, nw_endpoint peer);

// Waits until the accesses to the peer's windows have taken effect, or with NW_ANY_SOURCE, to all
// peers'. It reports a put or atomic that failed after its own call had returned.
enum nw_error nw_flush(struct nw_worker *worker, nw_endpoint peer);

// Starts a flush of one peer.
enum nw_error nw_start_flush(struct nw_worker *worker, nw_endpoint peer, nw_request *request);

// Starts `nw_barrier`. A started collective goes on in any call that makes progress, and in the service thread
// while there is none. A group's collectives run one after the other, and those of different groups at once. Lists
// of lengths are copied, and the group may be destroyed meanwhile. `nw_cancel` ends the group, as a failure would.
enum nw_error nw_start_barrier(struct nw_worker *worker,
                               const struct nw_group *group,
                               nw_request *request);

// Starts `nw_bcast`.
enum nw_error nw_start_bcast(struct nw_worker *worker,
                             const struct nw_group *group,
                             size_t root,
                             void *bytes,
                             size_t len,
                             nw_request *request);

// Starts `nw_scatter`.
enum nw_error nw_start_scatter(struct nw_worker *worker,
                               const struct nw_group *group,
                               size_t root,
                               const void *input,
                               const size_t *lens,
                               void *output,
                               size_t len,
                               nw_request *request);

// Starts `nw_gather`.
enum nw_error nw_start_gather(struct nw_worker *worker,
                              const struct nw_group *group,
                              size_t root,
                              const void *input,
                              size_t len,
                              void *output,
                              const size_t *lens,
                              nw_request *request);

// Starts `nw_allgather`.
enum nw_error nw_start_allgather(struct nw_worker *worker,
                                 const struct nw_group *group,
                                 const void *input,
                                 size_t len,
                                 void *output,
                                 const size_t *lens,
                                 nw_request *request);

// Starts `nw_alltoall`.
enum nw_error nw_start_alltoall(struct nw_worker *worker,
                                const struct nw_group *group,
                                const void *input,
                                void *output,
                                size_t len,
                                nw_request *request);

// Starts `nw_alltoallv`.
enum nw_error nw_start_alltoallv(struct nw_worker *worker,
                                 const struct nw_group *group,
                                 const void *input,
                                 const size_t *input_lens,
                                 void *output,
                                 const size_t *output_lens,
                                 nw_request *request);

// Starts `nw_reduce`.
enum nw_error nw_start_reduce(struct nw_worker *worker,
                              const struct nw_group *group,
                              size_t root,
                              const void *input,
                              void *output,
                              size_t count,
                              nw_type item,
                              nw_op op,
                              nw_request *request);

// Starts `nw_allreduce`.
enum nw_error nw_start_allreduce(struct nw_worker *worker,
                                 const struct nw_group *group,
                                 const void *input,
                                 void *output,
                                 size_t count,
                                 nw_type item,
                                 nw_op op,
                                 nw_request *request);

// Starts `nw_reduce_scatter`.
enum nw_error nw_start_reduce_scatter(struct nw_worker *worker,
                                      const struct nw_group *group,
                                      const void *input,
                                      const size_t *counts,
                                      void *output,
                                      size_t count,
                                      nw_type item,
                                      nw_op op,
                                      nw_request *request);

// Sends a message, and returns once the bytes may be reused. One of more than 8 KiB may wait until
// it is received, so two peers must not both send one first.
enum nw_error nw_send(struct nw_worker *worker,
                      nw_endpoint to,
                      uint64_t tag,
                      const void *bytes,
                      size_t len,
                      const struct nw_send_options *options);

// Sends without waiting, or gives NW_ERR_WOULD_BLOCK. Either way the bytes may be reused at once.
enum nw_error nw_try_send(struct nw_worker *worker,
                          nw_endpoint to,
                          uint64_t tag,
                          const void *bytes,
                          size_t len,
                          const struct nw_send_options *options);

// Starts a send.
enum nw_error nw_start_send(struct nw_worker *worker,
                            nw_endpoint to,
                            uint64_t tag,
                            const void *bytes,
                            size_t len,
                            const struct nw_send_options *options,
                            nw_request *request);

// Receives the next matching message. One sender's messages match in the order sent, and receives
// in the order posted. `status` may be NULL.
enum nw_error nw_recv(struct nw_worker *worker,
                      nw_endpoint from,
                      uint64_t tag,
                      void *buffer,
                      size_t capacity,
                      const struct nw_recv_options *options,
                      struct nw_status *status);

// Starts a receive.
enum nw_error nw_start_recv(struct nw_worker *worker,
                            nw_endpoint from,
                            uint64_t tag,
                            void *buffer,
                            size_t capacity,
                            const struct nw_recv_options *options,
                            nw_request *request);

// Waits for a message that such a receive would get, and describes it. With `claim`, which like
// `status` may be NULL, only a receive that names the claim can then match it.
enum nw_error nw_probe(struct nw_worker *worker,
                       nw_endpoint from,
                       uint64_t tag,
                       const struct nw_recv_options *options,
                       int64_t timeout_ns,
                       struct nw_status *status,
                       nw_claim *claim);

// Makes progress until `done` says true. It sleeps while the worker has no news, so `done` should
// look only at what handlers have done, and at what is followed by `nw_wake`.
enum nw_error nw_wait_until(struct nw_worker *worker,
                            nw_condition done,
                            void *argument,
                            int64_t timeout_ns);

// Gives a descriptor for the host's own epoll or poll. Neither read it nor close it.
enum nw_error nw_event_fd(struct nw_worker *worker, int *fd);

// Says whether the caller may sleep on the descriptor, which then becomes readable when the worker
// needs a call. If not, make progress and look again. Any call on the worker ends the arming.
enum nw_error nw_arm(struct nw_worker *worker, bool *armed);

// Has a signal or `nw_wake` end any blocking call, with NW_ERR_WOKEN. A signal does so if its handler runs on this
// thread while that sleeps. A call that waits for requests leaves them as they are. One that has its own operation
// cancels that, and goes on if it is too late; a second interruption then aborts its endpoint.
enum nw_error nw_set_interruptible(struct nw_worker *worker,
                                   bool on);

// Makes a waker for the worker.
enum nw_error nw_waker_create(struct nw_worker *worker, struct nw_waker **waker);

// Ends the worker's sleep in `nw_wait_until` or on its descriptor, or else its next one. A signal's handler may call it.
enum nw_error nw_wake(const struct nw_waker *waker);

// Frees a waker.
enum nw_error nw_waker_destroy(struct nw_waker *waker);

// Makes a window of `len` zero bytes, which local peers map and reach with plain loads and stores.
enum nw_error nw_window_create(struct nw_worker *worker, size_t len, struct nw_window **window);

// Makes a window of the caller's memory, which must outlive it. This worker or the service thread
// serves its atomics, unless the memory is from `nw_alloc`, and its puts and gets without CMA or an HCA.
enum nw_error nw_window_expose(struct nw_worker *worker,
                               void *memory,
                               size_t len,
                               struct nw_window **window);

// Once this has returned, no peer touches the memory, and the key is stale.
enum nw_error nw_window_destroy(struct nw_window *window);

// Gives the window's memory. `len` may be NULL.
enum nw_error nw_window_bytes(const struct nw_window *window, void **memory, size_t *len);

// Lends the bytes that a peer needs for `nw_remote_create`, for as long as the window lives.
enum nw_error nw_window_key(const struct nw_window *window, const void **key, size_t *len);

// The same for a listener's client, and `nw_remote_create_at`. This key lets nobody connect to the worker.
enum nw_error nw_window_client_key(const struct nw_window *window,
                                   const void **key,
                                   size_t *len);

// Waits until the 64-bit word at `offset` is at least `least`. The bytes of the put that signalled
// are then in place. It fails if `from` is lost. `value` may be NULL.
enum nw_error nw_wait_signal(struct nw_worker *worker,
                             const struct nw_window *window,
                             size_t offset,
                             uint64_t least,
                             nw_endpoint from,
                             int64_t timeout_ns,
                             uint64_t *value);

// Attaches to the window that `key` names, at once.
enum nw_error nw_remote_create(struct nw_worker *worker,
                               const void *key,
                               size_t len,
                               struct nw_remote **remote);

// The same through an endpoint to the window's owner, such as one from `nw_connect_to`.
enum nw_error nw_remote_create_at(struct nw_worker *worker,
                                  nw_endpoint owner,
                                  const void *key,
                                  size_t len,
                                  struct nw_remote **remote);

// Gives the window's owner and its length. Either may be NULL.
enum nw_error nw_remote_describe(const struct nw_remote *remote, nw_endpoint *owner, size_t *len);

// Accesses that have been started go on.
enum nw_error nw_remote_destroy(struct nw_remote *remote);

// Makes a worker. Pin the thread first: its place decides where its rings go.
enum nw_error nw_worker_create(const struct nw_context *context, struct nw_worker **worker);

// Fails its unfinished operations, and frees its requests. A job's worker leaves the job.
// Do this before the process exits, or peers take it for dead.
enum nw_error nw_worker_destroy(struct nw_worker *worker);

// Lends the bytes that a peer needs for `nw_connect`, for as long as the worker lives.
enum nw_error nw_worker_address(const struct nw_worker *worker, const void **address, size_t *len);

// Gives the endpoint of the worker at `address`, at once. The first use opens the link, and only
// one side needs to connect.
enum nw_error nw_connect(struct nw_worker *worker,
                         const void *address,
                         size_t len,
                         nw_endpoint *peer);

// Makes progress, and gives the endpoint's failure if it has failed, or NW_ERR_UNHANDLED.
enum nw_error nw_check(struct nw_worker *worker, nw_endpoint peer);

// Does a bounded amount of work without blocking. `busy`, if not NULL, says whether there was any.
enum nw_error nw_progress(struct nw_worker *worker, bool *busy);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* NEARWIRE_H */
