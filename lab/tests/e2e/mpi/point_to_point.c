// Tests MPI's point-to-point calls. In most tests each rank sends to the rank `to` and receives
// from the rank `from`, and the test is repeated for each distance round the ring.

#include "world.h"

static int to, from;

// The lengths of a message that is injected, one that is sent at once, and one that waits for its
// receive.
static const size_t PROTOCOLS[] = {40, 20 * KIB, 200 * KIB};

static MPI_Request start_send(const uint8_t *buffer, size_t len, int tag)
{
    MPI_Request request;
    MPI_Isend(buffer, len, MPI_BYTE, to, tag, WORLD, &request);
    return request;
}

static void exchange_every_size(int receive_first)
{
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        size_t len = SIZES[i];
        uint8_t *out = patterned(len, rank + len), *in = blank(len);
        MPI_Request send, receive;
        MPI_Status status;
        if (receive_first) {
            MPI_Irecv(in, len + GUARD, MPI_BYTE, from, i, WORLD, &receive);
            MPI_Barrier(WORLD);
            send = start_send(out, len, i);
        } else {
            send = start_send(out, len, i);
            MPI_Barrier(WORLD);
            MPI_Irecv(in, len + GUARD, MPI_BYTE, from, i, WORLD, &receive);
        }
        MPI_Wait(&receive, &status);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        CHECK_EQUAL(status.MPI_SOURCE, from);
        CHECK_EQUAL(status.MPI_TAG, i);
        CHECK_EQUAL(received_bytes(&status), len);
        CHECK_PATTERN(in, len, from + len);
        CHECK_BLANK(in + len, GUARD);
        free(out), free(in);
    }
}

static void expected_messages_of_every_size_arrive(void)
{
    exchange_every_size(1);
}

static void unexpected_messages_of_every_size_arrive(void)
{
    exchange_every_size(0);
}

static void short_messages_do_not_overtake_long_ones(void)
{
    enum { MESSAGES = 30 };
    uint8_t *out[MESSAGES], *in = blank(PROTOCOLS[2]);
    MPI_Request sends[MESSAGES];
    for (int i = 0; i < MESSAGES; i++) {
        size_t len = PROTOCOLS[2 - i % 3];
        sends[i] = start_send(out[i] = patterned(len, i), len, 0);
    }
    for (int i = 0; i < MESSAGES; i++) {
        MPI_Status status;
        MPI_Recv(in, PROTOCOLS[2], MPI_BYTE, from, i % 2 ? 0 : MPI_ANY_TAG, WORLD, &status);
        CHECK_EQUAL(received_bytes(&status), PROTOCOLS[2 - i % 3]);
        CHECK_PATTERN(in, PROTOCOLS[2 - i % 3], i);
    }
    for (int i = 0; i < MESSAGES; i++)
        MPI_Wait(&sends[i], MPI_STATUS_IGNORE), free(out[i]);
    free(in);
}

static void many_unexpected_messages_are_received_in_reverse(void)
{
    enum { MESSAGES = 2000, STRIDE = 1000 };
    static MPI_Request sends[MESSAGES];
    uint8_t *out = blank(MESSAGES * STRIDE), in[STRIDE];
    for (int i = 0; i < MESSAGES; i++) {
        fill(out + i * STRIDE, i % STRIDE, i);
        sends[i] = start_send(out + i * STRIDE, i % STRIDE, i);
    }
    for (int i = MESSAGES - 1; i >= 0; i--) {
        MPI_Status status;
        MPI_Recv(in, STRIDE, MPI_BYTE, from, i, WORLD, &status);
        CHECK_EQUAL(received_bytes(&status), i % STRIDE);
        CHECK_PATTERN(in, i % STRIDE, i);
    }
    for (int i = 0; i < MESSAGES; i++)
        MPI_Wait(&sends[i], MPI_STATUS_IGNORE);
    free(out);
}

static void a_probe_reports_a_message_and_leaves_it(void)
{
    for (size_t i = 0; i < COUNT(PROTOCOLS); i++) {
        size_t len = PROTOCOLS[i];
        uint8_t *out = patterned(len, rank), *in = blank(len);
        MPI_Request send = start_send(out, len, 7);
        MPI_Status status;
        int found;
        MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_SOURCE == from && status.MPI_TAG == 7);
        CHECK_EQUAL(received_bytes(&status), len);
        MPI_Iprobe(from, 8, WORLD, &found, &status);
        CHECK(!found);
        MPI_Iprobe(from, 7, WORLD, &found, &status);
        CHECK(found);
        MPI_Recv(in, len, MPI_BYTE, from, 7, WORLD, &status);
        CHECK_PATTERN(in, len, from);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        free(out), free(in);
    }
}

static void a_matched_probe_hides_its_message_from_other_receives(void)
{
    for (size_t i = 0; i < COUNT(PROTOCOLS); i++) {
        size_t len = PROTOCOLS[i];
        uint8_t *first = patterned(len, 1), *second = patterned(len, 2), *in = blank(len);
        MPI_Request sends[2];
        MPI_Message message;
        MPI_Status status, statuses[2];
        sends[0] = start_send(first, len, 7);
        sends[1] = start_send(second, len, 7);
        MPI_Mprobe(from, 7, WORLD, &message, &status);
        CHECK_EQUAL(received_bytes(&status), len);
        MPI_Recv(in, len, MPI_BYTE, from, 7, WORLD, &status);
        CHECK_PATTERN(in, len, 2);
        MPI_Mrecv(in, len, MPI_BYTE, &message, &status);
        CHECK_PATTERN(in, len, 1);
        MPI_Waitall(2, sends, statuses);
        free(first), free(second), free(in);
    }
}

