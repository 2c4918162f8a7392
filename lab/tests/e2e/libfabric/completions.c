// Tests of the ways to learn of a completion: counters, blocking reads, and several threads. They
// run on any number of ranks.

#include <pthread.h>
#include <unistd.h>

#include "harness.h"

// A timeout that no test should reach.
enum { FOREVER_MS = 60000 };

// Only the last send asks for a completion. The harness fails on a completion for any other, since
// their contexts are marked as done.
static void counters_count_operations_that_have_no_completion(void)
{
    enum { MESSAGES = 10, LEN = 100 * KIB };
    uint8_t *out = patterned(LEN, 1), *in = blank(MESSAGES * LEN);
    struct operation sends[MESSAGES] = {0}, receives[MESSAGES];
    CHECK_EQUAL(fi_cntr_wait(receive_counter, 1, 10), -FI_ETIMEDOUT);
    barrier();
    for (int i = 0; i < MESSAGES; i++)
        start_receive(&receives[i], in + i * LEN, LEN, previous, 7);
    POST(fi_tinject(endpoint, out, 8, next, 7));
    for (int i = 1; i < MESSAGES; i++) {
        struct iovec iov = {out, i % 2 ? LEN : 8};
        struct fi_msg_tagged message = {
            .msg_iov = &iov, .iov_count = 1, .addr = next, .tag = 7, .context = &sends[i]};
        sends[i].done = i < MESSAGES - 1;
        POST(fi_tsendmsg(endpoint, &message, sends[i].done ? 0 : FI_COMPLETION));
    }
    OK(fi_cntr_wait(receive_counter, MESSAGES, FOREVER_MS));
    OK(fi_cntr_wait(transmit_counter, MESSAGES, FOREVER_MS));
    AWAIT(&sends[MESSAGES - 1], 0);
    for (int i = 0; i < MESSAGES; i++) {
        AWAIT(&receives[i], 0);
        CHECK_PATTERN(in + i * LEN, i % 2 ? LEN : 8, 1);
    }
    CHECK_EQUAL(fi_cntr_read(transmit_counter), MESSAGES);
    CHECK_EQUAL(fi_cntr_read(receive_counter), MESSAGES);
    CHECK_EQUAL(fi_cntr_readerr(receive_counter), 0);

    start_receive(&receives[0], in, 4, previous, 8);
    POST(fi_tinject(endpoint, out, 8, next, 8));
    AWAIT(&receives[0], FI_ETRUNC);
    CHECK_EQUAL(fi_cntr_readerr(receive_counter), 1);
    OK(fi_cntr_set(receive_counter, 100));
    OK(fi_cntr_add(receive_counter, 5));
    CHECK_EQUAL(fi_cntr_read(receive_counter), 105);
    free(out), free(in);
}

static void a_blocking_read_times_out(void)
{
    struct fi_cq_tagged_entry entry;
    double start = seconds_now();
    CHECK_EQUAL(fi_cq_sread(queue, &entry, 1, NULL, 30), -FI_EAGAIN);
    CHECK(seconds_now() - start > 0.025);
}

static void *send_later(void *message)
{
    ssize_t result;
    usleep(30000);
    while ((result = fi_tinject(endpoint, message, 8, next, 7)) == -FI_EAGAIN)
        usleep(100);
    OK(result);
    return NULL;
}

// Another thread sends the message, so a blocked reader must not hold the endpoint's lock.
static void a_blocking_read_returns_when_a_message_arrives(void)
{
    uint8_t out[8], in[8];
    struct fi_cq_tagged_entry entry;
    struct operation receive;
    pthread_t sender;
    fill(out, 8, rank);
    start_receive(&receive, in, 8, previous, 7);
    OK(pthread_create(&sender, NULL, send_later, out));
    CHECK_EQUAL(fi_cq_sread(queue, &entry, 1, NULL, -1), 1);
    CHECK(entry.op_context == &receive);
    CHECK_PATTERN(in, 8, previous);
    OK(pthread_join(sender, NULL));
}

// Signals again and again, since a signal that comes before the read need not end it.
static void *signal_until(void *stop)
{
    while (usleep(20000), !*(atomic_bool *)stop)
        OK(fi_cq_signal(queue));
    return NULL;
}

static void a_signal_ends_a_blocking_read(void)
{
    struct fi_cq_tagged_entry entry;
    atomic_bool stop = false;
    pthread_t signaller;
    OK(pthread_create(&signaller, NULL, signal_until, &stop));
    ssize_t result = fi_cq_sread(queue, &entry, 1, NULL, -1);
    CHECK(result == -FI_EAGAIN || result == -FI_ECANCELED);
    stop = true;
    OK(pthread_join(signaller, NULL));
}

static void *exchange_with_tag(void *tag)
{
    for (size_t i = 0; i < 3 * COUNT(SIZES); i++)
        exchange(next, previous, SIZES[i % COUNT(SIZES)] % MIB, (uintptr_t)tag);
    return NULL;
}

// Any thread may read another's completion.
static void threads_share_an_endpoint_and_its_queue(void)
{
    pthread_t threads[4];
    for (uintptr_t i = 0; i < COUNT(threads); i++)
        OK(pthread_create(&threads[i], NULL, exchange_with_tag, (void *)i));
    for (size_t i = 0; i < COUNT(threads); i++)
        OK(pthread_join(threads[i], NULL));
}

const struct test COMPLETIONS_TESTS[] = {
    TEST(counters_count_operations_that_have_no_completion, COUNTERS),
    TEST(a_blocking_read_times_out, BLOCKING),
    TEST(a_blocking_read_returns_when_a_message_arrives, BLOCKING | THREAD_SAFE),
    TEST(a_signal_ends_a_blocking_read, BLOCKING | THREAD_SAFE),
    TEST(threads_share_an_endpoint_and_its_queue, THREAD_SAFE),
    {0},
};
