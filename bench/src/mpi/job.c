// A parallel job of two MPI ranks. In each step a rank computes, and exchanges a message with the
// other. The job ends with a sum over its ranks.
//
//     job size BYTES SHARE SECONDS
//
// prints "size STEPS ITERATIONS": the job that, run alone, takes SECONDS and spends SHARE of that
// on communication.
//
//     job run BYTES STEPS ITERATIONS START END
//
// prints "ready", runs once it can lock the file START, prints "ran" with the monotonic clock's
// seconds at its start and its end, and leaves once it can lock the file END. So no job's MPI_Init
// or MPI_Finalize competes with another's steps.

#include <fcntl.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>

enum { MAX_BYTES = 1 << 16 };

static int rank, bytes;

static void require(int condition, const char *failure)
{
    if (!condition) {
        fprintf(stderr, "%s\n", failure);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// Burns CPU time in proportion to `iterations`, and touches no memory.
static uint64_t compute(uint64_t value, long iterations)
{
    for (long i = 0; i < iterations; i++)
        value = (value ^ value >> 29) * 0x9e3779b97f4a7c15 | 1;
    return value;
}

// Runs the job, and returns the seconds that this rank spent computing.
static double run(long steps, long iterations)
{
    static unsigned char out[MAX_BYTES], in[MAX_BYTES];
    uint64_t value = 1, sum;
    double computing = 0;
    for (long step = 0; step < steps; step++) {
        double start = now();
        value = compute(value + step, iterations);
        memset(out, value >> 56, bytes);
        computing += now() - start;
        MPI_Sendrecv(out, bytes, MPI_BYTE, !rank, 0, in, bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        require(memcmp(in, out, bytes) == 0, "a wrong message");
    }
    MPI_Allreduce(&value, &sum, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    require(sum == 2 * value, "the ranks' sums differ");
    return computing;
}

static double median_of_three(const double *values)
{
    double low = values[0] < values[1] ? values[0] : values[1], high = values[0] + values[1] - low;
    return values[2] < low ? low : values[2] > high ? high : values[2];
}

// A message costs more after some computing than in a tight loop, so the size is refined over
// several passes. Rank 0's measurements decide.
static void print_size(double share, double seconds)
{
    long size[2] = {300, 10000};
    for (int pass = 0; pass < 4; pass++) {
        double exchanges[3], computations[3];
        for (int i = 0; i < 3; i++) {
            MPI_Barrier(MPI_COMM_WORLD);
            double start = now(), computing = run(size[0], size[1]);
            exchanges[i] = (now() - start - computing) / size[0];
            computations[i] = computing / size[0] / size[1];
        }
        double step = median_of_three(exchanges) / share;
        size[0] = 1 + seconds / step;
        size[1] = 1 + step * (1 - share) / median_of_three(computations);
        MPI_Bcast(size, 2, MPI_LONG, 0, MPI_COMM_WORLD);
    }
    if (rank == 0)
        printf("size %ld %ld\n", size[0], size[1]);
}

// Sleeps until the benchmark has unlocked a file.
static void wait_for(const char *path)
{
    require(flock(open(path, O_RDONLY), LOCK_SH) == 0, "cannot lock a file");
}

int main(int argc, char **argv)
{
    setlinebuf(stdout);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    require(argc >= 5 && (bytes = atoi(argv[2])) <= MAX_BYTES, "wrong arguments");
    if (strcmp(argv[1], "size") == 0) {
        print_size(atof(argv[3]), atof(argv[4]));
        return MPI_Finalize();
    }
    require(argc == 7, "wrong arguments");
    // The first messages set up the connection.
    run(2, 0);
    if (rank == 0)
        puts("ready");
    wait_for(argv[5]);
    double start = now();
    run(atol(argv[3]), atol(argv[4]));
    if (rank == 0)
        printf("ran %f %f\n", start, now());
    wait_for(argv[6]);
    return MPI_Finalize();
}
