/* Small programs with the traffic of real ones. Each checks what it receives. */
#include "tests.h"

#define WORLD MPI_COMM_WORLD

/* A pipelined sweep over a grid, in the manner of the Parallel Research Kernels' p2p. A point needs
 * its neighbours to the left and above, so rank 0 sends the end of each row to rank 1, which has the
 * right half of the columns. The last corner, negated, is the next sweep's first, so sweeps cannot
 * overlap. */
long wavefront(long sweeps) {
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
            if (rank == 1) MPI_Recv(here, 1, MPI_DOUBLE, 0, row, WORLD, MPI_STATUS_IGNORE);
            for (int at = 1; at <= last; at++) here[at] = here[at - 1] + above[at] - above[at - 1];
            if (rank == 0) MPI_Send(&here[last], 1, MPI_DOUBLE, 1, row, WORLD);
            require(here[last] == top + row, "find the right value at the end of a row");
        }
        double corner = -grid[ROWS - 1][last];
        if (rank == 1) MPI_Send(&corner, 1, MPI_DOUBLE, 0, 0, WORLD);
        else MPI_Recv(&grid[0][0], 1, MPI_DOUBLE, 1, 0, WORLD, MPI_STATUS_IGNORE);
    }
    return sweeps * (ROWS - 1);
}

/* A block of 48^3 doubles trades its 6 faces, 12 edges and 8 corners, each packed and unpacked. */
long halo(long steps) {
    enum { SIDE = 48, NEIGHBOURS = 26 };
    static double out[NEIGHBOURS][SIDE * SIDE], in[NEIGHBOURS][SIDE * SIDE];
    int counts[NEIGHBOURS];
    for (int cell = 0, at = 0; cell < 27; cell++) {
        int count = (cell % 3 == 1 ? SIDE : 1) * (cell / 3 % 3 == 1 ? SIDE : 1) * (cell / 9 == 1 ? SIDE : 1);
        if (cell != 13) counts[at++] = count;
    }
    for (long step = 0; step < steps; step++) {
        MPI_Request requests[2 * NEIGHBOURS];
        for (int at = 0; at < NEIGHBOURS; at++)
            MPI_Irecv(in[at], counts[at], MPI_DOUBLE, !rank, at, WORLD, &requests[at]);
        for (int at = 0; at < NEIGHBOURS; at++) {
            for (int point = 0; point < counts[at]; point++) out[at][point] = (double)(step + at) + point;
            MPI_Isend(out[at], counts[at], MPI_DOUBLE, !rank, at, WORLD, &requests[NEIGHBOURS + at]);
        }
        MPI_Waitall(2 * NEIGHBOURS, requests, MPI_STATUSES_IGNORE);
        int wrong = 0;
        for (int at = 0; at < NEIGHBOURS; at++)
            for (int point = 0; point < counts[at]; point++) wrong |= in[at][point] != (double)(step + at) + point;
        require(!wrong, "find its neighbour's points");
    }
    return steps;
}

/* Rank 0 probes for a question of any source, tag and size, and answers it. Rank 1 asks eight at a time. */
long server(long questions) {
    enum { BATCH = 8, MOST = 256 };
    static const int counts[BATCH] = {1, 25, 4, MOST, 2, 90, 8, 1};
    static long words[MOST];
    long done = 0, answer;
    for (; done < questions; done += BATCH) {
        for (int at = 0; rank == 0 && at < BATCH; at++) {
            MPI_Status status;
            int found = 0, count;
            while (!found) MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status);
            MPI_Get_count(&status, MPI_LONG, &count);
            MPI_Recv(words, count, MPI_LONG, status.MPI_SOURCE, status.MPI_TAG, WORLD, MPI_STATUS_IGNORE);
            MPI_Send(&words[count - 1], 1, MPI_LONG, status.MPI_SOURCE, status.MPI_TAG, WORLD);
        }
        for (int at = 0; rank == 1 && at < BATCH; at++) {
            words[counts[at] - 1] = done + at;
            MPI_Send(words, counts[at], MPI_LONG, 0, at, WORLD);
        }
        for (int at = 0; rank == 1 && at < BATCH; at++) {
            MPI_Recv(&answer, 1, MPI_LONG, 0, at, WORLD, MPI_STATUS_IGNORE);
            require(answer == done + at, "find the answer to its question");
        }
    }
    return done;
}

/* 32 MiB go back and forth, as every other run of 512 bytes. */
long strided(long messages) {
    enum { RUN = 64, RUNS = (32 << 20) / (RUN * 8) };
    static long grid[RUNS][2 * RUN];
    MPI_Datatype type;
    MPI_Type_vector(RUNS, RUN, 2 * RUN, MPI_LONG, &type);
    MPI_Type_commit(&type);
    for (long number = 0; number < messages; number++) {
        if (number % 2 == rank) {
            grid[RUNS - 1][RUN - 1] = number;
            MPI_Send(grid, 1, type, !rank, 0, WORLD);
        } else {
            MPI_Recv(grid, 1, type, !rank, 0, WORLD, MPI_STATUS_IGNORE);
            require(grid[RUNS - 1][RUN - 1] == number, "find the last word of a strided message");
        }
    }
    MPI_Type_free(&type);
    return messages;
}

/* Reductions to a root that works for a microsecond after each, so that the other rank runs ahead. */
long runahead(long turns) {
    for (long turn = 0, sum; turn < turns; turn++) {
        MPI_Reduce(&turn, &sum, 1, MPI_LONG, MPI_SUM, 0, WORLD);
        if (rank != 0) continue;
        require(sum == 2 * turn, "find the sum");
        for (double end = MPI_Wtime() + 1e-6; MPI_Wtime() < end;) {}
    }
    return turns;
}

/* The receiver wants the last message first, so all the others wait in it. */
long flood(long messages) {
    long word = 0;
    if (rank == 1) MPI_Recv(&word, 1, MPI_LONG, 0, 1, WORLD, MPI_STATUS_IGNORE);
    for (long number = 0; number < messages; number++) {
        if (rank == 0) MPI_Send(&number, 1, MPI_LONG, 1, 0, WORLD);
        else MPI_Recv(&word, 1, MPI_LONG, 0, 0, WORLD, MPI_STATUS_IGNORE);
        require(rank == 0 || word == number, "find its messages in order");
    }
    if (rank == 0) MPI_Send(&word, 1, MPI_LONG, 1, 1, WORLD);
    return messages;
}
