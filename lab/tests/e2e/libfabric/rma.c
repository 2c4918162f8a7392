// Tests of remote reads, writes and atomics. Each rank is the target of the previous one, so they
// run on any number of ranks. A rank chooses its keys, and a remote address is an offset.

#include "harness.h"

#define READ_WRITE (FI_REMOTE_READ | FI_REMOTE_WRITE)

// Where in a region the transfers go. It is odd, so that nothing is aligned.
enum { OFFSET = 13 };

enum { KEY = 1, READ_ONLY_KEY, WRITE_ONLY_KEY, CLOSED_KEY, UNKNOWN_KEY };

static struct fid_mr *expose(void *memory, size_t len, uint64_t access, uint64_t key)
{
    struct fid_mr *region;
    OK(fi_mr_reg(domain, memory, len, access, 0, key, 0, &region, NULL));
    CHECK_EQUAL(fi_mr_key(region), key);
    barrier();
    return region;
}

// Each of these three carries out one operation at the next rank, and returns its error number.

static int write_remote(void *buffer, size_t len, uint64_t offset, uint64_t key)
{
    struct operation write = {0};
    struct iovec local = {buffer, len};
    struct fi_rma_iov remote = {offset, len, key};
    struct fi_msg_rma message = {.msg_iov = &local, .iov_count = 1, .addr = next,
                                 .rma_iov = &remote, .rma_iov_count = 1, .context = &write};
    POST(fi_writemsg(endpoint, &message, FI_DELIVERY_COMPLETE | FI_COMPLETION));
    return await(&write);
}

static int read_remote(void *buffer, size_t len, uint64_t offset, uint64_t key)
{
    struct operation read = {0};
    POST(fi_read(endpoint, buffer, len, NULL, next, offset, key, &read));
    return await(&read);
}

static int fetch_and_add(uint64_t addend, void *before, uint64_t offset, uint64_t key)
{
    struct operation add = {0};
    POST(fi_fetch_atomic(endpoint, &addend, 1, NULL, before, NULL, next, offset, key, FI_UINT64,
                         FI_SUM, &add));
    return await(&add);
}

static void writes_and_reads_of_every_size_touch_only_their_range(void)
{
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        size_t len = SIZES[i];
        uint8_t *memory = blank(OFFSET + len), *out = patterned(len, rank), *in = blank(len);
        struct fid_mr *region = expose(memory, OFFSET + len, READ_WRITE, KEY);
        CHECK_EQUAL(write_remote(out, len, OFFSET, KEY), 0);
        barrier();
        CHECK_BLANK(memory, OFFSET);
        CHECK_PATTERN(memory + OFFSET, len, previous);
        CHECK_BLANK(memory + OFFSET + len, GUARD);
        CHECK_EQUAL(read_remote(in, len, OFFSET, KEY), 0);
        CHECK_PATTERN(in, len, rank);
        CHECK_BLANK(in + len, GUARD);
        barrier();
        OK(fi_close(&region->fid));
        free(memory), free(out), free(in);
    }
}

static void an_access_outside_what_was_registered_fails_and_touches_nothing(void)
{
    enum { LEN = 256 * KIB };
    uint8_t *memory = patterned(LEN, 1), *local = blank(LEN + 1);
    struct fid_mr *regions[] = {
        expose(memory, LEN, READ_WRITE, KEY),
        expose(memory, LEN, FI_REMOTE_READ, READ_ONLY_KEY),
        expose(memory, LEN, FI_REMOTE_WRITE, WRITE_ONLY_KEY),
    };
    OK(fi_close(&expose(memory, LEN, READ_WRITE, CLOSED_KEY)->fid));
    barrier();
    const struct {
        size_t len;
        uint64_t offset, key;
    } refused[] = {
        {8, 0, UNKNOWN_KEY}, {LEN, 0, UNKNOWN_KEY}, {8, 0, CLOSED_KEY}, {8, LEN, KEY},
        {16, LEN - 8, KEY},  {LEN + 1, 0, KEY},     {LEN, 1, KEY},      {8, UINT64_MAX - 7, KEY},
    };
    for (size_t i = 0; i < COUNT(refused); i++) {
        size_t len = refused[i].len;
        uint64_t offset = refused[i].offset, key = refused[i].key;
        CHECK_THAT(write_remote(local, len, offset, key) != 0, "write %zu succeeded", i);
        CHECK_THAT(read_remote(local, len, offset, key) != 0, "read %zu succeeded", i);
        if (len == 8)
            CHECK_THAT(fetch_and_add(1, local, offset, key) != 0, "atomic %zu succeeded", i);
    }
    CHECK(write_remote(local, 8, 0, READ_ONLY_KEY) != 0);
    CHECK(write_remote(local, LEN, 0, READ_ONLY_KEY) != 0);
    CHECK(read_remote(local, 8, 0, WRITE_ONLY_KEY) != 0);
    CHECK(fetch_and_add(1, local, 0, READ_ONLY_KEY) != 0);
    CHECK(fetch_and_add(1, local, 0, WRITE_ONLY_KEY) != 0);
    barrier();
    CHECK_BLANK(local, LEN + 1);
    CHECK_PATTERN(memory, LEN, 1);
    CHECK_BLANK(memory + LEN, GUARD);

    // The refusals have not harmed the endpoint.
    CHECK_EQUAL(read_remote(local, LEN, 0, READ_ONLY_KEY), 0);
    CHECK_PATTERN(local, LEN, 1);
    barrier();
    for (size_t i = 0; i < COUNT(regions); i++)
        OK(fi_close(&regions[i]->fid));
    free(memory), free(local);
}

