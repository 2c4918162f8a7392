// C wrappers around the DPDK calls that `port.rs` and `queue.rs` need. Most of DPDK's data path is
// inline functions, which Rust cannot link to. A function that returns `int` returns a negative
// errno on failure.

#include <stdatomic.h>
#include <stdbool.h>

#include <rte_alarm.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_flow.h>
#include <rte_lcore.h>
#include <rte_mbuf.h>

// `BATCH`, `struct port` and `struct buffer` must match their Rust counterparts in `queue.rs` and
// `port.rs`.
#define BATCH 32

struct port {
    struct rte_mempool *pool;
    uint16_t id;
    uint8_t mac[6];
};

struct buffer {
    struct rte_mbuf *mbuf;
    uint8_t *data;
    size_t len;
};

// Descriptors requested for each receive ring and each transmit ring.
#define DESCRIPTORS 1024
// Buffers in each thread's mempool cache.
#define CACHE_SIZE 256

// Initialises the EAL. DPDK's interrupt thread calls `on_interrupt_thread` soon afterwards.
int senic_dpdk_start(int count, char **arguments, void (*on_interrupt_thread)(void *))
{
    return rte_eal_init(count, arguments) < 0 ? -rte_errno : rte_eal_alarm_set(1, on_interrupt_thread, NULL);
}

// Gives the calling thread a cache in each pool.
void senic_dpdk_register_thread(void)
{
    rte_thread_register();
}

void senic_dpdk_unregister_thread(void)
{
    rte_thread_unregister();
}

// Indexed by port id: whether the port needs a reset. A VF's driver asks for one when its PF has
// been reset, and a failed start sets the flag too.
static atomic_bool wants_reset[RTE_MAX_ETHPORTS];

static int on_reset(uint16_t id, enum rte_eth_event_type event __rte_unused, void *argument __rte_unused,
                    void *result __rte_unused)
{
    wants_reset[id] = true;
    return 0;
}

bool senic_dpdk_wants_reset(uint16_t id)
{
    return wants_reset[id];
}

// Fills in the port's id and Ethernet address.
int senic_dpdk_find(const char *device, const char *name, struct port *port)
{
    int status = rte_eth_dev_get_port_by_name(name, &port->id);

    if (status) {
        status = rte_dev_probe(device);
        if (status >= 0 || status == -EEXIST)
            status = rte_eth_dev_get_port_by_name(name, &port->id);
    }
    if (!status)
        status = rte_eth_dev_callback_register(port->id, RTE_ETH_EVENT_INTR_RESET, on_reset, NULL);
    return status ? status : rte_eth_macaddr_get(port->id, (struct rte_ether_addr *)port->mac);
}

// Resets the port and leaves it stopped. A driver that has no reset operation is only stopped, and
// resets the device when it is started again.
int senic_dpdk_reset(uint16_t id)
{
    int status = rte_eth_dev_reset(id);

    return status == -ENOTSUP ? rte_eth_dev_stop(id) : status;
}

// mlx5 can be isolated only before it is configured, and the tap driver only once it has queues.
static bool isolates_after_start(uint16_t id)
{
    struct rte_eth_dev_info info;

    return !rte_eth_dev_info_get(id, &info) && !strcmp(info.driver_name, "net_tap");
}

// Turns on flow isolation, so that the port receives only what its flow rules match. Returns
// whether its driver supports that.
bool senic_dpdk_isolate(uint16_t id)
{
    struct rte_flow_error error;

    return isolates_after_start(id) || !rte_flow_isolate(id, true, &error);
}

