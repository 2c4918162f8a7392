/* Passes checked messages of many sizes round all ranks, until the file named by the argument exists. */

#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

#define MAX_WORDS 50000

static unsigned sent[MAX_WORDS], received[MAX_WORDS];

int main(int argc, char **argv)
{
    int rank, size, stop = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    MPI_Request first;
    MPI_Isend(NULL, 0, MPI_BYTE, next, 1, MPI_COMM_WORLD, &first);
    if (rank == 0) {
        puts("starting");
        fflush(stdout);
    }
    MPI_Recv(NULL, 0, MPI_BYTE, previous, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&first, MPI_STATUS_IGNORE);
    for (unsigned round = 0; !stop; round++) {
        unsigned words = 1 + round * 7919 % MAX_WORDS;
        for (unsigned i = 0; i < words; i++)
            sent[i] = round * 31 + i * 7 + rank;
        MPI_Sendrecv(sent, words, MPI_UNSIGNED, next, 0, received, words, MPI_UNSIGNED, previous, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (unsigned i = 0; i < words; i++) {
            if (received[i] != round * 31 + i * 7 + previous) {
                fprintf(stderr, "rank %d: a wrong word in round %u\n", rank, round);
                MPI_Abort(MPI_COMM_WORLD, 1);
            }
        }
        if (rank == 0 && round == 0) {
            puts("running");
            fflush(stdout);
        }
        stop = access(argv[1], F_OK) == 0;
        MPI_Allreduce(MPI_IN_PLACE, &stop, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
        usleep(2000);
    }
    if (rank == 0)
        puts("passed");
    return MPI_Finalize();
}
