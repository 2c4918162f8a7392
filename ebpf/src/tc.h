// The tc program, for rails that use the kernel's UDP sockets. It applies the same rules and checks
// as the XDP program, and leaves the NIC's offloads on.
//
// The program also copies senic's single data packets into a ring buffer that the worker polls, the
// bypass ring. Those packets skip the kernel's IP and UDP layers and a system call. Merged packets
// go to the socket. `bypass.rs` is the ring's consumer.

#pragma once

#include "packets.h"
#include "rules.h"

#include <linux/pkt_cls.h>

// The longest UDP payload that takes the bypass ring: that of an MTU of 1,500.
#define MAX_BYPASS_PAYLOAD 1472
#define ECN_CONGESTION_EXPERIENCED 3

// The address and port of one of senic's UDP sockets.
struct listener {
    struct address address;
    __u32 port;
};

// A record in a bypass ring. `Record` in `bypass.rs` mirrors it.
struct record {
    struct address from;
    __u16 from_port, len;
    __u32 is_marked;
    __u8 payload[MAX_BYPASS_PAYLOAD];
};

// Keeps a packet in the bypass ring from overtaking earlier ones in the socket, which the peer
// would take for loss. The ring is used only while the two counts are equal.
struct socket_counts {
    // The datagrams that the program has passed on towards the socket.
    __u64 passed;
    // The datagrams that the worker has read from the socket.
    __u64 read;
    // Gives each entry cache lines of its own.
    __u8 padding[112];
};

// For each of senic's sockets, its index in `bypass_rings` and `socket_counts`.
HASH(listeners, struct listener, __u32);

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
    __uint(max_entries, 1);
    __type(key, __u32);
    __array(values, struct {
        __uint(type, BPF_MAP_TYPE_RINGBUF);
        __uint(max_entries, 1 << 16);
    });
} bypass_rings SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(map_flags, BPF_F_MMAPABLE);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, struct socket_counts);
} socket_counts SEC(".maps");

// Holds `senic_tc` for `senic_stub`.
struct {
    __uint(type, BPF_MAP_TYPE_PROG_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u32);
} tc_program SEC(".maps");

// Handshake and control packets go to the socket, so that the host's firewall can keep a peer out.
static __always_inline int is_single_data_packet(struct frame frame, const struct udp_info *udp)
{
    __u8 version_and_kind[2];

    return !is_merged(frame) && load(frame, udp->offset + sizeof(struct udphdr), version_and_kind, 2) &&
           version_and_kind[1] == DATA;
}

// Copies the datagram's payload into a bypass ring. Returns 0 if it is too long or the ring is full.
static __always_inline int bypass(struct __sk_buff *skb, const struct udp_info *udp, __u32 *index)
{
    __u64 len = udp->len - sizeof(struct udphdr);
    void *ring = bpf_map_lookup_elem(&bypass_rings, index);

    // The verifier must see the bounds checked on the very register that is passed to the helper.
    barrier_var(len);
    if (!ring || len < sizeof(struct header))
        return 0;
    barrier_var(len);
    if (len > MAX_BYPASS_PAYLOAD)
        return 0;
    struct record *record = bpf_ringbuf_reserve(ring, sizeof *record, 0);
    if (!record)
        return 0;
    record->from = udp->from;
    record->from_port = udp->from_port;
    record->is_marked = udp->ecn == ECN_CONGESTION_EXPERIENCED;
    record->len = bpf_skb_load_bytes(skb, udp->offset + sizeof(struct udphdr), record->payload, len) ? 0 : len;
    bpf_ringbuf_submit(record, 0);
    return 1;
}

// TC_ACT_UNSPEC passes a packet on to the interface's other filters, and then to the kernel.
SEC("classifier")
int senic_tc(struct __sk_buff *skb)
{
    struct frame frame = {TC_HOOK, .skb = skb};
    struct udp_info udp;

    if (is_denied(frame)) {
        count_drop(frame, FILTERED);
        return TC_ACT_SHOT;
    }
    // The kernel has taken any VLAN tag out of the frame by now.
    if (skb->vlan_present || !parse_udp(frame, &udp))
        return TC_ACT_UNSPEC;
    __u32 *index = bpf_map_lookup_elem(&listeners, &(struct listener){udp.to, udp.to_port});
    if (!index)
        return TC_ACT_UNSPEC;
    enum drop_reason reason = check_packet(frame, &udp);
    if (reason != ACCEPTED) {
        count_drop(frame, reason);
        return TC_ACT_SHOT;
    }
    struct socket_counts *counts = bpf_map_lookup_elem(&socket_counts, index);
    if (!counts)
        return TC_ACT_UNSPEC;
    if (counts->passed == counts->read && is_single_data_packet(frame, &udp) && bypass(skb, &udp, index))
        return TC_ACT_SHOT;
    __sync_fetch_and_add(&counts->passed, 1);
    return TC_ACT_UNSPEC;
}

// Before Linux 6.6 a tc program stays attached when its process dies, so this stub is attached in
// place of `senic_tc`. The kernel empties `tc_program` when the process dies, and the stub then
// passes everything.
SEC("classifier")
int senic_stub(struct __sk_buff *skb)
{
    bpf_tail_call(skb, &tc_program, 0);
    return TC_ACT_UNSPEC;
}
