// hello PEER PORT: talks to an echo server.
//
//     cc hello.c $(pkg-config --cflags --libs senic) -o hello

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

#include <senic.h>

static ptrdiff_t check(ptrdiff_t result)
{
    if (result < 0) {
        fprintf(stderr, "%s: %s\n", senic_strerror((int)result), senic_last_error());
        exit(1);
    }
    return result;
}

// Writes one letter directly into the send ring.
static size_t fill(void *letter, void *space, size_t len)
{
    (void)len; // There is always room for at least one byte.
    *(char *)space = *(char *)letter;
    return 1;
}

int main(int argc, char **argv)
{
    senic_options options = {.flags = SENIC_LATENCY, .timeout_ms = 5000};
    senic_channel *channel;
    const void *bytes;
    size_t len;
    ptrdiff_t count;

    if (argc != 3) {
        fputs("usage: hello PEER PORT\n", stderr);
        return 2;
    }
    check(senic_connect(NULL, argv[1], (uint16_t)atoi(argv[2]), &options, &channel));

    // A whole message each way, with a timeout.
    check(senic_set_read_timeout(channel, 5000));
    check(senic_send(channel, "hello", 5));
    check(senic_recv(channel, &bytes, &len));
    printf("%s says %.*s", senic_peer(channel), (int)len, (const char *)bytes);

    // A stream, read in place and without blocking.
    check(senic_write(channel, ", world", 7));
    check(senic_write_in_place(channel, fill, "\n"));
    check(senic_shutdown(channel));
    check(senic_set_read_timeout(channel, 0));
    struct pollfd readable = {.fd = (int)check(senic_read_fd(channel)), .events = POLLIN};
    while ((count = senic_peek(channel, &bytes)) != 0) {
        if (count == SENIC_E_AGAIN)
            poll(&readable, 1, -1);
        else
            check(senic_consume(channel, fwrite(bytes, 1, (size_t)check(count), stdout)));
    }
    senic_close(channel);
    return 0;
}
