// Tests that a rank's partners cost it no descriptors, and that a slow one holds up nobody else.

#include <dirent.h>

#include "harness.h"

static int open_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    CHECK(folder);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static void partners_cost_no_descriptors(void)
{
    exchange(next, previous, 8, 0);
    int with_neighbours = open_descriptors();
    for (int distance = 2; distance < ranks; distance++)
        exchange((rank + distance) % ranks, (rank + ranks - distance) % ranks, 100 * KIB, distance);
    CHECK_EQUAL(open_descriptors(), with_neighbours);
}

enum {
    // Short enough to be sent without waiting for a receive.
    FLOOD_LEN = 32 * KIB,
    // More than may be buffered for a rank that does not read.
    FLOOD_LIMIT = 128 * MIB / FLOOD_LEN,
};

// Sends to rank 1 until a send has not completed for a while. Returns how many sends were posted,
// of which `last` may be unfinished.
static long flood(struct operation *last, uint8_t *buffer)
{
    for (long sent = 0;; sent++) {
        CHECK_THAT(sent < FLOOD_LIMIT, "nothing holds back the sender");
        double deadline = seconds_now() + 0.2;
        ssize_t result;
        *last = (struct operation){0};
        fill(buffer, FLOOD_LEN, sent);
        while ((result = fi_tsend(endpoint, buffer, FLOOD_LEN, NULL, 1, 7, last)) == -FI_EAGAIN) {
            if (seconds_now() > deadline) {
                last->done = true;
                return sent;
            }
            progress();
        }
        OK(result);
        while (!last->done) {
            if (seconds_now() > deadline)
                return sent + 1;
            progress();
        }
        AWAIT(last, 0);
    }
}

// Rank 0 floods rank 1, which does not call the provider. Then ranks 2 and 3, on the same two
// nodes, talk to each other. At last rank 1 reads everything.
static void a_rank_that_stops_reading_stalls_only_its_senders(void)
{
    uint8_t *buffer = blank(FLOOD_LEN);
    struct operation operation;
    void (*meet)(void) = rank == 0 ? barrier : idle_barrier;
    CHECK_EQUAL(ranks, 4);
    if (rank < 2)
        exchange(rank ^ 1, rank ^ 1, 8, 0);
    barrier();
    if (rank == 0)
        *shared_number = flood(&operation, buffer);
    meet();
    for (size_t i = 0; rank >= 2 && i < COUNT(SIZES); i++)
        exchange(rank ^ 1, rank ^ 1, SIZES[i], 0);
    meet();
    if (rank == 0)
        AWAIT(&operation, 0);
    for (long i = 0; rank == 1 && i < *shared_number; i++) {
        start_receive(&operation, buffer, FLOOD_LEN, 0, 7);
        AWAIT(&operation, 0);
        CHECK_PATTERN(buffer, FLOOD_LEN, i);
    }
    free(buffer);
}

const struct test SCALE_TESTS[] = {
    TEST(partners_cost_no_descriptors, 0),
    TEST(a_rank_that_stops_reading_stalls_only_its_senders, 0),
    {0},
};
