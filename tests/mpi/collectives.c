/* An ordinary MPI program that checks collectives. Most are compared, gaps and all, with what the library's own
 * non-blocking form makes of the same arguments. Rank 0 prints the name of each part that has passed. */
#include <complex.h>
#include <malloc.h>
#include <mpi.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

#define WORLD MPI_COMM_WORLD
#define MOST_RANKS 16
#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define EACH(item, array) for (__typeof__(&*array) item = array; item < array + sizeof array / sizeof *array; item++)
/* Makes the call for the library, or for whoever has taken the blocking name. */
#define EITHER(blocking, started, ...)                                                                              \
    (request ? (started(__VA_ARGS__, request), MPI_Wait(request, MPI_STATUS_IGNORE)) : blocking(__VA_ARGS__))

static int world_rank, world_size;

static void fail(int line, const char *condition) {
    fprintf(stderr, "rank %d, line %d: %s\n", world_rank, line, condition);
    MPI_Abort(WORLD, 1);
    abort();
}

static int *filled(size_t count, unsigned seed) {
    int *ints = malloc(count * sizeof(int) + 1);
    CHECK(ints);
    for (size_t at = 0; at < count; at++) ints[at] = (int)((at * 7 + seed * 1000003u) % 16777213u);
    return ints;
}

/* Four ways to describe a pair of ints: as two, as one, with a gap, and backwards. */
static struct pair {
    MPI_Datatype type;
    int items;
} pairs[4];

static void make_pairs(void) {
    pairs[0] = (struct pair){MPI_INT, 2};
    MPI_Type_contiguous(2, MPI_INT, &pairs[1].type);
    MPI_Type_vector(2, 1, 2, MPI_INT, &pairs[2].type);
    MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, MPI_INT, &pairs[3].type);
    for (int at = 1; at < 4; at++) MPI_Type_commit(&pairs[at].type), pairs[at].items = 1;
}

enum move { BCAST, SCATTER, SCATTERV, GATHER, GATHERV, ALLGATHER, ALLGATHERV, ALLTOALL, ALLTOALLV, MOVES };

/* `mix` chooses each rank's datatypes. With 0, all are plain. */
static void move(enum move move, MPI_Comm comm, int count, int mix, int in_place, int *in, int *out, MPI_Request *request) {
    int rank, ranks, counts[2][MOST_RANKS], places[2][MOST_RANKS];
    MPI_Comm_rank(comm, &rank), MPI_Comm_size(comm, &ranks);
    struct pair s = pairs[mix * (rank + 1) % 4], r = pairs[mix * (rank + 2) % 4];
    /* Open MPI's own gets this wrong in place, so it is given a copy of the output as its input. */
    if (request && in_place && move >= ALLTOALL) s = r, in_place = 0;
    /* MPICH's own fails if it is long, and the ranks' items differ in extent. */
    if (move == ALLGATHERV && count * ranks > 20000) r = pairs[1], s = pairs[0];
    /* Unequal blocks lie backwards, apart, and on both sides of the address. Some are empty. */
    for (int other = 0; other < ranks; other++)
        for (int side = 0; side < 2; side++) {
            int items = (side ? r : s).items;
            counts[side][other] = count * ((other + (move == ALLTOALLV ? rank : 1)) % 3) / 2 * items;
            places[side][other] = (ranks - 2 - other) * (count + 1) * items;
        }
    int root = (count + mix) % ranks, own = count * ((rank + 1) % 3) / 2, is_root = rank == root;
    int sent = count * s.items, got = count * r.items;
    in += 3 * (count + 1), out += 3 * (count + 1);
    void *from = in_place ? MPI_IN_PLACE : in, *roots_from = is_root ? from : in;
    void *roots_to = in_place && is_root ? MPI_IN_PLACE : out;
    /* What only the root gives is nonsense elsewhere. */
    MPI_Datatype roots_s = is_root ? s.type : MPI_DATATYPE_NULL, roots_r = is_root ? r.type : MPI_DATATYPE_NULL;
    switch (move) {
    case BCAST: EITHER(MPI_Bcast, MPI_Ibcast, out, got, r.type, root, comm); break;
    case SCATTER: EITHER(MPI_Scatter, MPI_Iscatter, in, sent, roots_s, roots_to, got, r.type, root, comm); break;
    case SCATTERV:
        EITHER(MPI_Scatterv, MPI_Iscatterv, in, is_root ? counts[0] : NULL, places[0], roots_s, roots_to, own * r.items,
               r.type, root, comm);
        break;
    case GATHER: EITHER(MPI_Gather, MPI_Igather, roots_from, sent, s.type, out, got, roots_r, root, comm); break;
    case GATHERV:
        EITHER(MPI_Gatherv, MPI_Igatherv, roots_from, own * s.items, s.type, out, is_root ? counts[1] : NULL, places[1],
               roots_r, root, comm);
        break;
    case ALLGATHER: EITHER(MPI_Allgather, MPI_Iallgather, from, sent, s.type, out, got, r.type, comm); break;
    case ALLGATHERV:
        EITHER(MPI_Allgatherv, MPI_Iallgatherv, from, own * s.items, s.type, out, counts[1], places[1], r.type, comm);
        break;
    case ALLTOALL: EITHER(MPI_Alltoall, MPI_Ialltoall, from, sent, s.type, out, got, r.type, comm); break;
    default:
        EITHER(MPI_Alltoallv, MPI_Ialltoallv, from, counts[0], places[0], s.type, out, counts[1], places[1], r.type, comm);
    }
}

