// What `device.rs` needs of DPDK, most of whose data path is inline functions. A failure is a
// negative errno.

#include <stdbool.h>

#include <rte_alarm.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_lcore.h>
#include <rte_mbuf.h>

// These three mirror `device.rs`.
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

#define DESCRIPTORS 1024
#define CACHED 256

// DPDK's own thread calls `first` soon after.
int senic_dpdk_start(int count, char **arguments, void (*first)(void *))
{
    return rte_eal_init(count, arguments) < 0 ? -rte_errno : rte_eal_alarm_set(1, first, NULL);
}

// Gives the calling thread a cache in each pool.
void senic_dpdk_join(void)
{
    rte_thread_register();
}

void senic_dpdk_leave(void)
{
    rte_thread_unregister();
}

static int find(const char *device, const char *name, uint16_t *id)
{
    if (!rte_eth_dev_get_port_by_name(name, id))
        return 0;
    int status = rte_dev_probe(device);
    return status < 0 && status != -EEXIST ? status : rte_eth_dev_get_port_by_name(name, id);
}

static int configure(uint16_t id, uint16_t queues, uint32_t mtu)
{
    struct rte_eth_dev_info info;
    struct rte_eth_conf conf = {0};
    int status = rte_eth_dev_info_get(id, &info);

    if (status)
        return status;
    // Virtual devices claim 1,500 whatever they carry, and paths find their own packet size.
    conf.rxmode.mtu = RTE_MIN(mtu, info.max_rx_pktlen - RTE_ETHER_HDR_LEN - RTE_ETHER_CRC_LEN);
    conf.rx_adv_conf.rss_conf.rss_hf = info.flow_type_rss_offloads & (RTE_ETH_RSS_IP | RTE_ETH_RSS_UDP);
    if (queues > 1 && conf.rx_adv_conf.rss_conf.rss_hf)
        conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
    return rte_eth_dev_configure(id, queues, queues, &conf);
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

// Each buffer holds `capacity` bytes. `step` says what failed.
int senic_dpdk_open(const char *device, const char *name, uint16_t queues, uint32_t mtu,
               uint16_t capacity, struct port *port, const char **step)
{
    static unsigned pools;
    char pool[RTE_MEMPOOL_NAMESIZE];
    int status;

    *step = "find the device";
    if ((status = find(device, name, &port->id)))
        return status;
    *step = "give the device its queues and MTU";
    if ((status = configure(port->id, queues, mtu)))
        return status;
    *step = "get packet memory";
    snprintf(pool, sizeof pool, "senic%u", pools++);
    port->pool = rte_pktmbuf_pool_create(pool, queues * (2 * DESCRIPTORS + 4 * CACHED), CACHED, 0,
                                         RTE_PKTMBUF_HEADROOM + capacity,
                                         rte_eth_dev_socket_id(port->id));
    if (!port->pool)
        return -rte_errno;
    *step = "start the device";
    if ((status = add_queues(port, queues)) || (status = rte_eth_dev_start(port->id)))
        return status;
    // For neighbour solicitations. A device that cannot filter has no such switch.
    rte_eth_allmulticast_enable(port->id);
    return rte_eth_macaddr_get(port->id, (struct rte_ether_addr *)port->mac);
}

static size_t describe(struct rte_mbuf **mbufs, struct buffer *buffers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        buffers[i] = (struct buffer){mbufs[i], rte_pktmbuf_mtod(mbufs[i], uint8_t *), mbufs[i]->data_len};
    return count;
}

// Fills up to BATCH buffers. A frame that does not fit one is cut short.
size_t senic_dpdk_receive(const struct port *port, uint16_t queue, struct buffer *buffers)
{
    struct rte_mbuf *mbufs[BATCH];
    size_t count = rte_eth_rx_burst(port->id, queue, mbufs, BATCH);

    for (size_t i = 0; i < count; i++)
        rte_pktmbuf_linearize(mbufs[i]);
    return describe(mbufs, buffers, count);
}

// Fills BATCH buffers, or none.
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

// Returns how many the device has taken over.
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

// As `Readings` in `device.rs`.
struct readings {
    uint64_t errors, drops, ring_drops;
    uint32_t megabits;
    bool link_up, has_counts;
};

void senic_dpdk_read(uint16_t id, struct readings *readings)
{
    struct rte_eth_link link = {0};
    struct rte_eth_stats stats = {0};

    readings->link_up = !rte_eth_link_get_nowait(id, &link) && link.link_status;
    readings->megabits = link.link_speed == RTE_ETH_SPEED_NUM_UNKNOWN ? 0 : link.link_speed;
    readings->has_counts = !rte_eth_stats_get(id, &stats);
    readings->errors = stats.ierrors + stats.oerrors;
    readings->drops = stats.rx_nombuf;
    readings->ring_drops = stats.imissed;
}
