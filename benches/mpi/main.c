/* MPI ranks that time what they are told to, and sleep in between, so that jobs can take turns.
 *
 *   usage: mpirun -n RANKS mpi SOCKET CPU CPU
 *          mpirun -n RANKS mpi LINES
 *
 * Each rank reads lines of "TEST SIZE FRESH ITERATIONS" from the Unix socket, and answers with the seconds that a
 * step took. Even ranks run on the first CPU, and odd ones on the second. In the second form they print their answers.
 * Only the collectives take more than two ranks. They heed SIZE, and `tag_lat` and `tag_bw` heed FRESH too. */
#define _GNU_SOURCE
#include "tests.h"
#include <sched.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

int rank, size, fresh;

void require(int condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "rank %d cannot %s\n", rank, what);
    exit(1);
}

static test *named(const char *name) {
    static const struct {
        const char *name;
        test *run;
    } tests[] = {{"tag_lat", ping_pong}, {"tag_bw", stream},   {"wavefront", wavefront}, {"halo", halo},
                 {"server", server},     {"strided", strided}, {"runahead", runahead},   {"flood", flood},
                 {"put", put},           {"get", get},         {"fadd", fetch_and_add}};
    size_t at = 0;
    while (strcmp(tests[at].name, name) != 0) require(++at < sizeof tests / sizeof *tests, "find that test");
    return tests[at].run;
}

/* A transport looks at the CPU as it starts. */
static void pin(char **choices) {
    const char *launched_as = getenv("OMPI_COMM_WORLD_RANK");
    require(launched_as != NULL, "start without Open MPI");
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(atoi(choices[atoi(launched_as) % 2]), &cpus);
    require(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "pin itself");
}

static int connect_to(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int descriptor = socket(AF_UNIX, SOCK_STREAM, 0);
    require(connect(descriptor, (struct sockaddr *)&address, sizeof address) == 0, "connect");
    return descriptor;
}

static double time_test(test *run, long iterations) {
    static int allocated_size = -1, allocated_fresh;
    if (size != allocated_size || fresh != allocated_fresh) allocated_size = size, allocated_fresh = fresh, allocate();
    /* Another job has had the caches. */
    run(iterations / 4 + 1);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    long steps = run(iterations);
    return (MPI_Wtime() - start) / (double)steps;
}

int main(int count, char **words) {
    require(count == 2 || count == 4, "start; the source has the usage");
    if (count == 4) pin(words + 2);
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int descriptor = count == 4 ? connect_to(words[1]) : fileno(stdout);
    FILE *orders = count == 4 ? fdopen(descriptor, "r") : fmemopen(words[1], strlen(words[1]), "r");
    require(orders != NULL, "read its orders");

    char name[16];
    long iterations;
    while (fscanf(orders, "%15s %d %d %ld", name, &size, &fresh, &iterations) == 4) {
        double seconds = time_collective(name, iterations);
        dprintf(descriptor, "%.6e\n", seconds < 0 ? time_test(named(name), iterations) : seconds);
        /* So that none sleeps while another needs it. */
        MPI_Barrier(MPI_COMM_WORLD);
    }
    fclose(orders);
    free_window();
    return MPI_Finalize();
}
