/* What all-to-alls cost a full node.
 *
 *   usage: mpirun -n RANKS alltoall ROUNDS LONGEST
 *
 * It makes so many calls of each size up to LONGEST, with no warm-up, and prints lines of "NAME VALUE". Times
 * are the slowest rank's seconds. Memory is the mean rank's bytes more than before the first. */
#define _GNU_SOURCE
#include <dirent.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BALLAST = 1 << 30, REST_SECONDS = 3 };

static int rank, ranks;

static void require(int condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "rank %d cannot %s\n", rank, what);
    exit(1);
}

/* The sum of the fields of a file in /proc whose names start with either word, in bytes. */
static double fields(const char *path, const char *first, const char *second) {
    FILE *file = fopen(path, "r");
    require(file != NULL, "read /proc");
    double kib = 0;
    for (char line[256]; fgets(line, sizeof line, file);)
        if (strstr(line, first) == line || strstr(line, second) == line) kib += atof(strchr(line, ':') + 1);
    fclose(file);
    return kib * 1024;
}

/* A shared page counts once, in parts. */
static double memory(void) { return fields("/proc/self/smaps_rollup", "Pss_Anon", "Pss_Shmem"); }

static double page_tables(void) { return fields("/proc/self/status", "VmPTE", "VmPTE"); }

static double descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    require(folder != NULL, "list its descriptors");
    /* Neither the two dots nor the folder's own descriptor count. */
    double count = -3;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static void print(const char *name, int size, double value, MPI_Op op) {
    double all;
    MPI_Reduce(&value, &all, 1, MPI_DOUBLE, op, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("%s%.0d %.6g\n", name, size, op == MPI_SUM ? all / ranks : all);
}

int main(int count, char **words) {
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    require(count == 3, "start; the source has the usage");
    const int rounds = atoi(words[1]), longest = atoi(words[2]), sizes[] = {8, 4 << 10, 64 << 10};
    const size_t room = (size_t)ranks * longest;
    /* The first pages that a job gets are scattered, and slower to copy. A library that takes much memory as it
     * starts would use them up, and so gain. */
    char *volatile ballast = malloc(BALLAST / ranks);
    int *out = malloc(room), *in = malloc(room);
    require(ballast && out && in, "allocate its buffers");
    memset(ballast, 1, BALLAST / ranks);
    MPI_Barrier(MPI_COMM_WORLD);
    memset(out, 1, room);
    memset(in, 1, room);
    const double at_start[] = {memory(), page_tables(), descriptors()};

    double most = 0;
    for (size_t at = 0; at < sizeof sizes / sizeof *sizes && sizes[at] <= longest; at++) {
        const int size = sizes[at], words_each = size / (int)sizeof(int);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime(), first = 0;
        for (int round = 0; round < rounds; round++) {
            for (int to = 0; to < ranks; to++) out[(to + 1) * words_each - 1] = (round * ranks + rank) * ranks + to;
            MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
            for (int from = 0; from < ranks; from++)
                require(in[(from + 1) * words_each - 1] == (round * ranks + from) * ranks + rank, "get the right bytes");
            if (round == 0) first = MPI_Wtime() - start;
        }
        print("time", size, MPI_Wtime() - start, MPI_MAX);
        print("first", size, first, MPI_MAX);
        MPI_Barrier(MPI_COMM_WORLD);
        const double now = memory() - at_start[0];
        most = now > most ? now : most;
    }
    print("memory", 0, most, MPI_SUM);
    print("tables", 0, page_tables() - at_start[1], MPI_SUM);
    print("own", 0, at_start[2], MPI_MAX);
    print("descriptors", 0, descriptors(), MPI_MAX);
    MPI_Barrier(MPI_COMM_WORLD);
    sleep(REST_SECONDS);
    print("rested", 0, memory() - at_start[0], MPI_SUM);
    free(ballast);
    free(out);
    free(in);
    return MPI_Finalize();
}
