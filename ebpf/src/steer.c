// Applies the rules to all traffic, steers senic's packets to AF_XDP or drops them, and passes all
// else to the kernel. One instance serves all rails.
//
// A packet is senic's if it is whole, plain UDP to the rail's address and ports. One with a VLAN
// tag, IP options, an extension header or in fragments goes to the kernel, where the rail's
// ordinary socket receives it. Nothing here is trusted: the AEAD tag is the real check.

#include "rules.h"

#include <linux/udp.h>

// These mirror `senic_wire`, and a test holds the two together.
#define VERSION 1
#define TAG_LEN 16
#define MAX_CONTROL_PACKET 384
#define MAX_PACKET 9188
enum kind { INITIATION = 1, RESPONSE, COMPLETION, CONTROL, DATA };

struct header {
    __u8 version, kind, protection, reserved;
    __be32 index;
    __u8 number[8];
};

// The low bits of a path's key index name the path, and the rest count its keys.
#define PATH_BITS 22
// A path holds three keys at most, but offers that were never answered lie between them.
#define KEYS_IN_USE 64

// Handshake packets from one address in 2^24 ns: a quarter of a million a second. A real peer's
// pass with the same odds as forgeries in its name, so it is never shut out.
#define HANDSHAKE_PERIOD_BITS 24
#define HANDSHAKES_PER_PERIOD 4096

// In the order of `COUNTED` in `lib.rs`.
enum drop { MALFORMED, UNKNOWN_SOURCE, UNKNOWN_KEY, FILTERED, THROTTLED, TAKEN };

struct rail {
    struct address own[2];
    __u32 first_socket;
    // Its workers have the ports from this one up.
    __u16 port, ports;
    // Set once any frame has come in on the rail, and once one has been sent to a socket.
    __u16 has_received, has_redirected;
};

// What the headers of one of senic's frames say.
struct envelope {
    struct address from;
    // Where the UDP header starts, and the length that it gives.
    __u32 offset, len;
};

struct peer {
    __u32 period, handshakes;
};

struct key {
    __u32 kind, index;
};

// The loader sets the sizes that are given as 1.
#define HASH(name, key_type, value_type)                                                           \
    struct {                                                                                       \
        __uint(type, BPF_MAP_TYPE_HASH);                                                           \
        __uint(map_flags, BPF_F_NO_PREALLOC);                                                      \
        __uint(max_entries, 1);                                                                    \
        __type(key, key_type);                                                                     \
        __type(value, value_type);                                                                 \
    } name SEC(".maps")

// By interface.
HASH(rails, __u32, struct rail);
HASH(peers, struct address, struct peer);
// For a path, its newest index.
HASH(keys, struct key, __u32);

struct {
    __uint(type, BPF_MAP_TYPE_XSKMAP);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u32);
} sockets SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, TAKEN);
    __type(key, __u32);
    __type(value, __u64);
} drops SEC(".maps");

static __always_inline int is_same(const struct address *one, const struct address *other)
{
    return one->words[0] == other->words[0] && one->words[1] == other->words[1] &&
           one->words[2] == other->words[2] && one->words[3] == other->words[3];
}

// Returns whether the frame is senic's.
static __always_inline int parse(struct xdp_md *frame, const struct rail *rail, struct envelope *found)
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
        if (!is_same(&to, &rail->own[0]))
            return 0;
        found->from = mapped(ip.saddr);
        found->offset = ETH_HLEN + sizeof ip;
    } else if (type == bpf_htons(ETH_P_IPV6)) {
        struct ipv6hdr ip;
        if (!load(frame, ETH_HLEN, &ip, sizeof ip) || ip.nexthdr != IPPROTO_UDP ||
            !is_same((struct address *)&ip.daddr, &rail->own[1]))
            return 0;
        __builtin_memcpy(&found->from, &ip.saddr, sizeof found->from);
        found->offset = ETH_HLEN + sizeof ip;
    } else {
        return 0;
    }
    if (!load(frame, found->offset, &udp, sizeof udp))
        return 0;
    found->len = bpf_ntohs(udp.len);
    return (__u16)(bpf_ntohs(udp.dest) - rail->port) < rail->ports;
}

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

// Cores race here, which only blurs the limit.
static __always_inline int may_shake_hands(struct peer *peer)
{
    __u32 period = bpf_ktime_get_ns() >> HANDSHAKE_PERIOD_BITS;

    if (peer->period != period)
        *peer = (struct peer){period, 0};
    return ++peer->handshakes <= HANDSHAKES_PER_PERIOD;
}

static __always_inline enum drop judge(struct xdp_md *frame, const struct envelope *udp)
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
        return is_key_known(&header) ? TAKEN : UNKNOWN_KEY;
    return may_shake_hands(peer) ? TAKEN : THROTTLED;
}

static __always_inline int drop(__u32 reason)
{
    __u64 *count = bpf_map_lookup_elem(&drops, &reason);

    if (count)
        ++*count;
    return XDP_DROP;
}

// Reading first keeps the rail's cache line shared between the cores.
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
    struct envelope udp;

    if (rail)
        set_once(&rail->has_received);
    if (is_denied(frame))
        return drop(FILTERED);
    if (!rail || !parse(frame, rail, &udp))
        return XDP_PASS;
    enum drop verdict = judge(frame, &udp);
    if (verdict != TAKEN)
        return drop(verdict);
    // A queue without a socket leaves the packet to the kernel's.
    int action = bpf_redirect_map(&sockets, rail->first_socket + frame->rx_queue_index, XDP_PASS);
    if (action == XDP_REDIRECT)
        set_once(&rail->has_redirected);
    return action;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
