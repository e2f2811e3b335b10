! Three collectives through each of Fortran's newest and oldest bindings.
program collectives
#ifdef MODULE
  use mpi_f08
  implicit none
#else
  implicit none
  include 'mpif.h'
#endif
  integer :: rank, ranks, at, error
  integer, allocatable :: all(:)
  double precision :: total(3)

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  total = rank + 1
  call MPI_Allreduce(MPI_IN_PLACE, total, 3, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error)
  if (any(total /= ranks * (ranks + 1) / 2)) error stop 'allreduce'
  allocate(all(ranks))
  call MPI_Allgather(rank, 1, MPI_INTEGER, all, 1, MPI_INTEGER, MPI_COMM_WORLD, error)
  if (any(all /= [(at, at = 0, ranks - 1)])) error stop 'allgather'
  call MPI_Barrier(MPI_COMM_WORLD, error)
  call oldest(rank, ranks)
  if (rank == 0) print '(a)', '@fortran'
  call MPI_Finalize(error)
end program

subroutine oldest(rank, ranks)
  implicit none
  include 'mpif.h'
  integer, intent(in) :: rank, ranks
  integer :: error, highest
  complex :: total

  total = cmplx(1, rank)
  call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_COMPLEX, MPI_SUM, MPI_COMM_WORLD, error)
  if (total /= cmplx(ranks, ranks * (ranks - 1) / 2)) error stop 'allreduce'
  call MPI_Reduce(rank, highest, 1, MPI_INTEGER, MPI_MAX, 1, MPI_COMM_WORLD, error)
  call MPI_Bcast(highest, 1, MPI_INTEGER, 1, MPI_COMM_WORLD, error)
  if (highest /= ranks - 1) error stop 'reduce and bcast'
end subroutine