// Replaces the flow rules, so that UDP to `address` and port `first_port + N` goes to queue N.
int senic_dpdk_steer(uint16_t id, const uint8_t *address, bool is_ipv6, uint16_t first_port, uint16_t queues)
{
    struct rte_flow_item_ipv4 ipv4 = {0}, ipv4_mask = {.hdr.dst_addr = UINT32_MAX};
    struct rte_flow_item_ipv6 ipv6 = {0}, ipv6_mask = {0};
    struct rte_flow_item_udp udp = {0}, udp_mask = {.hdr.dst_port = UINT16_MAX};
    struct rte_flow_action_queue queue = {0};
    struct rte_flow_attr attributes = {.ingress = 1};
    struct rte_flow_item pattern[] = {
        {.type = RTE_FLOW_ITEM_TYPE_ETH},
        {.type = RTE_FLOW_ITEM_TYPE_IPV4, .spec = &ipv4, .mask = &ipv4_mask},
        {.type = RTE_FLOW_ITEM_TYPE_UDP, .spec = &udp, .mask = &udp_mask},
        {.type = RTE_FLOW_ITEM_TYPE_END},
    };
    struct rte_flow_action actions[] = {
        {.type = RTE_FLOW_ACTION_TYPE_QUEUE, .conf = &queue},
        {.type = RTE_FLOW_ACTION_TYPE_END},
    };
    struct rte_flow_error error;
    int status = isolates_after_start(id) ? rte_flow_isolate(id, true, &error) : 0;

    if (!status)
        status = rte_flow_flush(id, &error);
    if (is_ipv6) {
        memcpy(&ipv6.hdr.dst_addr, address, sizeof ipv6.hdr.dst_addr);
        memset(&ipv6_mask.hdr.dst_addr, 0xff, sizeof ipv6_mask.hdr.dst_addr);
        pattern[1] = (struct rte_flow_item){.type = RTE_FLOW_ITEM_TYPE_IPV6, .spec = &ipv6, .mask = &ipv6_mask};
    } else {
        memcpy(&ipv4.hdr.dst_addr, address, sizeof ipv4.hdr.dst_addr);
    }
    for (; !status && queue.index < queues; queue.index++) {
        udp.hdr.dst_port = rte_cpu_to_be_16(first_port + queue.index);
        if (!rte_flow_create(id, &attributes, pattern, actions, &error))
            status = -rte_errno;
    }
    return status;
}

static int configure(uint16_t id, uint16_t queues, uint32_t mtu)
{
    struct rte_eth_dev_info info;
    struct rte_eth_conf conf = {0};
    int status = rte_eth_dev_info_get(id, &info);

    if (status)
        return status;
    // Virtual devices report a limit of 1,500 bytes whatever they can carry, so a lower limit is no
    // error: each path discovers its own packet size.
    conf.rxmode.mtu = RTE_MIN(mtu, info.max_rx_pktlen - RTE_ETHER_HDR_LEN - RTE_ETHER_CRC_LEN);
    conf.rx_adv_conf.rss_conf.rss_hf = info.flow_type_rss_offloads & (RTE_ETH_RSS_IP | RTE_ETH_RSS_UDP);
    if (queues > 1 && conf.rx_adv_conf.rss_conf.rss_hf)
        conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
    status = rte_eth_dev_configure(id, queues, queues, &conf);
    // Some drivers program the MTU into their hardware only in `rte_eth_dev_set_mtu`. If a kernel
    // interface is behind the port, that call also sets the interface's MTU, which must not be
    // lowered to the default.
    if (status || conf.rxmode.mtu != mtu || (info.if_index && mtu <= RTE_ETHER_MTU))
        return status;
    status = rte_eth_dev_set_mtu(id, mtu);
    return status == -ENOTSUP ? 0 : status;
}

static int add_queues(const struct port *port, uint16_t queues)
{
    uint16_t rx = DESCRIPTORS, tx = DESCRIPTORS;
    int node = rte_eth_dev_socket_id(port->id);
    int status = rte_eth_dev_adjust_nb_rx_tx_desc(port->id, &rx, &tx);

    for (uint16_t queue = 0; !status && queue < queues; queue++) {
        status = rte_eth_rx_queue_setup(port->id, queue, rx, node, NULL, port->pool);
        if (!status)
            status = rte_eth_tx_queue_setup(port->id, queue, tx, node, NULL);
    }
    return status;
}

