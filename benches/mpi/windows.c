/* Rank 0 makes accesses of 8 bytes to memory from malloc, and flushes each. Rank 1 waits in a barrier. */
#include "tests.h"

enum access { PUT, GET, ADD };

static MPI_Win window;
static long *memory;

static long accesses(enum access access, long count) {
    if (!memory) {
        require((memory = calloc(512, sizeof *memory)) != NULL, "allocate a window");
        MPI_Win_create(memory, 512 * sizeof *memory, sizeof *memory, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    }
    if (rank == 0) {
        long one = 1, word = 0;
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
        MPI_Put(&word, 1, MPI_LONG, 1, 0, 1, MPI_LONG, window);
        MPI_Win_flush(1, window);
        for (long number = 0; number < count; number++) {
            if (access == PUT) MPI_Put(&number, 1, MPI_LONG, 1, 0, 1, MPI_LONG, window);
            if (access == GET) word = -1, MPI_Get(&word, 1, MPI_LONG, 1, 0, 1, MPI_LONG, window);
            if (access == ADD) MPI_Fetch_and_op(&one, &word, MPI_LONG, 1, 0, MPI_SUM, window);
            MPI_Win_flush(1, window);
            require(word == (access == ADD ? number : 0), "read what is in the window");
        }
        MPI_Win_unlock(1, window);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    require(rank == 0 || *memory == (access == PUT ? count - 1 : access == ADD ? count : 0), "find the last access");
    MPI_Barrier(MPI_COMM_WORLD);
    return count;
}

long put(long count) { return accesses(PUT, count); }
long get(long count) { return accesses(GET, count); }
long fetch_and_add(long count) { return accesses(ADD, count); }

void free_window(void) {
    if (memory) MPI_Win_free(&window);
}
