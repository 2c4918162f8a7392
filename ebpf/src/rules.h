// Applies the operator's filter rules to a frame. `rules.rs` fills the maps.

#pragma once

#include "headers.h"

// The bits of a rule's class. Rules of one class have the same address family and name the same
// fields.
#define NAMES_PROTOCOL 1
#define NAMES_PORT 2
#define IS_IPV6 4

// The key of the `rules` trie. A field that the class does not name is zero.
struct selector {
    // The trie's prefix length, counted from `class`.
    __u32 bits;
    __u8 class, protocol;
    __be16 port;
    struct address source;
};

struct rule {
    // How many packets this rule has allowed or denied.
    __u64 packets;
    // Among the rules that match, the highest rank wins. The lowest bit is set if the rule denies.
    __u64 rank;
};

struct {
    __uint(type, BPF_MAP_TYPE_LPM_TRIE);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __uint(max_entries, 1);
    __type(key, struct selector);
    __type(value, struct rule);
} rules SEC(".maps");

// One bitmask with a bit for each class that has a rule, so that empty classes cost no lookup.
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u32);
} classes SEC(".maps");

// Identifies a fragmented IP datagram.
struct datagram {
    struct address from;
    __u32 id;
};

// The datagrams whose first fragment a rule has allowed. Their later fragments carry no port, so
// they are allowed by this map instead.
struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 4096);
    __type(key, struct datagram);
    __type(value, __u8);
} datagrams SEC(".maps");

// Returns the highest-ranking rule that matches, or null. `in_use` is the bitmask from `classes`.
static __always_inline struct rule *find_rule(const struct headers *packet, __u32 in_use)
{
    struct selector key = {.bits = 8 * (sizeof key - sizeof key.bits), .source = packet->from};
    struct rule *best = 0;

    UNROLLED
    for (__u8 names = 0; names <= (NAMES_PROTOCOL | NAMES_PORT); names++) {
        key.class = names | (packet->is_ipv6 ? IS_IPV6 : 0);
        if (!(in_use >> key.class & 1) || (names & NAMES_PORT && !packet->has_port))
            continue;
        key.protocol = names & NAMES_PROTOCOL ? packet->protocol : 0;
        key.port = names & NAMES_PORT ? packet->port : 0;
        struct rule *rule = bpf_map_lookup_elem(&rules, &key);
        if (rule && (!best || rule->rank > best->rank))
            best = rule;
    }
    return best;
}

// Whether the rules deny the frame. While any rule exists, a frame with unreadable headers is
// denied. A datagram cannot be reassembled without its first fragment, so that fragment decides.
static __always_inline int is_denied(struct frame frame)
{
    __u32 zero = 0, *in_use = bpf_map_lookup_elem(&classes, &zero);
    struct headers packet = {};
    __u8 allowed = 1;

    if (!in_use || !*in_use)
        return 0;
    enum parse_result result = read_headers(frame, &packet);
    if (result != PARSED || packet.is_discovery)
        return result == UNREADABLE;

    struct datagram datagram = {packet.from, packet.fragment_id};
    if (packet.fragment == LATER_FRAGMENT && bpf_map_lookup_elem(&datagrams, &datagram))
        return 0;
    struct rule *rule = find_rule(&packet, *in_use);
    if (!rule)
        return 0;
    __sync_fetch_and_add(&rule->packets, packet_count(frame));
    if (rule->rank & 1)
        return 1;
    if (packet.fragment == FIRST_FRAGMENT)
        bpf_map_update_elem(&datagrams, &datagram, &allowed, BPF_ANY);
    return 0;
}
