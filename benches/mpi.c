/* Two MPI ranks that time what they are told to, and sleep in between, so that jobs can take turns.
 *
 *   usage: mpirun -n 2 mpi SOCKET CPU CPU
 *
 * Each rank reads lines of "TEST SIZE FRESH ITERATIONS" from the Unix socket, and answers with the
 * seconds that a message took. The tests `tag_lat` and `tag_bw` have the loops of the OSU
 * benchmarks. With FRESH, each message in flight has its own buffer, and is written and checked.
 * `wavefront` ignores SIZE and FRESH. */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { WINDOW = 64, FRESH_MEMORY = 32 << 20 };

static int rank, size, fresh, window;
static uint64_t *out[WINDOW], *in[WINDOW];

static void require(int condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "rank %d cannot %s\n", rank, what);
    exit(1);
}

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

/* Each of these returns how many messages it has passed. */
static long ping_pong(long iterations) {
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

static long stream(long iterations) {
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

/* A pipelined sweep over a grid, in the manner of the Parallel Research Kernels' p2p. A point needs
 * its neighbours to the left and above, so rank 0 sends the end of each row to rank 1, which has the
 * right half of the columns. The last corner, negated, is the next sweep's first, so sweeps cannot
 * overlap. */
static long wavefront(long sweeps) {
    enum { COLUMNS = 200, ROWS = 20000, HALF = COLUMNS / 2 };
    /* Rank 0 has the fixed edge in column 0. Rank 1 has a copy of rank 0's last column there. */
    static double grid[ROWS][HALF + 1];
    const int offset = rank * (HALF - 1), last = HALF - 1 + rank;
    for (int column = 0; column <= last; column++) grid[0][column] = offset + column;
    for (int row = 1; rank == 0 && row < ROWS; row++) grid[row][0] = row;

    for (long sweep = 0; sweep < sweeps; sweep++) {
        /* Each inner point comes to the sum of its coordinates, less the first corner. */
        const double top = offset + last + (double)sweep * (ROWS + COLUMNS - 2);
        for (int row = 1; row < ROWS; row++) {
            double *here = grid[row];
            const double *above = grid[row - 1];
            if (rank == 1) MPI_Recv(here, 1, MPI_DOUBLE, 0, row, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            for (int at = 1; at <= last; at++) here[at] = here[at - 1] + above[at] - above[at - 1];
            if (rank == 0) MPI_Send(&here[last], 1, MPI_DOUBLE, 1, row, MPI_COMM_WORLD);
            require(here[last] == top + row, "find the right value at the end of a row");
        }
        double corner = -grid[ROWS - 1][last];
        if (rank == 1) MPI_Send(&corner, 1, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD);
        else MPI_Recv(&grid[0][0], 1, MPI_DOUBLE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    return sweeps * (ROWS - 1);
}

static void allocate(void) {
    window = WINDOW;
    while (fresh && window > 2 && (long)window * size > FRESH_MEMORY) window /= 2;
    for (int at = 0; at < WINDOW; at++) {
        free(out[at]), free(in[at]);
        out[at] = in[at] = NULL;
        if (at >= (fresh ? window : 1)) continue;
        out[at] = malloc(size), in[at] = malloc(size);
        require(out[at] && in[at], "allocate its buffers");
        memset(out[at], 1, size), memset(in[at], 2, size);
    }
}

int main(int count, char **words) {
    /* A transport looks at the CPU as it starts. */
    const char *launched_as = getenv("OMPI_COMM_WORLD_RANK");
    require(count == 4 && launched_as, "start; the source has the usage");
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(atoi(words[2 + (atoi(launched_as) != 0)]), &cpus);
    require(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "pin itself");
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);

    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", words[1]);
    int descriptor = socket(AF_UNIX, SOCK_STREAM, 0);
    require(connect(descriptor, (struct sockaddr *)&address, sizeof address) == 0, "connect");
    FILE *orders = fdopen(descriptor, "r");
    require(orders != NULL, "read its orders");

    char test[16];
    long iterations;
    for (int new_size, new_fresh; fscanf(orders, "%15s %d %d %ld", test, &new_size, &new_fresh, &iterations) == 4;) {
        if (new_size != size || new_fresh != fresh) size = new_size, fresh = new_fresh, allocate();
        long (*run)(long) = strcmp(test, "tag_lat") == 0 ? ping_pong : strcmp(test, "tag_bw") == 0 ? stream : wavefront;
        /* Another job has had the caches. */
        run(iterations / 4 + 1);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        long messages = run(iterations);
        dprintf(descriptor, "%.6e\n", (MPI_Wtime() - start) / (double)messages);
        /* So that neither sleeps while the other needs it. */
        MPI_Barrier(MPI_COMM_WORLD);
    }
    fclose(orders);
    return MPI_Finalize();
}
