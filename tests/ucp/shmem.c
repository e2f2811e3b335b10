/* An ordinary OpenSHMEM program that checks what a transport could get wrong. It knows nothing of nearwire.
 * PE 0 prints `@shmem` once every PE has passed. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LARGE ((1 << 20) + 3)
#define ROUNDS 50
#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

/* The same checks run on one of these in the symmetric heap, and on one in static data. */
struct symmetric {
    long flag, counter, winner, wins, swapped, lock, guarded, mine, sum;
    unsigned long bits;
    int narrow;
    unsigned char bytes[LARGE + 1];
};

static int pe, pes, next, previous;

static void fail(int line, const char *condition) {
    fprintf(stderr, "PE %d, line %d: %s\n", pe, line, condition);
    shmem_global_exit(1);
    abort();
}

static unsigned char byte(int seed, int at) { return (unsigned char)(seed * 31 + at + at / 251); }

static void fill(unsigned char *bytes, int seed, int len) {
    for (int at = 0; at < len; at++) bytes[at] = byte(seed, at);
}

static int holds(const unsigned char *bytes, int seed, int len) {
    for (int at = 0; at < len; at++)
        if (bytes[at] != byte(seed, at)) return 0;
    return 1;
}

static void transfers(struct symmetric *shared) {
    static const int lens[] = {1, 8, 100, 8193, LARGE};
    static unsigned char out[LARGE], in[LARGE];
    for (int round = 0; round < 2 * (int)(sizeof lens / sizeof *lens); round++) {
        int len = lens[round / 2], is_blocking = round % 2;
        fill(out, pe + round, len), fill(in, -1, len), fill(shared->bytes, -1, len + 1);
        shmem_barrier_all();
        if (is_blocking) shmem_putmem(shared->bytes, out, (size_t)len, next), fill(out, -2, len), shmem_fence();
        else shmem_putmem_nbi(shared->bytes, out, (size_t)len, next), shmem_quiet();
        shmem_long_p(&shared->flag, round + 1, next);
        shmem_long_wait_until(&shared->flag, SHMEM_CMP_EQ, round + 1);
        CHECK(holds(shared->bytes, previous + round, len) && shared->bytes[len] == byte(-1, len));
        shmem_barrier_all();
        if (is_blocking) shmem_getmem(in, shared->bytes, (size_t)len, next);
        else shmem_getmem_nbi(in, shared->bytes, (size_t)len, next), shmem_quiet();
        CHECK(holds(in, pe + round, len));
        shmem_barrier_all();
    }
}

static void pointers(struct symmetric *shared) {
    fill(shared->bytes, pe, LARGE);
    shmem_barrier_all();
    for (int owner = 0; owner < pes; owner++) {
        const unsigned char *theirs = shmem_ptr(shared->bytes, owner);
        CHECK(!theirs || holds(theirs, owner, LARGE));
    }
}

static void atomics(struct symmetric *shared) {
    for (long round = 0, last = -1; round < ROUNDS; round++) {
        long old = shmem_long_atomic_fetch_add(&shared->counter, 1, 0);
        CHECK(old > last);
        last = old;
        shmem_int_atomic_add(&shared->narrow, 2, 0);
    }
    /* PE 0 watches its own memory while the others are still adding to it. */
    if (pe == 0) shmem_long_wait_until(&shared->counter, SHMEM_CMP_EQ, (long)ROUNDS * pes);
    if (shmem_long_atomic_compare_swap(&shared->winner, 0, pe + 1, 0) == 0) shmem_long_atomic_inc(&shared->wins, 0);
    shmem_ulong_atomic_xor(&shared->bits, 1ul << pe % 64, 0);
    CHECK(shmem_long_atomic_swap(&shared->swapped, pe + 1, next) == 0);
    shmem_barrier_all();
    unsigned long bits = 0;
    for (int at = 0; at < pes; at++) bits ^= 1ul << at % 64;
    CHECK(shared->swapped == previous + 1 && shmem_int_atomic_fetch(&shared->narrow, 0) == 2 * ROUNDS * pes);
    CHECK(shmem_long_g(&shared->wins, 0) == 1 && shmem_ulong_atomic_fetch(&shared->bits, 0) == bits);
}

/* The lock is always in the heap. Open MPI picks a lock's home from its address, which for static data differs
 * from one PE to the next. */
static void locks(struct symmetric *shared, long *lock) {
    for (int round = 0; round < 3; round++) {
        shmem_set_lock(lock);
        shmem_long_p(&shared->guarded, shmem_long_g(&shared->guarded, 0) + 1, 0);
        shmem_quiet();
        shmem_clear_lock(lock);
    }
    shmem_barrier_all();
    CHECK(shmem_long_g(&shared->guarded, 0) == 3 * pes);
}

static void reduction(struct symmetric *shared) {
    static long work[SHMEM_REDUCE_MIN_WRKDATA_SIZE + 1], sync[SHMEM_REDUCE_SYNC_SIZE];
    for (int at = 0; at < SHMEM_REDUCE_SYNC_SIZE; at++) sync[at] = SHMEM_SYNC_VALUE;
    shared->mine = pe + 1;
    shmem_barrier_all();
    shmem_long_sum_to_all(&shared->sum, &shared->mine, 1, 0, 0, pes, work, sync);
    CHECK(shared->sum == (long)pes * (pes + 1) / 2);
}

int main(void) {
    static struct symmetric in_data;
    shmem_init();
    pe = shmem_my_pe(), pes = shmem_n_pes(), next = (pe + 1) % pes, previous = (pe + pes - 1) % pes;
    struct symmetric *in_heap = shmem_calloc(1, sizeof *in_heap), *both[] = {in_heap, &in_data};
    CHECK(in_heap);
    for (int at = 0; at < 2; at++) {
        transfers(both[at]), pointers(both[at]), atomics(both[at]);
        locks(both[at], &in_heap->lock), reduction(both[at]);
        shmem_barrier_all();
    }
    shmem_free(in_heap);
    if (pe == 0) puts("@shmem"), fflush(stdout);
    shmem_finalize();
    return 0;
}
