// Tests MPI_THREAD_MULTIPLE: several threads of each rank send and receive at once.

#include <pthread.h>

#include "world.h"

enum { THREADS = 4 };

// Exchanges messages of every size with the same thread of each rank. Its number is the tag.
static void *exchange(void *number)
{
    int tag = (intptr_t)number;
    for (int distance = 0; distance < ranks; distance++) {
        int to = ring(distance), from = ring(-distance);
        for (size_t i = 0; i < COUNT(SIZES); i++) {
            size_t len = SIZES[i];
            uint8_t *out = patterned(len, rank * THREADS + tag + len), *in = blank(len);
            MPI_Status status;
            MPI_Sendrecv(out, len, MPI_BYTE, to, tag, in, len, MPI_BYTE, from, tag, WORLD, &status);
            CHECK_EQUAL(received_bytes(&status), len);
            CHECK_PATTERN(in, len, from * THREADS + tag + len);
            free(out), free(in);
        }
    }
    return NULL;
}

static void each_thread_gets_its_own_messages(void)
{
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++)
        CHECK_EQUAL(pthread_create(&threads[i], NULL, exchange, (void *)i), 0);
    for (int i = 0; i < THREADS; i++)
        CHECK_EQUAL(pthread_join(threads[i], NULL), 0);
}

int main(void)
{
    join_world(MPI_THREAD_MULTIPLE);
    RUN(each_thread_gets_its_own_messages);
    return leave_world();
}