// Configures and starts a stopped port. Each buffer holds `capacity` bytes. After a failure, `step`
// names the step that failed.
int senic_dpdk_start_port(struct port *port, uint16_t queues, uint32_t mtu, uint16_t capacity,
                          const char **step)
{
    char pool[RTE_MEMPOOL_NAMESIZE];
    int status;

    *step = "give the device its queues and MTU";
    if ((status = configure(port->id, queues, mtu)))
        return status;
    *step = "get packet memory";
    if (!port->pool) {
        static unsigned pools;
        snprintf(pool, sizeof pool, "senic%u", pools++);
        // Drivers free sent buffers only as they send more, so the pool must outlast full rings.
        // Some, such as vmxnet3, have two receive rings for each queue.
        port->pool = rte_pktmbuf_pool_create(pool, queues * (3 * DESCRIPTORS + 4 * CACHE_SIZE), CACHE_SIZE, 0,
                                             RTE_PKTMBUF_HEADROOM + capacity,
                                             rte_eth_dev_socket_id(port->id));
    }
    if (!port->pool)
        return -rte_errno;
    *step = "start the device";
    wants_reset[port->id] = false;
    if ((status = add_queues(port, queues)) || (status = rte_eth_dev_start(port->id))) {
        wants_reset[port->id] = true;
        return status;
    }
    // Neighbour solicitations are multicast. A device that cannot filter multicast lacks this
    // setting, so an error is ignored.
    rte_eth_allmulticast_enable(port->id);
    return rte_eth_macaddr_get(port->id, (struct rte_ether_addr *)port->mac);
}

// Fills in a `struct buffer` for each mbuf, and returns `count`.
static size_t describe(struct rte_mbuf **mbufs, struct buffer *buffers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        buffers[i] = (struct buffer){mbufs[i], rte_pktmbuf_mtod(mbufs[i], uint8_t *), mbufs[i]->data_len};
    return count;
}

// Receives up to BATCH frames, and returns their number. A frame that does not fit in one buffer is
// truncated.
size_t senic_dpdk_receive(const struct port *port, uint16_t queue, struct buffer *buffers)
{
    struct rte_mbuf *mbufs[BATCH];
    size_t count = rte_eth_rx_burst(port->id, queue, mbufs, BATCH);

    for (size_t i = 0; i < count; i++)
        rte_pktmbuf_linearize(mbufs[i]);
    return describe(mbufs, buffers, count);
}

// Allocates BATCH empty buffers, or none if the pool has too few. Returns their number.
size_t senic_dpdk_allocate(const struct port *port, struct buffer *buffers)
{
    struct rte_mbuf *mbufs[BATCH];

    return rte_pktmbuf_alloc_bulk(port->pool, mbufs, BATCH) ? 0 : describe(mbufs, buffers, BATCH);
}

void senic_dpdk_free(const struct buffer *buffers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        rte_pktmbuf_free(buffers[i].mbuf);
}

// Sends up to BATCH frames. Returns how many the device accepted; DPDK now owns their buffers.
size_t senic_dpdk_send(const struct port *port, uint16_t queue, const struct buffer *buffers, size_t count)
{
    struct rte_mbuf *mbufs[BATCH];

    count = RTE_MIN(count, (size_t)BATCH);
    for (size_t i = 0; i < count; i++) {
        mbufs[i] = buffers[i].mbuf;
        mbufs[i]->pkt_len = mbufs[i]->data_len = buffers[i].len;
    }
    return rte_eth_tx_burst(port->id, queue, mbufs, count);
}

// Must match `PortStats` in `port.rs`.
struct port_stats {
    uint64_t errors, drops, ring_drops;
    uint32_t megabits;
    bool link_up, has_counts;
};

void senic_dpdk_read_stats(uint16_t id, struct port_stats *out)
{
    struct rte_eth_link link = {0};
    struct rte_eth_stats stats = {0};

    out->link_up = !rte_eth_link_get_nowait(id, &link) && link.link_status;
    out->megabits = link.link_speed == RTE_ETH_SPEED_NUM_UNKNOWN ? 0 : link.link_speed;
    out->has_counts = !rte_eth_stats_get(id, &stats);
    out->errors = stats.ierrors + stats.oerrors;
    out->drops = stats.rx_nombuf;
    out->ring_drops = stats.imissed;
}
