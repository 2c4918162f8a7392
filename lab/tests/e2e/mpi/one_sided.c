// Tests MPI's one-sided calls, with fences and with locks.

#include "world.h"

// Where in a window the transfers go. It is odd, so that nothing is aligned.
enum { OFFSET = 13 };

// How often each rank updates a shared counter.
enum { UPDATES = 20 };

// Whether an epoch is opened and closed by locks. Otherwise fences do that.
static int with_locks;

// Creates a window on memory whose contents the caller has set.
static MPI_Win expose(void *memory, size_t len)
{
    MPI_Win window;
    MPI_Win_create(memory, len, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Barrier(WORLD);
    return window;
}

static void open_epoch(MPI_Win window)
{
    if (with_locks)
        MPI_Win_lock_all(0, window);
    else
        MPI_Win_fence(0, window);
}

// Returns when all ranks' calls are complete, and their effects can be seen in this rank's memory.
static void close_epoch(MPI_Win window)
{
    if (with_locks) {
        MPI_Win_unlock_all(window);
        MPI_Barrier(WORLD);
        MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, window);
        MPI_Win_unlock(rank, window);
    } else {
        MPI_Win_fence(0, window);
    }
}

static void a_put_of_every_size_writes_only_its_range(void)
{
    size_t longest = SIZES[COUNT(SIZES) - 1];
    uint8_t *memory = blank(OFFSET + longest);
    MPI_Win window = expose(memory, OFFSET + longest + GUARD);
    for (int distance = 0; distance < ranks; distance++) {
        for (size_t i = 0; i < COUNT(SIZES); i++) {
            size_t len = SIZES[i];
            uint8_t *out = patterned(len, rank + len);
            open_epoch(window);
            MPI_Put(out, len, MPI_BYTE, ring(distance), OFFSET, len, MPI_BYTE, window);
            close_epoch(window);
            CHECK_BLANK(memory, OFFSET);
            CHECK_PATTERN(memory + OFFSET, len, ring(-distance) + len);
            CHECK_BLANK(memory + OFFSET + len, GUARD);
            memset(memory + OFFSET, BLANK, len);
            MPI_Barrier(WORLD);
            free(out);
        }
    }
    MPI_Win_free(&window);
    free(memory);
}

static void a_get_of_every_size_reads_its_range(void)
{
    size_t longest = SIZES[COUNT(SIZES) - 1];
    uint8_t *memory = blank(OFFSET + longest);
    fill(memory + OFFSET, longest, rank);
    MPI_Win window = expose(memory, OFFSET + longest);
    for (int distance = 0; distance < ranks; distance++) {
        for (size_t i = 0; i < COUNT(SIZES); i++) {
            size_t len = SIZES[i];
            uint8_t *in = blank(len);
            open_epoch(window);
            MPI_Get(in, len, MPI_BYTE, ring(distance), OFFSET, len, MPI_BYTE, window);
            close_epoch(window);
            CHECK_PATTERN(in, len, ring(distance));
            CHECK_BLANK(in + len, GUARD);
            free(in);
        }
    }
    MPI_Win_free(&window);
    free(memory);
}

// The counts lie on both sides of the provider's longest atomic operation, which is 512 bytes.
static void concurrent_accumulates_all_count(void)
{
    const int counts[] = {1, 64, 65, 20000};
    for (size_t i = 0; i < COUNT(counts); i++) {
        int count = counts[i];
        long *sums = calloc(count, sizeof(long)), *own = calloc(count, sizeof(long));
        CHECK(sums && own);
        for (int at = 0; at < count; at++)
            own[at] = (at + 1) * (rank + 1);
        MPI_Win window = expose(sums, count * sizeof(long));
        open_epoch(window);
        for (int target = 0; target < ranks; target++)
            MPI_Accumulate(own, count, MPI_LONG, target, 0, count, MPI_LONG, MPI_SUM, window);
        close_epoch(window);
        for (int at = 0; at < count; at++)
            CHECK_EQUAL(sums[at], (at + 1) * ranks * (ranks + 1) / 2);
        MPI_Win_free(&window);
        free(sums), free(own);
    }
}

static void fetch_and_add_returns_each_value_once(void)
{
    long counter = 0, one = 1, fetched[UPDATES];
    int total = ranks * UPDATES, seen[total];
    MPI_Win window = expose(&counter, sizeof counter);
    open_epoch(window);
    for (int i = 0; i < UPDATES; i++)
        MPI_Fetch_and_op(&one, &fetched[i], MPI_LONG, 0, 0, MPI_SUM, window);
    close_epoch(window);
    CHECK_EQUAL(counter, rank == 0 ? total : 0);
    memset(seen, 0, sizeof seen);
    for (int i = 0; i < UPDATES; i++) {
        CHECK(fetched[i] >= 0 && fetched[i] < total);
        seen[fetched[i]]++;
    }
    MPI_Allreduce(MPI_IN_PLACE, seen, total, MPI_INT, MPI_SUM, WORLD);
    for (int value = 0; value < total; value++)
        CHECK_EQUAL(seen[value], 1);
    MPI_Win_free(&window);
}

static void compare_and_swap_has_one_winner(void)
{
    for (int target = 0; target < ranks; target++) {
        long owner = -1, nobody = -1, own = rank, before;
        MPI_Win window = expose(&owner, sizeof owner);
        open_epoch(window);
        MPI_Compare_and_swap(&own, &nobody, &before, MPI_LONG, target, 0, window);
        close_epoch(window);
        MPI_Win_free(&window);
        MPI_Bcast(&owner, 1, MPI_LONG, target, WORLD);
        CHECK(owner >= 0 && owner < ranks);
        CHECK_EQUAL(before, owner == rank ? nobody : owner);
    }
}

static void an_exclusive_lock_protects_a_read_and_a_write(void)
{
    long counter = 0, value;
    MPI_Win window = expose(&counter, sizeof counter);
    for (int i = 0; i < UPDATES; i++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Get(&value, 1, MPI_LONG, 0, 0, 1, MPI_LONG, window);
        MPI_Win_flush(0, window);
        value++;
        MPI_Put(&value, 1, MPI_LONG, 0, 0, 1, MPI_LONG, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Barrier(WORLD);
    MPI_Win_free(&window);
    CHECK_EQUAL(counter, rank == 0 ? ranks * UPDATES : 0);
}

int main(void)
{
    join_world(MPI_THREAD_SINGLE);
    for (with_locks = 0; with_locks < 2; with_locks++) {
        RUN(a_put_of_every_size_writes_only_its_range);
        RUN(a_get_of_every_size_reads_its_range);
        RUN(concurrent_accumulates_all_count);
        RUN(fetch_and_add_returns_each_value_once);
        RUN(compare_and_swap_has_one_winner);
    }
    RUN(an_exclusive_lock_protects_a_read_and_a_write);
    return leave_world();
}
