/* The loops of the OSU benchmarks. With `fresh`, each message in flight has its own buffer, and is written and checked. */
#include "tests.h"

enum { WINDOW = 64, FRESH_BYTES = 32 << 20, REUSED_BYTES = 256 << 20 };

static int window;
static uint64_t *out[WINDOW], *in[WINDOW];

static void *written(int slot, uint64_t number) {
    if (!fresh) return out[0];
    uint64_t *words = out[slot];
    for (size_t at = 0, end = (size_t)size / 8; at < end; at++) words[at] = number + at;
    return words;
}

static void check(int slot, uint64_t number) {
    if (!fresh) return;
    uint64_t wrong = 0;
    const uint64_t *words = in[slot];
    for (size_t at = 0, end = (size_t)size / 8; at < end; at++) wrong |= words[at] ^ (number + at);
    require(!wrong, "find the bytes that were sent");
}

long ping_pong(long iterations) {
    for (long number = 0; number < 2 * iterations; number++) {
        if (number % 2 == rank) {
            MPI_Send(written(0, number), size, MPI_BYTE, !rank, 1, MPI_COMM_WORLD);
        } else {
            MPI_Recv(in[0], size, MPI_BYTE, !rank, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            check(0, number);
        }
    }
    return 2 * iterations;
}

long stream(long iterations) {
    MPI_Request requests[WINDOW];
    long done = 0;
    for (; done < iterations; done += window) {
        for (int at = 0; at < window; at++) {
            if (rank == 0)
                MPI_Isend(written(at, done + at), size, MPI_BYTE, 1, 2, MPI_COMM_WORLD, &requests[at]);
            else
                MPI_Irecv(in[fresh ? at : 0], size, MPI_BYTE, 0, 2, MPI_COMM_WORLD, &requests[at]);
        }
        MPI_Waitall(window, requests, MPI_STATUSES_IGNORE);
        if (rank == 0) {
            MPI_Recv(NULL, 0, MPI_BYTE, 1, 3, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        } else {
            for (int at = 0; at < window; at++) check(at, done + at);
            MPI_Send(NULL, 0, MPI_BYTE, 0, 3, MPI_COMM_WORLD);
        }
    }
    return done;
}

void allocate(void) {
    window = WINDOW;
    while (window > 2 && (long)window * size > (fresh ? FRESH_BYTES : REUSED_BYTES)) window /= 2;
    for (int at = 0; at < WINDOW; at++) {
        free(out[at]), free(in[at]);
        out[at] = in[at] = NULL;
        if (at >= (fresh ? window : 1)) continue;
        out[at] = malloc(size), in[at] = malloc(size);
        require(out[at] && in[at], "allocate its buffers");
        memset(out[at], 1, size), memset(in[at], 2, size);
    }
}
