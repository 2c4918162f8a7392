// Opens endpoints and runs the tests that the command line names. harness.h has the contract.

#include "harness.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { MAX_RANKS = 64, MAX_ADDRESS = 64 };

int rank, ranks;
fi_addr_t next, previous;
struct fi_info *info;
struct fid_domain *domain;
struct fid_ep *endpoint;
struct fid_cq *queue;
struct fid_cntr *transmit_counter, *receive_counter;
atomic_long *shared_number;

static struct fid_fabric *fabric;
static struct fid_av *addresses;

// The contents of the file that all ranks map.
static struct {
    // How many times a rank has reached a barrier, summed over the ranks.
    atomic_long arrivals;
    atomic_long number;
    char addresses[MAX_RANKS][MAX_ADDRESS];
} *shared;

void progress(void)
{
    struct fi_cq_err_entry entry = {0};
    char cause[256] = "";
    // An error entry starts with the fields of a tagged one.
    ssize_t count = fi_cq_read(queue, &entry, 1);
    if (count == -FI_EAVAIL && (count = fi_cq_readerr(queue, &entry, 0)) == 1) {
        char buffer[sizeof cause];
        const char *text =
            fi_cq_strerror(queue, entry.prov_errno, entry.err_data, buffer, sizeof buffer);
        snprintf(cause, sizeof cause, "%s", text);
    }
    if (count == -FI_EAGAIN)
        return;
    CHECK_EQUAL(count, 1);
    struct operation *operation = entry.op_context;
    CHECK_THAT(operation && !operation->done, "a completion that nothing awaits: %s", cause);
    operation->entry = entry;
    strcpy(operation->cause, cause);
    operation->done = true;
}

int await(struct operation *operation)
{
    while (!operation->done)
        progress();
    return operation->entry.err;
}

static void meet(bool with_progress)
{
    static long barriers;
    barriers++;
    shared->arrivals++;
    while (shared->arrivals < barriers * ranks) {
        if (with_progress)
            progress();
        else
            usleep(500);
    }
}

void barrier(void)
{
    meet(true);
}

void idle_barrier(void)
{
    meet(false);
}

void start_send(struct operation *send, const void *buffer, size_t len, fi_addr_t to, uint64_t tag)
{
    *send = (struct operation){0};
    POST(fi_tsend(endpoint, buffer, len, NULL, to, tag, send));
}

void start_receive(struct operation *receive, void *buffer, size_t len, fi_addr_t from,
                   uint64_t tag)
{
    *receive = (struct operation){0};
    POST(fi_trecv(endpoint, buffer, len, NULL, from, tag, 0, receive));
}

void exchange(fi_addr_t to, fi_addr_t from, size_t len, uint64_t tag)
{
    uint8_t *out = patterned(len, rank + tag + len), *in = blank(len);
    struct operation send, receive;
    start_send(&send, out, len, to, tag);
    start_receive(&receive, in, len + GUARD, from, tag);
    AWAIT(&receive, 0);
    AWAIT(&send, 0);
    CHECK_EQUAL(receive.entry.len, len);
    CHECK_EQUAL(receive.entry.tag, tag);
    CHECK_PATTERN(in, len, from + tag + len);
    CHECK_BLANK(in + len, GUARD);
    free(out), free(in);
}

double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static void find_provider(unsigned options)
{
    struct fi_info *hints = fi_allocinfo();
    hints->ep_attr->type = FI_EP_RDM;
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_MULTI_RECV | FI_DIRECTED_RECV;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->domain_attr->threading = options & THREAD_SAFE ? FI_THREAD_SAFE : FI_THREAD_DOMAIN;
    hints->domain_attr->cq_data_size = 4;
    OK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    fi_freeinfo(hints);
}

static struct fid_cntr *bind_counter(uint64_t events)
{
    struct fi_cntr_attr attributes = {.events = FI_CNTR_EVENTS_COMP, .wait_obj = FI_WAIT_UNSPEC};
    struct fid_cntr *counter;
    OK(fi_cntr_open(domain, &attributes, &counter, NULL));
    OK(fi_ep_bind(endpoint, &counter->fid, events));
    return counter;
}