static void moves_on(MPI_Comm comm, int count) {
    size_t len = (size_t)3 * (count + 1) * (world_size + 1);
    for (int at = 0; at < MOVES * 4; at++) {
        int kind = at % MOVES, mix = at / MOVES % 2, in_place = at / MOVES / 2, seed = world_rank + 50;
        int *in = filled(len, in_place && kind >= ALLTOALL ? seed : world_rank);
        int *ours = filled(len, seed), *theirs = filled(len, seed);
        MPI_Request request;
        move(kind, comm, count, mix, in_place, in, ours, NULL);
        move(kind, comm, count, mix, in_place, in, theirs, &request);
        if (memcmp(ours, theirs, len * sizeof(int)) != 0) {
            fprintf(stderr, "move %d of %d pairs, mix %d, in place %d\n", kind, count, mix, in_place);
            CHECK(!"the results are the same");
        }
        free(in), free(ours), free(theirs);
    }
}

static void moves(void) {
    MPI_Comm comms[3] = {WORLD};
    MPI_Comm_split(WORLD, 0, -world_rank, &comms[1]);
    MPI_Comm_split(WORLD, world_rank % 2, 0, &comms[2]);
    static const int counts[] = {0, 1, 6, 3001};
    EACH(comm, comms) EACH(count, counts) moves_on(*comm, *count);
    MPI_Comm_free(&comms[1]), MPI_Comm_free(&comms[2]);
}

static void long_moves(void) { moves_on(WORLD, 140001); }

/* Says how many of the output's items mean something. */
static int reduce(int kind, int count, int in_place, MPI_Datatype type, MPI_Op op, void *in, void *out, MPI_Request *request) {
    int counts[MOST_RANKS], root = count % world_size, is_root = root == world_rank;
    for (int rank = 0; rank < world_size; rank++) counts[rank] = count * ((rank + 1) % 3) / 2;
    void *from = in_place ? MPI_IN_PLACE : in;
    switch (kind) {
    case 0: EITHER(MPI_Reduce, MPI_Ireduce, is_root ? from : in, is_root ? out : NULL, count, type, op, root, WORLD); break;
    case 1: EITHER(MPI_Allreduce, MPI_Iallreduce, from, out, count, type, op, WORLD); break;
    case 2: EITHER(MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, from, out, count, type, op, WORLD); break;
    default: EITHER(MPI_Reduce_scatter, MPI_Ireduce_scatter, from, out, counts, type, op, WORLD); return counts[world_rank];
    }
    return count;
}

/* The items are so small that no order of a sum or product rounds, and none overflows. The library's call is never
   in place, since MPICH 4.0 then aborts a reduce-scatter of unequal counts. */
#define REDUCTIONS(c_type, type, ops, count, least)                                                                 \
    EACH(op, ops) for (int at = 0; at < 8; at++) {                                                                  \
        size_t len = (size_t)(count) * world_size;                                                                  \
        c_type *in = malloc(3 * len * sizeof *in), *ours = in + len, *theirs = ours + len;                          \
        CHECK(in);                                                                                                  \
        for (size_t item = 0; item < len; item++)                                                                   \
            in[item] = ours[item] = theirs[item] = (c_type)(least + (int)((item * item / 3 + world_rank * item) % 3)); \
        MPI_Request request;                                                                                        \
        reduce(at / 2, count, at % 2, type, *op, in, ours, NULL);                                                   \
        for (int item = reduce(at / 2, count, 0, type, *op, in, theirs, &request); item--;)                         \
            CHECK(ours[item] == theirs[item]);                                                                      \
        free(in);                                                                                                   \
    }

