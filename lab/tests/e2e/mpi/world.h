// The frame of an MPI test program. A failed check or MPI call ends the job. Rank 0 prints each
// test's name when all ranks have passed it, and "passed" at the end.

#pragma once

#include <mpi.h>

#include "../check.h"

#define WORLD MPI_COMM_WORLD

#define RUN(test)                     \
    do {                              \
        test();                       \
        MPI_Barrier(WORLD);           \
        if (rank == 0)                \
            printf("ok %s\n", #test); \
    } while (0)

static int rank, ranks;

static inline void join_world(int threading)
{
    int provided;
    setlinebuf(stdout);
    MPI_Init_thread(NULL, NULL, threading, &provided);
    CHECK(provided >= threading);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(ranks > 1);
}

static inline int leave_world(void)
{
    MPI_Finalize();
    if (rank == 0)
        puts("passed");
    return 0;
}

// The rank that is `distance` places further round the ring of all ranks. The distances from 0 to
// `ranks - 1` reach the rank itself, the ranks on its node, and those on other nodes.
static inline int ring(int distance)
{
    return (rank + ranks + distance) % ranks;
}

static inline int received_bytes(const MPI_Status *status)
{
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    return count;
}