static void open_endpoint(unsigned options)
{
    struct fi_av_attr table = {.type = FI_AV_TABLE};
    struct fi_cq_attr completions = {
        .format = FI_CQ_FORMAT_TAGGED,
        .wait_obj = options & BLOCKING ? FI_WAIT_UNSPEC : FI_WAIT_NONE,
    };
    find_provider(options);
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_domain(fabric, info, &domain, NULL));
    OK(fi_av_open(domain, &table, &addresses, NULL));
    OK(fi_cq_open(domain, &completions, &queue, NULL));
    OK(fi_endpoint(domain, info, &endpoint, NULL));
    OK(fi_ep_bind(endpoint, &addresses->fid, 0));
    uint64_t selective = options & COUNTERS ? FI_SELECTIVE_COMPLETION : 0;
    OK(fi_ep_bind(endpoint, &queue->fid, FI_TRANSMIT | selective));
    OK(fi_ep_bind(endpoint, &queue->fid, FI_RECV));
    if (options & COUNTERS) {
        transmit_counter = bind_counter(FI_SEND | FI_WRITE | FI_READ);
        receive_counter = bind_counter(FI_RECV);
    }
    OK(fi_enable(endpoint));
}

static void exchange_addresses(void)
{
    size_t len = MAX_ADDRESS;
    OK(fi_getname(&endpoint->fid, shared->addresses[rank], &len));
    idle_barrier();
    for (int other = 0; other < ranks; other++) {
        fi_addr_t address;
        CHECK_EQUAL(fi_av_insert(addresses, shared->addresses[other], 1, &address, 0, NULL), 1);
        CHECK_EQUAL(address, other);
    }
    idle_barrier();
}

static void close_endpoint(unsigned options)
{
    OK(fi_close(&endpoint->fid));
    if (options & COUNTERS) {
        OK(fi_close(&transmit_counter->fid));
        OK(fi_close(&receive_counter->fid));
    }
    OK(fi_close(&queue->fid));
    OK(fi_close(&addresses->fid));
    OK(fi_close(&domain->fid));
    OK(fi_close(&fabric->fid));
    fi_freeinfo(info);
}

// Runs the test with this name, or all tests of the file with this name.
static void run(const char *name)
{
    const struct {
        const char *name;
        const struct test *tests;
    } files[] = {
        {"messages", MESSAGES_TESTS}, {"completions", COMPLETIONS_TESTS}, {"rma", RMA_TESTS},
        {"scale", SCALE_TESTS},       {"failures", FAILURES_TESTS},
    };
    bool found = false;
    for (size_t i = 0; i < COUNT(files); i++) {
        for (const struct test *test = files[i].tests; test->name; test++) {
            if (strcmp(name, files[i].name) != 0 && strcmp(name, test->name) != 0)
                continue;
            printf("test %s\n", test->name);
            open_endpoint(test->options);
            exchange_addresses();
            test->run();
            // In a test of failures, some ranks never get here.
            if (files[i].tests != FAILURES_TESTS)
                barrier();
            close_endpoint(test->options);
            found = true;
        }
    }
    CHECK_THAT(found, "no test is named %s", name);
}

int main(int argc, char **argv)
{
    CHECK_THAT(argc > 4, "usage: fabric FILE RANK RANKS TEST...");
    setlinebuf(stdout);
    rank = atoi(argv[2]), ranks = atoi(argv[3]);
    CHECK(rank >= 0 && rank < ranks && ranks <= MAX_RANKS);
    next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    int file = open(argv[1], O_RDWR);
    CHECK(file >= 0 && ftruncate(file, sizeof *shared) == 0);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(shared != MAP_FAILED);
    shared_number = &shared->number;
    for (int i = 4; i < argc; i++)
        run(argv[i]);
    return 0;
}
