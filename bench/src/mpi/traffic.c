// Measures the traffic between two MPI ranks:
//
//     traffic BYTES WINDOW SECONDS
//
// Rank 0 prints two lines. "latency_us" is half a round trip of one message, averaged. "messages_s"
// is the rate of sends in windows of WINDOW, each of which rank 1 acknowledges. Each is measured
// for SECONDS after a warm-up. These are the methods of the OSU benchmarks. The latency of long
// messages is left out.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_WINDOW = 64, LONG_MESSAGE = 4096 };

static int rank, bytes, window;

// A message for each place in the window.
static unsigned char *buffers;

static void round_trip(void)
{
    if (rank == 0)
        MPI_Send(buffers, bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(buffers, bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1)
        MPI_Send(buffers, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

static void send_window(void)
{
    MPI_Request requests[MAX_WINDOW];
    for (int i = 0; i < window; i++) {
        if (rank == 0)
            MPI_Isend(buffers + i * bytes, bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
        else
            MPI_Irecv(buffers + i * bytes, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
    }
    MPI_Waitall(window, requests, MPI_STATUSES_IGNORE);
    if (rank == 0)
        MPI_Recv(NULL, 0, MPI_BYTE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else
        MPI_Send(NULL, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

static double time_steps(void (*step)(void), long steps)
{
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (long i = 0; i < steps; i++)
        step();
    double seconds = MPI_Wtime() - start;
    MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    return seconds;
}

// Returns the seconds that a step takes. The warm-up finds how many steps fill the time.
static double measure(void (*step)(void), double seconds)
{
    long steps = 1;
    double warm_up;
    time_steps(step, 1);
    while ((warm_up = time_steps(step, steps)) < seconds / 5)
        steps *= 2;
    steps = 1 + steps * seconds / warm_up;
    return time_steps(step, steps) / steps;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (argc != 4 || (window = atoi(argv[2])) > MAX_WINDOW)
        MPI_Abort(MPI_COMM_WORLD, 2);
    bytes = atoi(argv[1]);
    double seconds = atof(argv[3]);
    buffers = calloc(window, bytes);
    for (int at = 0; rank == 0 && at < window * bytes; at++)
        buffers[at] = at % 251;

    if (bytes < LONG_MESSAGE) {
        double latency = measure(round_trip, seconds) / 2;
        if (rank == 0)
            printf("latency_us %f\n", latency * 1e6);
    }
    double rate = window / measure(send_window, seconds);
    if (rank == 0)
        printf("messages_s %f\n", rate);

    for (int at = 0; at < window * bytes; at++) {
        if (buffers[at] != at % 251) {
            fprintf(stderr, "byte %d is wrong\n", at);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
    return MPI_Finalize();
}
