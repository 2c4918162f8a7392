// The XDP program. It applies the rules to all traffic, steers senic's packets to AF_XDP or drops
// them, and passes all else to the kernel.

#pragma once

#include "packets.h"
#include "rules.h"

// A rail's addresses, ports and sockets. `Program::add_rail` in `lib.rs` writes this layout.
struct rail {
    // The rail's IPv4 address (mapped) and its IPv6 address.
    struct address local[2];
    // The index in `sockets` of the socket for queue 0.
    __u32 first_socket;
    // The first worker's UDP port, and the number of consecutive ports that the workers use.
    __u16 port, port_count;
    // Flags that are set once any frame has arrived on the rail, and once a frame has been
    // redirected to a socket.
    __u16 has_received, has_redirected;
};

// The rails, by interface index.
HASH(rails, __u32, struct rail);

// The AF_XDP sockets, at a rail's `first_socket` plus the receive queue's index.
struct {
    __uint(type, BPF_MAP_TYPE_XSKMAP);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u32);
} sockets SEC(".maps");

static __always_inline int is_same(const struct address *one, const struct address *other)
{
    return one->words[0] == other->words[0] && one->words[1] == other->words[1] &&
           one->words[2] == other->words[2] && one->words[3] == other->words[3];
}

// Whether the datagram is addressed to senic on this rail.
static __always_inline int is_for_rail(const struct udp_info *udp, const struct rail *rail)
{
    return (udp->is_ipv6 ? is_same(&udp->to, &rail->local[1]) : is_same(&udp->to, &rail->local[0])) &&
           (__u16)(udp->to_port - rail->port) < rail->port_count;
}

// Sets a flag. Reading it first avoids repeated writes, so the cores can share the rail's cache
// line.
static __always_inline void set_once(__u16 *flag)
{
    if (!*flag)
        *flag = 1;
}

SEC(XDP_SECTION)
int senic(struct xdp_md *xdp)
{
    struct frame frame = {XDP_HOOK, .xdp = xdp};
    __u32 interface = xdp->ingress_ifindex;
    struct rail *rail = bpf_map_lookup_elem(&rails, &interface);
    enum drop_reason reason = FILTERED;
    struct udp_info udp;

    if (rail)
        set_once(&rail->has_received);
    if (!is_denied(frame)) {
        if (!rail || !parse_udp(frame, &udp) || !is_for_rail(&udp, rail))
            return XDP_PASS;
        reason = check_packet(frame, &udp);
    }
    if (reason != ACCEPTED) {
        count_drop(frame, reason);
        return XDP_DROP;
    }
    // If the queue has no AF_XDP socket, the packet goes to the rail's kernel socket.
    int action = bpf_redirect_map(&sockets, rail->first_socket + xdp->rx_queue_index, XDP_PASS);
    if (action == XDP_REDIRECT)
        set_once(&rail->has_redirected);
    return action;
}
