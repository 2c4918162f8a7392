// Applies the rules to all traffic, steers senic's packets to AF_XDP or drops them, and passes all
// else to the kernel. One instance serves all rails.
//
// A packet is senic's if it is unfragmented, plain UDP to the rail's address and ports. A packet
// with a VLAN tag, IP options or an extension header, or in fragments, goes to the kernel, where
// the rail's ordinary socket receives it. Nothing here is trusted: the AEAD tag is the real check.

#include "rules.h"

#include <linux/udp.h>

// The constants and the header below mirror `senic_wire`. A test checks that the two agree.
#define VERSION 1
#define TAG_LEN 16
#define MAX_CONTROL_PACKET 384
#define MAX_PACKET 9188
enum kind { INITIATION = 1, RESPONSE, COMPLETION, CONTROL, DATA };

// The header at the start of each senic packet.
struct header {
    __u8 version, kind, protection, reserved;
    // The index of the key that protects the packet.
    __be32 index;
    // The packet number, big-endian and below 2^62.
    __u8 number[8];
};

// The low bits of a path's key index name the path, and the rest count its keys.
#define PATH_BITS 22
// How many of a path's most recent key indexes are accepted. A path holds three keys at most, but
// the indexes of key offers that were never answered lie between them.
#define KEYS_IN_USE 64

// The rate limit on handshake packets from one address: 4,096 in 2^24 ns, or a quarter of a million
// a second. A real peer's packets pass with the same odds as forgeries of its address, so the peer
// is never shut out.
#define HANDSHAKE_PERIOD_BITS 24
#define HANDSHAKES_PER_PERIOD 4096

// Why a packet is dropped, in the order of `DROP_REASONS` in `lib.rs`. ACCEPTED means no drop, and
// is also the number of reasons.
enum drop_reason { MALFORMED, UNKNOWN_SOURCE, UNKNOWN_KEY, FILTERED, THROTTLED, ACCEPTED };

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

// The source address and UDP extent of a frame that is addressed to senic.
struct udp_info {
    struct address from;
    // The offset of the UDP header in the frame, and the value of its length field.
    __u32 offset, len;
};

// The handshake rate limit of one peer address: the current period, and the packets counted in it.
struct peer {
    __u32 period, handshakes;
};

// The key of the `keys` map: the packet kind, and the session's index (for CONTROL) or the path's
// bits of the index (for DATA).
struct key {
    __u32 kind, index;
};

// Declares a hash map. The loader sets the real size of every map whose `max_entries` is 1 here.
#define HASH(name, key_type, value_type)                                                           \
    struct {                                                                                       \
        __uint(type, BPF_MAP_TYPE_HASH);                                                           \
        __uint(map_flags, BPF_F_NO_PREALLOC);                                                      \
        __uint(max_entries, 1);                                                                    \
        __type(key, key_type);                                                                     \
        __type(value, value_type);                                                                 \
    } name SEC(".maps")

// The rails, by interface index.
HASH(rails, __u32, struct rail);
// The peers' source addresses.
HASH(peers, struct address, struct peer);
// The accepted key indexes. For a path, the value is its newest index.
HASH(keys, struct key, __u32);

// The AF_XDP sockets, at a rail's `first_socket` plus the receive queue's index.
struct {
    __uint(type, BPF_MAP_TYPE_XSKMAP);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u32);
} sockets SEC(".maps");

// Dropped packets for each `enum drop_reason`.
struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, ACCEPTED);
    __type(key, __u32);
    __type(value, __u64);
} drops SEC(".maps");

static __always_inline int is_same(const struct address *one, const struct address *other)
{
    return one->words[0] == other->words[0] && one->words[1] == other->words[1] &&
           one->words[2] == other->words[2] && one->words[3] == other->words[3];
}

