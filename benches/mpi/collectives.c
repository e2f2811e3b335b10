/* Collectives, timed as the OSU benchmarks time them: each call by itself, after a barrier, with rank 0 as the root
 * and floats summed. `size` is one rank's block. Each call has new data in malloc'd memory, and its result is read. */
#include "tests.h"

#define WORLD MPI_COMM_WORLD
#define FLOATS count, MPI_FLOAT

enum kind { BARRIER, BCAST, SCATTER, GATHER, ALLGATHER, ALLTOALL, ALLTOALLV, REDUCE, ALLREDUCE, REDUCE_SCATTER, DUP, DUP_USE };
static const char *const names[] = {"barrier",   "bcast",  "scatter",   "gather",         "allgather", "alltoall",
                                    "alltoallv", "reduce", "allreduce", "reduce_scatter", "dup",       "dup_use"};

static void fill(float *floats, size_t count, float value) {
    for (size_t at = 0; at < count; at++) floats[at] = value;
}

static int holds(const float *floats, size_t count, float value) {
    int wrong = 0;
    for (size_t at = 0; at < count; at++) wrong |= floats[at] != value;
    return !wrong;
}

static void call(enum kind kind, const float *in, float *out, int count, const int *counts, const int *places) {
    MPI_Comm copy;
    switch (kind) {
    case BARRIER: MPI_Barrier(WORLD); break;
    case BCAST: MPI_Bcast(out, FLOATS, 0, WORLD); break;
    case SCATTER: MPI_Scatter(in, FLOATS, out, FLOATS, 0, WORLD); break;
    case GATHER: MPI_Gather(in, FLOATS, out, FLOATS, 0, WORLD); break;
    case ALLGATHER: MPI_Allgather(in, FLOATS, out, FLOATS, WORLD); break;
    case ALLTOALL: MPI_Alltoall(in, FLOATS, out, FLOATS, WORLD); break;
    case ALLTOALLV: MPI_Alltoallv(in, counts, places, MPI_FLOAT, out, counts, places, MPI_FLOAT, WORLD); break;
    case REDUCE: MPI_Reduce(in, out, FLOATS, MPI_SUM, 0, WORLD); break;
    case ALLREDUCE: MPI_Allreduce(in, out, FLOATS, MPI_SUM, WORLD); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(in, out, FLOATS, MPI_SUM, WORLD); break;
    case DUP:
    case DUP_USE:
        MPI_Comm_dup(WORLD, &copy);
        if (kind == DUP_USE) MPI_Allreduce(in, out, FLOATS, MPI_SUM, copy);
        MPI_Comm_free(&copy);
    }
}

double time_collective(const char *name, long iterations) {
    enum kind kind = BARRIER;
    while (strcmp(names[kind], name) != 0)
        if (kind++ == DUP_USE) return -1;
    int ranks, count = size / (int)sizeof(float);
    MPI_Comm_size(WORLD, &ranks);
    int is_root = rank == 0, is_all = kind == ALLTOALL || kind == ALLTOALLV, sums = kind >= REDUCE;
    int sent = kind == SCATTER ? is_root * ranks : is_all || kind == REDUCE_SCATTER ? ranks : kind != BCAST;
    int got = kind == GATHER ? is_root * ranks : is_all || kind == ALLGATHER ? ranks : kind == REDUCE ? is_root : 1;
    size_t in_count = (size_t)count * sent, out_count = (size_t)count * got;

    /* A program keeps its buffers, so they are not new to a transport in each run. */
    static float *in, *out;
    static size_t room;
    if (room != (size_t)size * ranks + 1) {
        free(in), free(out);
        room = (size_t)size * ranks + 1;
        in = malloc(room), out = malloc(room);
    }
    int *counts = malloc(2 * ranks * sizeof(int));
    require(in && out && counts, "allocate its buffers");
    for (int at = 0; at < ranks; at++) counts[at] = count, counts[ranks + at] = at * count;

    double seconds = 0;
    /* Another job has had the caches. */
    for (long round = -(iterations / 4 + 1); round < iterations; round++) {
        float value = (float)(round % 61);
        fill(in, in_count, value);
        if (kind == BCAST && is_root) fill(out, out_count, value);
        MPI_Barrier(WORLD);
        double start = MPI_Wtime();
        call(kind, in, out, count, counts, counts + ranks);
        seconds += round < 0 ? 0 : MPI_Wtime() - start;
        /* So that no rank is still in the call while another takes its CPU to read. */
        MPI_Barrier(WORLD);
        if (kind != BARRIER && kind != DUP) require(holds(out, out_count, value * (float)(sums ? ranks : 1)), "get its result");
    }
    free(counts);
    return seconds / (double)iterations;
}
