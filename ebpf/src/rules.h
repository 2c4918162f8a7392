// The operator's rules. `rules.rs` fills the maps.

#pragma once

#include "headers.h"

// A class of rules is those of one family that name the same fields.
#define NAMES_PROTOCOL 1
#define NAMES_PORT 2
#define OF_IPV6 4

struct selector {
    __u32 bits;
    __u8 class, protocol;
    __be16 port;
    struct address source;
};

struct rule {
    __u64 packets;
    // The higher rank decides. Its lowest bit is set if the rule denies.
    __u64 rank;
};

struct {
    __uint(type, BPF_MAP_TYPE_LPM_TRIE);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __uint(max_entries, 1);
    __type(key, struct selector);
    __type(value, struct rule);
} rules SEC(".maps");

// A bit for each class that has any rule, so that the others cost no look-up.
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u32);
} classes SEC(".maps");

struct datagram {
    struct address from;
    __u32 id;
};

// The datagrams whose first fragment a rule has allowed. Their others show no port.
struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 4096);
    __type(key, struct datagram);
    __type(value, __u8);
} datagrams SEC(".maps");

static __always_inline struct rule *find_rule(const struct headers *packet, __u32 in_use)
{
    struct selector wanted = {.bits = 8 * (sizeof wanted - sizeof wanted.bits), .source = packet->from};
    struct rule *best = 0;

    UNROLLED
    for (__u8 names = 0; names <= (NAMES_PROTOCOL | NAMES_PORT); names++) {
        wanted.class = names | (packet->is_ipv6 ? OF_IPV6 : 0);
        if (!(in_use >> wanted.class & 1) || (names & NAMES_PORT && !packet->has_port))
            continue;
        wanted.protocol = names & NAMES_PROTOCOL ? packet->protocol : 0;
        wanted.port = names & NAMES_PORT ? packet->port : 0;
        struct rule *rule = bpf_map_lookup_elem(&rules, &wanted);
        if (rule && (!best || rule->rank > best->rank))
            best = rule;
    }
    return best;
}

// A datagram cannot be put together without its first fragment, so that one decides.
static __always_inline int is_denied(struct xdp_md *frame)
{
    __u32 only = 0, *in_use = bpf_map_lookup_elem(&classes, &only);
    struct headers packet = {};
    __u8 yes = 1;

    if (!in_use || !*in_use)
        return 0;
    enum reading reading = read_headers(frame, &packet);
    if (reading != READ || packet.is_discovery)
        return reading == UNREADABLE;

    struct datagram datagram = {packet.from, packet.fragment_id};
    if (packet.part == LATER_FRAGMENT && bpf_map_lookup_elem(&datagrams, &datagram))
        return 0;
    struct rule *rule = find_rule(&packet, *in_use);
    if (!rule)
        return 0;
    __sync_fetch_and_add(&rule->packets, 1);
    if (rule->rank & 1)
        return 1;
    if (packet.part == FIRST_FRAGMENT)
        bpf_map_update_elem(&datagrams, &datagram, &yes, BPF_ANY);
    return 0;
}
