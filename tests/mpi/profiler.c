/* A profiler, as a shared library. With SERIAL, it is the stand-in for MPI that serial builds of solvers come with. */
#include <stdio.h>

int PMPI_Barrier(long comm);

int MPI_Barrier(long comm) {
    fputs("the other library has a barrier\n", stderr);
#ifdef SERIAL
    return (int)comm;
#else
    return PMPI_Barrier(comm);
#endif
}