static void reductions(void) {
    MPI_Op sum[] = {MPI_SUM}, arithmetic[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX}, bitwise[] = {MPI_BAND, MPI_BOR, MPI_BXOR};
    MPI_Op logical[] = {MPI_LAND, MPI_LOR, MPI_LXOR};
    REDUCTIONS(int, MPI_INT, arithmetic, 37, -1)
    REDUCTIONS(int, MPI_INT, bitwise, 37, 1)
    REDUCTIONS(int, MPI_INT, logical, 37, 0)
    REDUCTIONS(int, MPI_INT, sum, 100003, -1)
    REDUCTIONS(signed char, MPI_SIGNED_CHAR, arithmetic, 5, -1)
    REDUCTIONS(char, MPI_CHAR, sum, 5, 1)
    REDUCTIONS(short, MPI_SHORT, arithmetic, 5, -1)
    REDUCTIONS(unsigned short, MPI_UNSIGNED_SHORT, logical, 5, 0)
    REDUCTIONS(unsigned, MPI_UNSIGNED, arithmetic, 5, 0)
    REDUCTIONS(long, MPI_LONG, arithmetic, 5, -1)
    REDUCTIONS(uint8_t, MPI_BYTE, bitwise, 5, 1)
    REDUCTIONS(_Bool, MPI_C_BOOL, logical, 5, 0)
    REDUCTIONS(float, MPI_FLOAT, arithmetic, 5, -1)
    REDUCTIONS(double, MPI_DOUBLE, arithmetic, 3001, -1)
    REDUCTIONS(double complex, MPI_C_DOUBLE_COMPLEX, sum, 5, I)
    /* MPICH 4.0 compares these as signed, so it is no reference for them. */
    unsigned most = world_rank ? ~0u : 1;
    MPI_Allreduce(MPI_IN_PLACE, &most, 1, MPI_UNSIGNED, MPI_MAX, WORLD);
    CHECK(most == ~0u);
}

/* 1.5 from each rank, by its bits. */
static void halves(void) {
    CHECK(world_size == 2);
#ifdef MPIX_C_FLOAT16
    uint16_t half = 0x3e00;
    MPI_Allreduce(MPI_IN_PLACE, &half, 1, MPIX_C_FLOAT16, MPI_SUM, WORLD);
    CHECK(half == 0x4200);
#endif
#ifdef MPIX_BFLOAT16
    uint16_t brain = 0x3fc0;
    MPI_Allreduce(MPI_IN_PLACE, &brain, 1, MPIX_BFLOAT16, MPI_SUM, WORLD);
    CHECK(brain == 0x4040);
#endif
}

static void keep_first(void *in, void *out, int *count, MPI_Datatype *type) {
    (void)type;
    memcpy(out, in, (size_t)*count * sizeof(int));
}

/* Each is a call that only the library can make. */
static void others(void) {
    MPI_Op first;
    int own[2] = {7 - world_rank, world_rank}, result[2];
    MPI_Op_create(keep_first, 0, &first);
    MPI_Allreduce(own, result, 1, MPI_INT, first, WORLD);
    CHECK(result[0] == 7);
    MPI_Op_free(&first);
    MPI_Allreduce(own, result, 1, MPI_2INT, MPI_MINLOC, WORLD);
    CHECK(result[1] == world_size - 1);

    MPI_Comm half, both;
    MPI_Comm_split(WORLD, world_rank == 0, 0, &half);
    MPI_Intercomm_create(half, 0, WORLD, world_rank == 0, 1, &both);
    MPI_Allreduce(own, result, 1, MPI_INT, MPI_MAX, both);
    CHECK(result[0] == (world_rank == 0 ? 6 : 7));
    MPI_Comm_free(&both), MPI_Comm_free(&half);

    MPI_Comm_dup(WORLD, &both);
    MPI_Comm_set_errhandler(both, MPI_ERRORS_RETURN);
    MPI_Error_class(MPI_Bcast(own, 1, MPI_INT, world_size, both), result);
    CHECK(result[0] == MPI_ERR_ROOT);
    MPI_Comm_free(&both);
}

