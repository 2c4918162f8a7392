// Tests of sending and matching. Each rank sends to the next and receives from the previous one, so
// they run on any number of ranks.

#include "harness.h"

// The lengths of a message that is sent at once, and of one that waits for its receive.
static const size_t PROTOCOLS[] = {300, 200 * KIB};

static void tagged_messages_of_every_size_arrive(void)
{
    for (size_t i = 0; i < COUNT(SIZES); i++)
        exchange(next, previous, SIZES[i], UINT64_MAX - i);
}

static void untagged_messages_carry_data_and_pass_a_tagged_receive(void)
{
    struct operation tagged = {0};
    POST(fi_trecv(endpoint, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, UINT64_MAX, &tagged));
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        size_t len = SIZES[i];
        uint8_t *out = patterned(len, i), *in = blank(len);
        struct operation send = {0}, receive = {0};
        POST(fi_recv(endpoint, in, len, NULL, FI_ADDR_UNSPEC, &receive));
        POST(fi_senddata(endpoint, out, len, NULL, 0xfeed0000 + i, next, &send));
        AWAIT(&receive, 0);
        AWAIT(&send, 0);
        CHECK_EQUAL(send.entry.flags & (FI_MSG | FI_TAGGED | FI_SEND), FI_MSG | FI_SEND);
        CHECK_EQUAL(receive.entry.flags, FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA);
        CHECK_EQUAL(receive.entry.data, 0xfeed0000 + i);
        CHECK_EQUAL(receive.entry.len, len);
        CHECK_PATTERN(in, len, i);
        free(out), free(in);
    }
    OK(fi_cancel(&endpoint->fid, &tagged));
    AWAIT(&tagged, FI_ECANCELED);
}

static void injected_messages_are_copied_and_stay_in_order(void)
{
    enum { MESSAGES = 1000 };
    size_t limit = info->tx_attr->inject_size;
    uint8_t *buffer = blank(limit);
    for (size_t i = 0; i < MESSAGES; i++) {
        fill(buffer, limit - i % limit, i);
        POST(fi_tinject(endpoint, buffer, limit - i % limit, next, 0x700 + i % 256));
    }
    for (size_t i = 0; i < MESSAGES; i++) {
        struct operation receive = {0};
        POST(fi_trecv(endpoint, buffer, limit, NULL, previous, 0x700, 0xff, &receive));
        AWAIT(&receive, 0);
        CHECK_EQUAL(receive.entry.tag, 0x700 + i % 256);
        CHECK_EQUAL(receive.entry.len, limit - i % limit);
        CHECK_PATTERN(buffer, receive.entry.len, i);
    }
    free(buffer);
}

// The two sides cut the message in different places, and one piece is empty.
static void iovecs_are_gathered_and_scattered(void)
{
    for (size_t i = 0; i < COUNT(PROTOCOLS); i++) {
        size_t len = PROTOCOLS[i], cuts[] = {0, 7, 7, len / 2, len}, thirds = len / 3;
        uint8_t *whole = patterned(len, rank), *expected = patterned(len, previous);
        struct iovec out[4], in[4];
        for (int piece = 0; piece < 4; piece++) {
            size_t out_len = cuts[piece + 1] - cuts[piece];
            out[piece] = (struct iovec){blank(out_len), out_len};
            memcpy(out[piece].iov_base, whole + cuts[piece], out_len);
            in[piece] = (struct iovec){blank(thirds), thirds};
        }
        struct operation send = {0}, receive = {0};
        POST(fi_trecvv(endpoint, in, NULL, 4, previous, i, 0, &receive));
        POST(fi_tsendv(endpoint, out, NULL, 4, next, i, &send));
        AWAIT(&receive, 0);
        AWAIT(&send, 0);
        CHECK_EQUAL(receive.entry.len, len);
        for (int piece = 0; piece < 4; piece++) {
            uint8_t *bytes = in[piece].iov_base;
            size_t filled = piece < 3 ? thirds : len % 3;
            CHECK(memcmp(bytes, expected + piece * thirds, filled) == 0);
            CHECK_BLANK(bytes + filled, thirds - filled + GUARD);
            free(bytes), free(out[piece].iov_base);
        }
        free(whole), free(expected);
    }
}

static void a_truncated_receive_reports_what_was_cut_off(void)
{
    for (size_t i = 0; i < COUNT(PROTOCOLS); i++) {
        size_t len = PROTOCOLS[i], room = len / 3;
        uint8_t *out = patterned(len, i), *in = blank(room);
        struct operation send = {0}, receive;
        start_receive(&receive, in, room, previous, 7);
        POST(fi_tsenddata(endpoint, out, len, NULL, 42, next, 7, &send));
        AWAIT(&receive, FI_ETRUNC);
        AWAIT(&send, 0);
        CHECK(receive.entry.tag == 7 && receive.entry.data == 42);
        CHECK_EQUAL(receive.entry.len, room);
        CHECK_EQUAL(receive.entry.olen, len - room);
        CHECK_PATTERN(in, room, i);
        CHECK_BLANK(in + room, GUARD);
        free(out), free(in);
    }
}

