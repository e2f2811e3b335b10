/* What the tests share. Each takes a number of iterations, and returns how many steps it has made. */
#include <mpi.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

extern int rank, size, fresh;

void require(int condition, const char *what);
/* For a new `size` or `fresh`. */
void allocate(void);
void free_window(void);

typedef long test(long iterations);
test ping_pong, stream;
test wavefront, halo, server, strided, runahead, flood;
test put, get, fetch_and_add;

/* The seconds that a call takes on this rank, or less than 0 if there is no such collective. */
double time_collective(const char *name, long iterations);