/* Both libraries allow it, though the standard does not. */
static void spare_room(void) {
    int own = world_rank + 1, all[2 * MOST_RANKS] = {0}, counts[MOST_RANKS], places[MOST_RANKS];
    for (int rank = 0; rank < world_size; rank++) counts[rank] = 2, places[rank] = 2 * rank;
    MPI_Gatherv(&own, 1, MPI_INT, all, counts, places, MPI_INT, 0, WORLD);
    for (int rank = 0; rank < world_size && world_rank == 0; rank++) CHECK(all[2 * rank] == rank + 1 && !all[2 * rank + 1]);

    /* The same with pairs that must be unpacked. */
    int pair[2] = {1, 2}, *room = filled(4 * MOST_RANKS, 3), kept = room[6];
    MPI_Gatherv(pair, 2, MPI_INT, room, counts, places, pairs[3].type, 0, WORLD);
    CHECK(world_rank != 0 || (room[4] == 2 && room[6] == kept));
    free(room);
}

/* Rank 0 reaches the barrier only after the library has done several steps on each of the others. */
static void progress(void) {
    int len = 1 << 18, *in = filled(len, 1), *out = filled(len, 2);
    MPI_Request request;
    MPI_Barrier(WORLD);
    MPI_Iallreduce(in, out, len, MPI_INT, MPI_MAX, WORLD, &request);
    if (world_rank == 0) MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(memcmp(in, out, len * sizeof(int)) == 0);
    if (world_rank == 1) MPI_Isend(in, len / 3, pairs[2].type, 0, 5, WORLD, &request);
    if (world_rank == 0) MPI_Recv(out, len, MPI_INT, 1, 5, WORLD, MPI_STATUS_IGNORE);
    MPI_Bcast(out, 2, MPI_INT, 0, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(out[1] == in[2]);
    free(in), free(out);
}

static void *sum_often(void *comm) {
    for (int round = 0; round < 60; round++) {
        int count = round % 10 == 0 ? 50000 : 3, seed = (int)((uintptr_t)comm / sizeof(MPI_Comm) % 4), *items = filled(count, round);
        int last = items[count - 1] %= 1000, sum;
        MPI_Allreduce(MPI_IN_PLACE, items, count, MPI_INT, MPI_MAX, *(MPI_Comm *)comm);
        MPI_Allreduce(&seed, &sum, 1, MPI_INT, MPI_SUM, *(MPI_Comm *)comm);
        CHECK(items[count - 1] == last && sum == seed * world_size);
        free(items);
    }
    return NULL;
}

/* The ranks start their threads in different orders, and each communicator's first collective is in its thread. */
static void threads(void) {
    static _Alignas(64) MPI_Comm comms[4];
    pthread_t ids[4];
    EACH(comm, comms) MPI_Comm_dup(WORLD, comm);
    for (int at = 0; at < 4; at++) CHECK(pthread_create(&ids[at], NULL, sum_often, &comms[(at + world_rank) % 4]) == 0);
    EACH(id, ids) pthread_join(*id, NULL);
    EACH(comm, comms) MPI_Comm_free(comm);
}

/* A handle is used again for other ranks in another order. */
static void churn(void) {
    size_t before = 0;
    for (int round = -2000; round < 20000; round++) {
        struct mallinfo2 heap = round == 0 ? mallinfo2() : (struct mallinfo2){0};
        before += heap.uordblks + heap.hblkhd;
        MPI_Comm comm;
        int first = world_rank;
        MPI_Comm_split(WORLD, 0, round % 2 ? -world_rank : 0, &comm);
        MPI_Bcast(&first, 1, MPI_INT, 0, comm);
        CHECK(first == (round % 2 ? world_size - 1 : 0));
        MPI_Comm_free(&comm);
    }
    struct mallinfo2 heap = mallinfo2();
    CHECK(heap.uordblks + heap.hblkhd < before + 100000);
}

static int meet_once_more(MPI_Comm comm, int key, void *value, void *state) {
    (void)key, (void)value, (void)state;
    return MPI_Barrier(comm);
}

/* A hook runs a collective on a communicator that is being freed. The next has the same handle, and the other order. */
static void hooks(void) {
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, meet_once_more, &key, NULL);
    for (int round = 0; round < 6; round++) {
        MPI_Comm comm;
        int first = world_rank;
        MPI_Comm_split(WORLD, 0, round % 2 ? -world_rank : 0, &comm);
        if (round < 3 || world_rank == 0) MPI_Comm_set_attr(comm, key, NULL);
        MPI_Bcast(&first, 1, MPI_INT, 0, comm);
        CHECK(first == (round % 2 ? world_size - 1 : 0));
        if (round >= 3 && world_rank != 0) MPI_Comm_set_attr(comm, key, NULL);
        MPI_Comm_free(&comm);
    }
    MPI_Comm_free_keyval(&key);
}