// Calls fi_trecvmsg for tag 7 with these flags, and returns the error number of its completion. The
// context is left as it is, since it identifies a claimed message.
static int receive_with(uint64_t flags, struct operation *receive, void *buffer, size_t len)
{
    struct iovec iov = {buffer, len};
    struct fi_msg_tagged message = {
        .msg_iov = &iov, .iov_count = len > 0, .addr = previous, .tag = 7, .context = receive};
    receive->done = false;
    POST(fi_trecvmsg(endpoint, &message, flags | FI_COMPLETION));
    return await(receive);
}

// Peeks until a message has arrived.
static void peek(uint64_t flags, struct operation *found)
{
    int error;
    while ((error = receive_with(FI_PEEK | flags, found, NULL, 0)) == FI_ENOMSG)
        progress();
    CHECK_EQUAL(error, 0);
}

// Of four messages with one tag, the first is claimed and received last, the second is discarded,
// the third is claimed and then discarded, and the fourth is received as usual.
static void messages_can_be_peeked_at_claimed_and_discarded(void)
{
    for (size_t i = 0; i < COUNT(PROTOCOLS); i++) {
        size_t len = PROTOCOLS[i];
        uint8_t *out[4], *in = blank(len + 3);
        struct operation sends[4], claim = {0}, other = {0};
        CHECK_EQUAL(receive_with(FI_PEEK, &other, NULL, 0), FI_ENOMSG);
        barrier();
        for (int n = 0; n < 4; n++)
            start_send(&sends[n], out[n] = patterned(len + n, n), len + n, next, 7);

        peek(0, &other);
        CHECK(other.entry.len == len && other.entry.tag == 7);
        peek(FI_CLAIM, &claim);
        CHECK_EQUAL(claim.entry.len, len);
        peek(FI_DISCARD, &other);
        peek(FI_CLAIM, &other);
        CHECK_EQUAL(other.entry.len, len + 2);
        CHECK_EQUAL(receive_with(FI_CLAIM | FI_DISCARD, &other, NULL, 0), 0);
        CHECK_EQUAL(receive_with(0, &other, in, len + 3), 0);
        CHECK_PATTERN(in, len + 3, 3);
        CHECK_EQUAL(receive_with(FI_CLAIM, &claim, in, len), 0);
        CHECK_PATTERN(in, len, 0);

        for (int n = 0; n < 4; n++) {
            AWAIT(&sends[n], 0);
            free(out[n]);
        }
        free(in);
    }
}

// Each buffer takes four messages, after which less than the minimum is left. The first buffer is
// posted before its messages are sent, and the second one after.
static void a_multi_receive_buffer_takes_messages_until_it_is_full(void)
{
    enum { LEN = 200, PER_BUFFER = 4, ROOM = PER_BUFFER * LEN + LEN / 2 };
    size_t minimum = LEN;
    uint8_t out[LEN];
    OK(fi_setopt(&endpoint->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, sizeof minimum));
    for (int buffer = 0; buffer < 2; buffer++) {
        uint8_t *in = blank(ROOM);
        struct fi_context2 context;
        struct iovec iov = {in, ROOM};
        struct fi_msg message = {
            .msg_iov = &iov, .iov_count = 1, .addr = FI_ADDR_UNSPEC, .context = &context};
        // The completions are read here, since the harness expects one for each context.
        struct fi_cq_tagged_entry entry;
        OK(fi_recvmsg(endpoint, &message, FI_MULTI_RECV | FI_COMPLETION));
        idle_barrier();
        for (int n = 0; buffer == 0 && n < 2 * PER_BUFFER; n++) {
            ssize_t result;
            fill(out, LEN, n);
            while ((result = fi_inject(endpoint, out, LEN, next)) == -FI_EAGAIN)
                fi_cq_read(queue, NULL, 0);
            OK(result);
        }
        int received = 0;
        do {
            ssize_t count;
            while ((count = fi_cq_read(queue, &entry, 1)) == -FI_EAGAIN)
                continue;
            CHECK(count == 1 && entry.op_context == &context);
            if (entry.len > 0) {
                CHECK(entry.len == LEN && entry.buf == in + received * LEN);
                CHECK_PATTERN(entry.buf, LEN, buffer * PER_BUFFER + received);
                received++;
            }
        } while (!(entry.flags & FI_MULTI_RECV));
        CHECK_EQUAL(received, PER_BUFFER);
        CHECK_BLANK(in + PER_BUFFER * LEN, LEN / 2 + GUARD);
        free(in);
        barrier();
    }
}

const struct test MESSAGES_TESTS[] = {
    TEST(tagged_messages_of_every_size_arrive, 0),
    TEST(untagged_messages_carry_data_and_pass_a_tagged_receive, 0),
    TEST(injected_messages_are_copied_and_stay_in_order, 0),
    TEST(iovecs_are_gathered_and_scattered, 0),
    TEST(a_truncated_receive_reports_what_was_cut_off, 0),
    TEST(messages_can_be_peeked_at_claimed_and_discarded, 0),
    TEST(a_multi_receive_buffer_takes_messages_until_it_is_full, 0),
    {0},
};