// Returns whether the frame is addressed to senic on this rail, and if so fills in `found`.
static __always_inline int parse(struct xdp_md *frame, const struct rail *rail, struct udp_info *found)
{
    struct udphdr udp;
    __be16 type;

    if (!load(frame, 2 * ETH_ALEN, &type, sizeof type))
        return 0;
    if (type == bpf_htons(ETH_P_IP)) {
        struct iphdr ip;
        if (!load(frame, ETH_HLEN, &ip, sizeof ip) || ip.ihl != 5 || ip.protocol != IPPROTO_UDP ||
            ip.frag_off & bpf_htons(IP_MORE_FRAGMENTS | IP_OFFSET))
            return 0;
        struct address to = mapped(ip.daddr);
        if (!is_same(&to, &rail->local[0]))
            return 0;
        found->from = mapped(ip.saddr);
        found->offset = ETH_HLEN + sizeof ip;
    } else if (type == bpf_htons(ETH_P_IPV6)) {
        struct ipv6hdr ip;
        if (!load(frame, ETH_HLEN, &ip, sizeof ip) || ip.nexthdr != IPPROTO_UDP ||
            !is_same((struct address *)&ip.daddr, &rail->local[1]))
            return 0;
        __builtin_memcpy(&found->from, &ip.saddr, sizeof found->from);
        found->offset = ETH_HLEN + sizeof ip;
    } else {
        return 0;
    }
    if (!load(frame, found->offset, &udp, sizeof udp))
        return 0;
    found->len = bpf_ntohs(udp.len);
    return (__u16)(bpf_ntohs(udp.dest) - rail->port) < rail->port_count;
}

// Whether a senic header, and the length `len` of its UDP payload, are valid.
static __always_inline int is_well_formed(const struct header *header, __u32 len)
{
    int is_data = header->kind == DATA;

    return header->version == VERSION && header->kind >= INITIATION && header->kind <= DATA &&
           header->protection <= is_data && !header->reserved && header->number[0] < 0x40 &&
           len >= sizeof *header + TAG_LEN && len <= (is_data ? MAX_PACKET : MAX_CONTROL_PACKET);
}

static __always_inline int is_key_known(const struct header *header)
{
    __u32 index = bpf_ntohl(header->index), is_data = header->kind == DATA;
    struct key key = {header->kind, is_data ? index & ((1 << PATH_BITS) - 1) : index};
    __u32 *newest = bpf_map_lookup_elem(&keys, &key);

    return newest && (*newest - index) >> PATH_BITS < KEYS_IN_USE;
}

// Counts a handshake packet, and returns whether it is within the peer's rate limit. Cores race on
// the counter, which only makes the limit inexact.
static __always_inline int is_handshake_allowed(struct peer *peer)
{
    __u32 period = bpf_ktime_get_ns() >> HANDSHAKE_PERIOD_BITS;

    if (peer->period != period)
        *peer = (struct peer){period, 0};
    return ++peer->handshakes <= HANDSHAKES_PER_PERIOD;
}

// Checks a packet that is addressed to senic. Returns ACCEPTED, or the reason to drop it.
static __always_inline enum drop_reason check_packet(struct xdp_md *frame, const struct udp_info *udp)
{
    struct peer *peer = bpf_map_lookup_elem(&peers, &udp->from);
    struct header header;

    if (!peer)
        return UNKNOWN_SOURCE;
    if (!load(frame, udp->offset + sizeof(struct udphdr), &header, sizeof header) ||
        !is_well_formed(&header, udp->len - sizeof(struct udphdr)) ||
        !has_length(frame, udp->offset + udp->len))
        return MALFORMED;
    if (header.kind >= CONTROL)
        return is_key_known(&header) ? ACCEPTED : UNKNOWN_KEY;
    return is_handshake_allowed(peer) ? ACCEPTED : THROTTLED;
}

// Counts a drop, and returns XDP_DROP.
static __always_inline int drop(__u32 reason)
{
    __u64 *count = bpf_map_lookup_elem(&drops, &reason);

    if (count)
        ++*count;
    return XDP_DROP;
}

// Sets a flag. Reading it first avoids repeated writes, so the cores can share the rail's cache
// line.
static __always_inline void set_once(__u16 *flag)
{
    if (!*flag)
        *flag = 1;
}

SEC(PROGRAM_SECTION)
int senic(struct xdp_md *frame)
{
    __u32 interface = frame->ingress_ifindex;
    struct rail *rail = bpf_map_lookup_elem(&rails, &interface);
    struct udp_info udp;

    if (rail)
        set_once(&rail->has_received);
    if (is_denied(frame))
        return drop(FILTERED);
    if (!rail || !parse(frame, rail, &udp))
        return XDP_PASS;
    enum drop_reason reason = check_packet(frame, &udp);
    if (reason != ACCEPTED)
        return drop(reason);
    // If the queue has no AF_XDP socket, the packet goes to the rail's kernel socket.
    int action = bpf_redirect_map(&sockets, rail->first_socket + frame->rx_queue_index, XDP_PASS);
    if (action == XDP_REDIRECT)
        set_once(&rail->has_redirected);
    return action;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