static void bits(void) {
    enum { COUNT = 30000 };
    static float items[COUNT], firsts[COUNT];
    uint32_t hash = 0;
    for (int count = 30; count <= COUNT; count *= 1000) {
        for (int at = 0; at < count; at++) items[at] = 1.0f / (float)(1 + (at * 31 + world_rank * world_rank * 977) % 4099);
        MPI_Allreduce(MPI_IN_PLACE, items, count, MPI_FLOAT, MPI_SUM, WORLD);
        memcpy(firsts, items, sizeof items);
        MPI_Bcast(firsts, count, MPI_FLOAT, 0, WORLD);
        CHECK(memcmp(firsts, items, sizeof items) == 0);
        for (size_t at = 0; at < sizeof items; at++) hash = hash * 31 + ((unsigned char *)items)[at];
    }
    if (world_rank == 0) printf("hash %08x\n", hash);
}

/* Most libraries would hang. */
static void disagreement(void) {
    int item = 0;
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    CHECK(MPI_Bcast(&item, 1, MPI_INT, (world_rank + 1) % world_size, comm) != MPI_SUCCESS);
    MPI_Comm_free(&comm);
    CHECK(MPI_Barrier(WORLD) == MPI_SUCCESS);
}

/* The last rank leaves before the second barrier. */
static void death(void) {
    MPI_Barrier(WORLD);
    if (world_rank == world_size - 1) _Exit(0);
    MPI_Barrier(WORLD);
}

/* As mpi4py does, it looks for the forms with large counts as it runs. They may be mixed with the others. */
#if MPI_VERSION < 4
int MPI_Allgatherv_c(const void *, MPI_Count, MPI_Datatype, void *, const MPI_Count *, const MPI_Aint *, MPI_Datatype,
                     MPI_Comm) __attribute__((weak));
#endif
static void large_counts(void) {
    int all[MOST_RANKS], counts[MOST_RANKS], places[MOST_RANKS];
    MPI_Count wide_counts[MOST_RANKS];
    MPI_Aint wide_places[MOST_RANKS];
    for (int rank = 0; rank < world_size; rank++)
        wide_counts[rank] = counts[rank] = 1, wide_places[rank] = places[rank] = world_size - 1 - rank;
    if (world_rank % 2) MPI_Allgatherv(&world_rank, 1, MPI_INT, all, counts, places, MPI_INT, WORLD);
    else MPI_Allgatherv_c(&world_rank, 1, MPI_INT, all, wide_counts, wide_places, MPI_INT, WORLD);
    for (int rank = 0; rank < world_size; rank++) CHECK(all[places[rank]] == rank);
}

int main(int count, char **words) {
#define PART(name) {#name, name}
    static const struct {
        const char *name;
        void (*run)(void);
    } parts[] = {PART(bits),   PART(churn),  PART(disagreement), PART(halves),     PART(large_counts), PART(long_moves),
                 PART(moves),  PART(others), PART(progress),     PART(reductions), PART(spare_room),   PART(threads),
                 PART(death),  PART(hooks)};
    int level;
    MPI_Init_thread(&count, &words, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(WORLD, &world_rank), MPI_Comm_size(WORLD, &world_size);
    CHECK(level == MPI_THREAD_MULTIPLE && world_size <= MOST_RANKS);
    make_pairs();
    for (int at = 1; at < count; at++) EACH(part, parts) {
            if (strcmp(part->name, words[at]) != 0) continue;
            part->run();
            if (world_rank == 0) printf("@%s\n", part->name);
        }
    for (int at = 1; at < 4; at++) MPI_Type_free(&pairs[at].type);
    return MPI_Finalize();
}
