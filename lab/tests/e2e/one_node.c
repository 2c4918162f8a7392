// Opens channels to its own node while a timer's signal keeps coming, and prints the nodes' names.

#include <senic.h>
#include <signal.h>
#include <sys/time.h>

#include "check.h"

static void on_alarm(int signal)
{
    (void)signal;
}

int main(void)
{
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL);

    senic_node *node;
    senic_listener *listener;
    CHECK_EQUAL(senic_node_get(NULL, &node), 0);
    CHECK(senic_node_peer(node, 1) == NULL);
    CHECK_EQUAL(senic_listen_any(NULL, NULL, &listener), 0);
    int port = senic_listener_port(listener), outcome;

    senic_channel *asking, *plain;
    CHECK_EQUAL(senic_accept_interruptible(listener, -1, &plain), SENIC_E_INTERRUPTED);
    CHECK_EQUAL(senic_accept(listener, 100, &plain), SENIC_E_TIMED_OUT);
    senic_options options = {.flags = SENIC_INTERRUPTIBLE};
    while ((outcome = senic_connect(NULL, senic_node_name(node), port, &options, &asking)) < 0) {
        CHECK_EQUAL(outcome, SENIC_E_INTERRUPTED);
        // The channel that was given up may have reached the listener.
        if (senic_accept(listener, 100, &plain) == 0)
            senic_close(plain);
    }
    CHECK_EQUAL(senic_accept(listener, -1, &plain), 0);

    char byte;
    CHECK_EQUAL(senic_read(asking, &byte, 1), SENIC_E_INTERRUPTED);
    senic_set_read_timeout(plain, 100);
    CHECK_EQUAL(senic_read(plain, &byte, 1), SENIC_E_TIMED_OUT);
    CHECK_EQUAL(senic_send(plain, "!", 1), 0);
    while ((outcome = senic_read(asking, &byte, 1)) == SENIC_E_INTERRUPTED) {
    }
    CHECK(outcome == 1 && byte == '!');

    printf("%s has the peer %s\n", senic_node_name(node), senic_node_peer(node, 0));
    senic_node_free(node);
    return 0;
}
