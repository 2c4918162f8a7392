// An MPI test program: sums an array of 8 MB over all ranks, and checks every element.

#include <mpi.h>
#include <stdio.h>

#define COUNT 1000000

static long own[COUNT], sums[COUNT];

int main(int argc, char **argv)
{
    int rank, ranks;
    long wrong = 0;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (long i = 0; i < COUNT; i++)
        own[i] = i * (rank + 1);
    MPI_Allreduce(own, sums, COUNT, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    for (long i = 0; i < COUNT; i++)
        wrong += sums[i] != i * ranks * (ranks + 1) / 2;
    printf("rank %d of %d: %ld wrong\n", rank, ranks, wrong);
    return MPI_Finalize();
}
