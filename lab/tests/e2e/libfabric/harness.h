// The frame of the libfabric test program, which is run once for each rank:
//
//     fabric FILE RANK RANKS TEST...
//
// FI_PROVIDER chooses the provider. The ranks exchange addresses and meet at barriers through FILE,
// which starts empty, so nothing but a test's own messages goes through the provider. Each test
// gets a new endpoint. A failed check ends the process with status 1.

#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "../check.h"

// Checks that a libfabric call returns zero.
#define OK(call)                                                               \
    do {                                                                       \
        long result_ = (call);                                                 \
        CHECK_THAT(result_ == 0, "%s: %s", #call, fi_strerror(-result_));      \
    } while (0)

// Like OK, but makes progress and tries again while the provider has no room.
#define POST(call)                                                             \
    do {                                                                       \
        long result_;                                                          \
        while ((result_ = (call)) == -FI_EAGAIN)                               \
            progress();                                                        \
        CHECK_THAT(result_ == 0, "%s: %s", #call, fi_strerror(-result_));      \
    } while (0)

// Waits for an operation, and checks that it ends with this error number, or with 0 for success.
#define AWAIT(posted, error)                                                            \
    do {                                                                                \
        struct operation *awaited_ = (posted);                                          \
        CHECK_THAT(await(awaited_) == (error), "%s ended with %d, not %s: %s", #posted, \
                   awaited_->entry.err, #error, awaited_->cause);                       \
    } while (0)

// An operation's context, which receives its completion. It must start zeroed.
struct operation {
    struct fi_context2 context;
    struct fi_cq_err_entry entry;
    // What fi_cq_strerror says of an error.
    char cause[256];
    atomic_bool done;
};

// What a test needs of its endpoint, beyond what every test gets.
enum option {
    // Counters, and completions only for sends that ask for them.
    COUNTERS = 1,
    // A completion queue on which a thread can block.
    BLOCKING = 2,
    THREAD_SAFE = 4,
};

struct test {
    const char *name;
    void (*run)(void);
    unsigned options;
};

#define TEST(function, options) {#function, function, options}

// Each table ends with a null name. The name of its file selects all of its tests.
extern const struct test MESSAGES_TESTS[], COMPLETIONS_TESTS[], RMA_TESTS[], SCALE_TESTS[],
    FAILURES_TESTS[];

extern int rank, ranks;

// The neighbours in the ring of all ranks; a lone rank is its own. A rank's number is also its
// fi_addr_t.
extern fi_addr_t next, previous;

extern struct fi_info *info;
extern struct fid_domain *domain;
extern struct fid_ep *endpoint;
extern struct fid_cq *queue;

// With COUNTERS: completed sends, writes and reads; and completed receives.
extern struct fid_cntr *transmit_counter, *receive_counter;

// A number that all ranks can read and write.
extern atomic_long *shared_number;

// Reads one completion, if there is one, into its operation.
void progress(void);

// Makes progress until the operation is done, and returns its error number.
int await(struct operation *operation);

// Waits for all ranks, and makes progress meanwhile.
void barrier(void);

// Waits for all ranks without calling the provider.
void idle_barrier(void);

// Posts a tagged send, or a receive that ignores no bit of the tag.
void start_send(struct operation *send, const void *buffer, size_t len, fi_addr_t to, uint64_t tag);
void start_receive(struct operation *receive, void *buffer, size_t len, fi_addr_t from,
                   uint64_t tag);

// Sends `len` bytes to one rank while it receives as many from another, and checks them.
void exchange(fi_addr_t to, fi_addr_t from, size_t len, uint64_t tag);

double seconds_now(void);
