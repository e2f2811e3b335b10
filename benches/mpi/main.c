/* Two MPI ranks that time what they are told to, and sleep in between, so that jobs can take turns.
 *
 *   usage: mpirun -n 2 mpi SOCKET CPU CPU
 *
 * Each rank reads lines of "TEST SIZE FRESH ITERATIONS" from the Unix socket, and answers with the
 * seconds that a step took. Only `tag_lat` and `tag_bw` heed SIZE and FRESH. */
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

    char name[16];
    long iterations;
    for (int new_size, new_fresh; fscanf(orders, "%15s %d %d %ld", name, &new_size, &new_fresh, &iterations) == 4;) {
        if (new_size != size || new_fresh != fresh) size = new_size, fresh = new_fresh, allocate();
        test *run = named(name);
        /* Another job has had the caches. */
        run(iterations / 4 + 1);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        long steps = run(iterations);
        dprintf(descriptor, "%.6e\n", (MPI_Wtime() - start) / (double)steps);
        /* So that neither sleeps while the other needs it. */
        MPI_Barrier(MPI_COMM_WORLD);
    }
    fclose(orders);
    free_window();
    return MPI_Finalize();
}
