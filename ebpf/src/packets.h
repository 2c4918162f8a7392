// Recognises UDP datagrams, checks those that are addressed to senic, and counts the drops.
//
// Only unfragmented, plain UDP is recognised. A packet with a VLAN tag, IP options or an extension
// header, or in fragments, goes to the kernel, where the rail's ordinary socket receives it. Nothing
// here is trusted: the AEAD tag is the real check.

#pragma once

#include "headers.h"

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

// What the headers say of a UDP datagram.
struct udp_info {
    struct address from, to;
    // The offset of the UDP header in the frame, and the value of its length field.
    __u32 offset, len;
    // The ports, in host byte order.
    __u16 from_port, to_port;
    // The IP header's ECN bits.
    __u8 ecn, is_ipv6;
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

// The peers' source addresses.
HASH(peers, struct address, struct peer);
// The accepted key indexes. For a path, the value is its newest index.
HASH(keys, struct key, __u32);

// Dropped packets for each `enum drop_reason`.
struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, ACCEPTED);
    __type(key, __u32);
    __type(value, __u64);
} drops SEC(".maps");

// The source of each CPU's latest packet that was dropped as UNKNOWN_SOURCE. The daemon clears it.
struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, struct address);
} stranger SEC(".maps");

// Returns whether the frame holds a plain UDP datagram, and if so fills in `found`.
static __always_inline int parse_udp(struct frame frame, struct udp_info *found)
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
        *found = (struct udp_info){mapped(ip.saddr), mapped(ip.daddr), .offset = ETH_HLEN + sizeof ip,
                                   .ecn = ip.tos & 3};
    } else if (type == bpf_htons(ETH_P_IPV6)) {
        struct ipv6hdr ip;
        if (!load(frame, ETH_HLEN, &ip, sizeof ip) || ip.nexthdr != IPPROTO_UDP)
            return 0;
        *found = (struct udp_info){.offset = ETH_HLEN + sizeof ip, .ecn = ip.flow_lbl[0] >> 4 & 3, .is_ipv6 = 1};
        __builtin_memcpy(&found->from, &ip.saddr, sizeof found->from);
        __builtin_memcpy(&found->to, &ip.daddr, sizeof found->to);
    } else {
        return 0;
    }
    if (!load(frame, found->offset, &udp, sizeof udp))
        return 0;
    found->len = bpf_ntohs(udp.len);
    found->from_port = bpf_ntohs(udp.source);
    found->to_port = bpf_ntohs(udp.dest);
    return 1;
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
static __always_inline enum drop_reason check_packet(struct frame frame, const struct udp_info *udp)
{
    struct peer *peer = bpf_map_lookup_elem(&peers, &udp->from);
    struct header header;

    if (!peer) {
        struct address *latest = bpf_map_lookup_elem(&stranger, &(__u32){0});
        if (latest)
            *latest = udp->from;
        return UNKNOWN_SOURCE;
    }
    // The first of several merged packets says nothing of the others, so the worker checks them all.
    if (is_merged(frame))
        return ACCEPTED;
    if (!load(frame, udp->offset + sizeof(struct udphdr), &header, sizeof header) ||
        !is_well_formed(&header, udp->len - sizeof(struct udphdr)) ||
        !has_length(frame, udp->offset + udp->len))
        return MALFORMED;
    if (header.kind >= CONTROL)
        return is_key_known(&header) ? ACCEPTED : UNKNOWN_KEY;
    return is_handshake_allowed(peer) ? ACCEPTED : THROTTLED;
}

static __always_inline void count_drop(struct frame frame, __u32 reason)
{
    __u64 *count = bpf_map_lookup_elem(&drops, &reason);

    if (count)
        *count += packet_count(frame);
}