static void a_cancelled_receive_takes_no_message(void)
{
    int unused = -1, in, cancelled;
    MPI_Request receive;
    MPI_Status status;
    MPI_Irecv(&unused, 1, MPI_INT, from, 7, WORLD, &receive);
    MPI_Cancel(&receive);
    MPI_Wait(&receive, &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(cancelled);
    MPI_Barrier(WORLD);
    MPI_Sendrecv(&rank, 1, MPI_INT, to, 7, &in, 1, MPI_INT, from, 7, WORLD, &status);
    CHECK(in == from && unused == -1);
}

static void a_message_that_is_too_long_is_truncated(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (size_t i = 0; i < COUNT(PROTOCOLS); i++) {
        size_t len = PROTOCOLS[i], room = len / 2;
        uint8_t *out = patterned(len, rank), *in = blank(len);
        MPI_Request send = start_send(out, len, 7);
        int class;
        MPI_Error_class(MPI_Recv(in, room, MPI_BYTE, from, 7, WORLD, MPI_STATUS_IGNORE), &class);
        CHECK_EQUAL(class, MPI_ERR_TRUNCATE);
        CHECK_BLANK(in + room, len - room);
        CHECK_EQUAL(MPI_Wait(&send, MPI_STATUS_IGNORE), MPI_SUCCESS);
        free(out), free(in);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void a_synchronous_send_waits_for_its_receive(void)
{
    for (size_t i = 0; i < COUNT(PROTOCOLS); i++) {
        size_t len = PROTOCOLS[i];
        uint8_t *out = patterned(len, rank), *in = blank(len);
        MPI_Request send;
        int done;
        MPI_Issend(out, len, MPI_BYTE, to, 7, WORLD, &send);
        MPI_Probe(from, 7, WORLD, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
        MPI_Test(&send, &done, MPI_STATUS_IGNORE);
        CHECK(!done);
        MPI_Barrier(WORLD);
        MPI_Recv(in, len, MPI_BYTE, from, 7, WORLD, MPI_STATUS_IGNORE);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        CHECK_PATTERN(in, len, from);
        free(out), free(in);
    }
}

static void a_strided_message_fills_only_its_blocks(void)
{
    enum { BLOCKS = 1000, BLOCK = 100, STRIDE = 150 };
    uint8_t *out = blank(BLOCKS * STRIDE), *in = blank(BLOCKS * STRIDE);
    MPI_Datatype strided;
    MPI_Type_vector(BLOCKS, BLOCK, STRIDE, MPI_BYTE, &strided);
    MPI_Type_commit(&strided);
    for (int block = 0; block < BLOCKS; block++)
        fill(out + block * STRIDE, STRIDE, rank + block);
    MPI_Sendrecv(out, 1, strided, to, 7, in, 1, strided, from, 7, WORLD, MPI_STATUS_IGNORE);
    for (int block = 0; block < BLOCKS; block++) {
        CHECK_PATTERN(in + block * STRIDE, BLOCK, from + block);
        CHECK_BLANK(in + block * STRIDE + BLOCK, STRIDE - BLOCK);
    }
    MPI_Type_free(&strided);
    free(out), free(in);
}

// Every rank sends a series of messages to every rank, and receives with both wildcards.
static void wildcards_keep_each_senders_order(void)
{
    enum { SERIES = 12 };
    uint8_t *out[SERIES], *in = blank(PROTOCOLS[2]);
    MPI_Request sends[SERIES][ranks];
    int next[ranks];
    memset(next, 0, sizeof next);
    for (int i = 0; i < SERIES; i++) {
        out[i] = patterned(PROTOCOLS[i % 3], rank * SERIES + i);
        for (to = 0; to < ranks; to++)
            sends[i][to] = start_send(out[i], PROTOCOLS[i % 3], i);
    }
    for (int left = SERIES * ranks; left > 0; left--) {
        MPI_Status status;
        MPI_Recv(in, PROTOCOLS[2], MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        int i = next[status.MPI_SOURCE]++;
        CHECK_EQUAL(status.MPI_TAG, i);
        CHECK_EQUAL(received_bytes(&status), PROTOCOLS[i % 3]);
        CHECK_PATTERN(in, PROTOCOLS[i % 3], status.MPI_SOURCE * SERIES + i);
    }
    for (int i = 0; i < SERIES; i++) {
        for (to = 0; to < ranks; to++)
            MPI_Wait(&sends[i][to], MPI_STATUS_IGNORE);
        free(out[i]);
    }
    free(in);
}

int main(void)
{
    join_world(MPI_THREAD_SINGLE);
    for (int distance = 0; distance < ranks; distance++) {
        to = ring(distance), from = ring(-distance);
        RUN(expected_messages_of_every_size_arrive);
        RUN(unexpected_messages_of_every_size_arrive);
        RUN(short_messages_do_not_overtake_long_ones);
        RUN(many_unexpected_messages_are_received_in_reverse);
        RUN(a_probe_reports_a_message_and_leaves_it);
        RUN(a_matched_probe_hides_its_message_from_other_receives);
        RUN(a_cancelled_receive_takes_no_message);
        RUN(a_message_that_is_too_long_is_truncated);
        RUN(a_synchronous_send_waits_for_its_receive);
        RUN(a_strided_message_fills_only_its_blocks);
    }
    RUN(wildcards_keep_each_senders_order);
    return leave_world();
}
