// The ranks' side of the tests of failures. Each is run alone. A rank prints "ready" when the test
// driver should cause the failure, and "error: " with the cause of each error that it expects.

#include <signal.h>
#include <unistd.h>

#include "harness.h"

// A message this long waits for its receive, so its send cannot complete by itself.
static uint8_t long_message[MIB];

// A tag that no receive matches.
enum { UNMATCHED = 99 };

static void expect_error(struct operation *operation)
{
    CHECK(await(operation) != 0);
    printf("error: %s\n", operation->cause);
}

static void expect_send_to_fail(fi_addr_t to)
{
    struct operation send;
    start_send(&send, long_message, sizeof long_message, to, 7);
    expect_error(&send);
}

// Rank 0 has two partners, which die in turn.
static void partners_are_killed(void)
{
    struct operation directed, wildcard, send;
    uint8_t in[8];
    CHECK_EQUAL(ranks, 3);
    exchange(next, previous, 8, 0);
    exchange(previous, next, 8, 0);
    if (rank == 0) {
        start_receive(&directed, NULL, 0, 1, 1);
        start_receive(&wildcard, in, sizeof in, FI_ADDR_UNSPEC, 2);
        start_send(&send, long_message, sizeof long_message, 1, UNMATCHED);
    }
    barrier();
    if (rank == 1)
        raise(SIGKILL);
    if (rank == 2) {
        exchange(0, 0, 8, 3);
        start_send(&send, patterned(8, 2), 8, 0, 2);
        AWAIT(&send, 0);
        exchange(0, 0, 8, 4);
        while (*shared_number == 0)
            progress();
        raise(SIGKILL);
    }
    expect_error(&directed);
    expect_error(&send);
    expect_send_to_fail(1);
    start_receive(&directed, NULL, 0, 1, 1);
    expect_error(&directed);

    // A receive from any source stays posted for as long as a partner is left.
    exchange(2, 2, 8, 3);
    AWAIT(&wildcard, 0);
    CHECK_PATTERN(in, sizeof in, 2);
    exchange(2, 2, 8, 4);
    start_receive(&wildcard, NULL, 0, FI_ADDR_UNSPEC, 2);
    *shared_number = 1;
    expect_error(&wildcard);
}

// Rank 0 posts its receive when stdin has ended.
static void a_partner_is_killed_before_its_first_message(void)
{
    struct operation receive;
    if (rank == 1)
        raise(SIGKILL);
    CHECK_EQUAL(getchar(), EOF);
    start_receive(&receive, NULL, 0, 1, 7);
    expect_error(&receive);
}

// Every rank waits for operations that only a failure can end.
static void a_daemon_is_killed(void)
{
    struct operation directed, wildcard, send;
    exchange(next, previous, 8, 0);
    start_receive(&directed, NULL, 0, previous, 1);
    start_receive(&wildcard, NULL, 0, FI_ADDR_UNSPEC, 2);
    start_send(&send, long_message, sizeof long_message, next, UNMATCHED);
    barrier();
    puts("ready");
    expect_error(&directed);
    expect_error(&wildcard);
    expect_error(&send);
    // A rank that left now would itself be a cause of the others' errors.
    idle_barrier();
}

// Rank 0 tries to send to rank 1, and to write into its memory.
static void the_target_refuses(void)
{
    uint8_t *memory = blank(sizeof long_message);
    struct operation operation = {0};
    struct fid_mr *region;
    OK(fi_mr_reg(domain, memory, 8, FI_REMOTE_WRITE, 0, 1, 0, &region, NULL));
    if (rank == 1)
        start_receive(&operation, memory, sizeof long_message, FI_ADDR_UNSPEC, 7);
    barrier();
    if (rank == 0) {
        struct iovec local = {long_message, 8};
        struct fi_rma_iov remote = {0, 8, 1};
        struct fi_msg_rma write = {.msg_iov = &local, .iov_count = 1, .addr = 1,
                                   .rma_iov = &remote, .rma_iov_count = 1, .context = &operation};
        POST(fi_writemsg(endpoint, &write, FI_DELIVERY_COMPLETE | FI_COMPLETION));
        expect_error(&operation);
        expect_send_to_fail(1);
    }
    barrier();
    CHECK(rank == 0 || !operation.done);
    CHECK_BLANK(memory, sizeof long_message);
    OK(fi_close(&region->fid));
}

// Rank 1 only supplies an address. Rank 0 sends to it when stdin has ended.
static void the_target_is_replaced(void)
{
    if (rank == 0) {
        puts("ready");
        CHECK_EQUAL(getchar(), EOF);
        expect_send_to_fail(1);
    }
}

const struct test FAILURES_TESTS[] = {
    TEST(partners_are_killed, 0),
    TEST(a_partner_is_killed_before_its_first_message, 0),
    TEST(a_daemon_is_killed, 0),
    TEST(the_target_refuses, 0),
    TEST(the_target_is_replaced, 0),
    {0},
};