static void fetching_atomics_return_the_old_value_and_store_the_new(void)
{
    // Each step starts from what the one before it left.
    const struct {
        enum fi_op op;
        int32_t operand, compare, after;
    } steps[] = {
        {FI_ATOMIC_WRITE, 6, 0, 6}, {FI_SUM, -10, 0, -4},  {FI_PROD, 3, 0, -12},
        {FI_MAX, 5, 0, 5},          {FI_MIN, -1, 0, -1},   {FI_BAND, 12, 0, 12},
        {FI_BOR, 5, 0, 13},         {FI_BXOR, 6, 0, 11},   {FI_ATOMIC_READ, 0, 0, 11},
        {FI_CSWAP, 20, 10, 11},     {FI_CSWAP, 20, 11, 20}, {FI_CSWAP_NE, 30, 20, 20},
        {FI_MSWAP, 3, 7, 19},       {FI_LAND, 9, 0, 1},    {FI_LXOR, 9, 0, 0},
        {FI_LOR, 9, 0, 1},
    };
    int32_t memory[3] = {-7, 0, -7}, expected = 0, before;
    struct fid_mr *region = expose(memory, sizeof memory, READ_WRITE, KEY);
    for (size_t i = 0; i < COUNT(steps); i++) {
        struct operation atomic = {0};
        if (steps[i].op >= FI_CSWAP)
            POST(fi_compare_atomic(endpoint, &steps[i].operand, 1, NULL, &steps[i].compare, NULL,
                                   &before, NULL, next, 4, KEY, FI_INT32, steps[i].op, &atomic));
        else
            POST(fi_fetch_atomic(endpoint, &steps[i].operand, 1, NULL, &before, NULL, next, 4, KEY,
                                 FI_INT32, steps[i].op, &atomic));
        AWAIT(&atomic, 0);
        CHECK_THAT(before == expected, "step %zu found %d, not %d", i, before, expected);
        expected = steps[i].after;
    }
    barrier();
    CHECK(memory[0] == -7 && memory[1] == expected && memory[2] == -7);
    OK(fi_close(&region->fid));
}

static void the_longest_atomic_sums_from_all_ranks_add_up(void)
{
    enum { ROUNDS = 20 };
    size_t count;
    OK(fi_atomicvalid(endpoint, FI_DOUBLE, FI_SUM, &count));
    CHECK(count * sizeof(double) >= 512);
    double *sums = calloc(count, sizeof(double)), *own = calloc(count, sizeof(double));
    CHECK(sums && own);
    for (size_t i = 0; i < count; i++)
        own[i] = i + 0.5;
    struct fid_mr *region = expose(sums, count * sizeof(double), READ_WRITE, KEY);
    for (int round = 0; round < ROUNDS; round++) {
        struct operation add = {0};
        struct fi_ioc local = {own, count};
        struct fi_rma_ioc remote = {0, count, KEY};
        struct fi_msg_atomic message = {
            .msg_iov = &local, .iov_count = 1, .addr = 0, .rma_iov = &remote, .rma_iov_count = 1,
            .datatype = FI_DOUBLE, .op = FI_SUM, .context = &add};
        POST(fi_atomicmsg(endpoint, &message, FI_DELIVERY_COMPLETE | FI_COMPLETION));
        AWAIT(&add, 0);
    }
    barrier();
    for (size_t i = 0; i < count; i++)
        CHECK(sums[i] == (rank == 0 ? own[i] * ROUNDS * ranks : 0));
    OK(fi_close(&region->fid));
    free(sums), free(own);
}

const struct test RMA_TESTS[] = {
    TEST(writes_and_reads_of_every_size_touch_only_their_range, 0),
    TEST(an_access_outside_what_was_registered_fails_and_touches_nothing, 0),
    TEST(fetching_atomics_return_the_old_value_and_store_the_new, 0),
    TEST(the_longest_atomic_sums_from_all_ranks_add_up, 0),
    {0},
};
