// Tests MPI's collective calls. Each is run at several lengths, since an MPI chooses its algorithm
// by the length.

#include "world.h"

// The bytes, or for a reduction the elements, that each rank contributes.
static size_t len;

static void a_broadcast_from_each_root_reaches_all(void)
{
    for (int root = 0; root < ranks; root++) {
        uint8_t *buffer = rank == root ? patterned(len, root) : blank(len);
        MPI_Bcast(buffer, len, MPI_BYTE, root, WORLD);
        CHECK_PATTERN(buffer, len, root);
        free(buffer);
    }
}

static void a_gather_undoes_a_scatter(void)
{
    uint8_t *whole = patterned(len * ranks, 1), *part = blank(len), *gathered = blank(len * ranks);
    MPI_Scatter(whole, len, MPI_BYTE, part, len, MPI_BYTE, 0, WORLD);
    CHECK(memcmp(part, whole + rank * len, len) == 0);
    MPI_Gather(part, len, MPI_BYTE, gathered, len, MPI_BYTE, ranks - 1, WORLD);
    if (rank == ranks - 1)
        CHECK_PATTERN(gathered, len * ranks, 1);
    free(whole), free(part), free(gathered);
}

static void an_all_gather_orders_the_parts_by_rank(void)
{
    uint8_t *out = patterned(len, rank), *in = blank(len * ranks);
    MPI_Allgather(out, len, MPI_BYTE, in, len, MPI_BYTE, WORLD);
    for (int other = 0; other < ranks; other++)
        CHECK_PATTERN(in + other * len, len, other);
    free(out), free(in);
}

static void a_nonblocking_all_to_all_transposes(void)
{
    uint8_t *out = blank(len * ranks), *in = blank(len * ranks);
    MPI_Request request;
    for (int other = 0; other < ranks; other++)
        fill(out + other * len, len, rank * ranks + other);
    MPI_Ialltoall(out, len, MPI_BYTE, in, len, MPI_BYTE, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int other = 0; other < ranks; other++)
        CHECK_PATTERN(in + other * len, len, other * ranks + rank);
    free(out), free(in);
}

static void reductions_sum_every_element(void)
{
    long *own = (long *)blank(len * sizeof(long)), *sums = (long *)blank(len * sizeof(long));
    for (size_t i = 0; i < len; i++)
        own[i] = (i + 1) * (rank + 1);
    MPI_Allreduce(own, sums, len, MPI_LONG, MPI_SUM, WORLD);
    for (size_t i = 0; i < len; i++)
        CHECK_EQUAL(sums[i], (i + 1) * ranks * (ranks + 1) / 2);
    MPI_Scan(own, sums, len, MPI_LONG, MPI_SUM, WORLD);
    for (size_t i = 0; i < len; i++)
        CHECK_EQUAL(sums[i], (i + 1) * (rank + 1) * (rank + 2) / 2);
    free(own), free(sums);
}

// The even ranks and the odd ranks each broadcast among themselves, at the same time.
static void communicators_keep_their_messages_apart(void)
{
    uint8_t *buffer = rank < 2 ? patterned(len, rank) : blank(len);
    MPI_Comm half;
    MPI_Comm_split(WORLD, rank % 2, rank, &half);
    MPI_Bcast(buffer, len, MPI_BYTE, 0, half);
    CHECK_PATTERN(buffer, len, rank % 2);
    MPI_Comm_free(&half);
    free(buffer);
}

int main(void)
{
    const size_t lengths[] = {1, 3000, 300 * KIB + 1};
    join_world(MPI_THREAD_SINGLE);
    for (size_t i = 0; i < COUNT(lengths); i++) {
        len = lengths[i];
        RUN(a_broadcast_from_each_root_reaches_all);
        RUN(a_gather_undoes_a_scatter);
        RUN(an_all_gather_orders_the_parts_by_rank);
        RUN(a_nonblocking_all_to_all_transposes);
        RUN(reductions_sum_every_element);
        RUN(communicators_keep_their_messages_apart);
    }
    return leave_world();
}
