// Extracts the fields that filter rules match on (source, protocol and destination port) from any
// frame, even behind VLAN tags, IP options and IPv6 extension headers.

#pragma once

#include "frame.h"

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/in6.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#include <bpf/bpf_endian.h>

// Linux 5.10's verifier refuses some of the ways in which a compiler lays out a loop.
#define UNROLLED _Pragma("clang loop unroll(full)")

// A frame with more VLAN tags or IPv6 extension headers than these limits is UNREADABLE.
#define MAX_VLAN_TAGS 4
#define MAX_EXTENSIONS 8

// Masks for the fragment fields of IPv4 and IPv6, in host byte order.
#define IP_MORE_FRAGMENTS 0x2000
#define IP_OFFSET 0x1fff
#define IPV6_OFFSET 0xfff8

// An IPv6 address, or an IPv4 address mapped into one.
struct address {
    __be32 words[4];
};

// The result of `read_headers`. UNREADABLE means truncated, malformed or too deeply nested.
enum parse_result { NOT_IP, PARSED, UNREADABLE };

// Whether a packet is a fragment. Only a whole packet or a first fragment has a port.
enum fragment { WHOLE, FIRST_FRAGMENT, LATER_FRAGMENT };

// The fields found in a frame, and the parser's position in it.
struct headers {
    struct address from;
    // Identifies the datagram that a fragment belongs to, together with `from`.
    __u32 fragment_id;
    // The offsets at which the next header starts, and at which IP says that the packet ends. Bytes
    // beyond `end` are padding, which the kernel cuts off.
    __u32 next, end;
    // The destination port, valid if `has_port` is set.
    __be16 port;
    // `fragment` is an `enum fragment`. `is_discovery` marks IPv6 neighbour discovery.
    __u8 protocol, is_ipv6, has_port, fragment, is_discovery;
};

// The IPv4-mapped IPv6 form of an address.
static __always_inline struct address mapped(__be32 ip)
{
    return (struct address){{0, 0, bpf_htonl(0xffff), ip}};
}

// Copies `len` bytes of the next header without advancing. Returns whether the packet has them.
static __always_inline int peek(struct frame frame, struct headers *found, void *into, __u32 len)
{
    return found->next + len <= found->end && load_anywhere(frame, found->next, into, len);
}

// Parses an IPv4 header and advances past it. Returns 0 if it is unreadable.
static __always_inline int read_ipv4(struct frame frame, struct headers *found)
{
    struct iphdr ip;

    if (!peek(frame, found, &ip, sizeof ip) || ip.ihl < 5)
        return 0;
    found->from = mapped(ip.saddr);
    found->protocol = ip.protocol;
    found->fragment_id = (__u32)ip.protocol << 16 | ip.id;
    found->fragment = ip.frag_off & bpf_htons(IP_OFFSET)           ? LATER_FRAGMENT
                  : ip.frag_off & bpf_htons(IP_MORE_FRAGMENTS) ? FIRST_FRAGMENT
                                                               : WHOLE;
    found->end = packet_end(frame, found->next, bpf_ntohs(ip.tot_len));
    found->next += 4 * ip.ihl;
    return 1;
}

// Whether an ICMPv6 message is neighbour discovery, or the multicast listener query without which a
// switch stops forwarding neighbour discovery.
static __always_inline int is_discovery(__u8 type, __u8 hop_limit)
{
    return (type >= 133 && type <= 137 && hop_limit == 255) || (type == 130 && hop_limit == 1);
}

// Whether the next header is an IPv6 extension header.
static __always_inline int is_at_extension(const struct headers *found)
{
    __u8 kind = found->protocol;

    return found->fragment != LATER_FRAGMENT && (kind == IPPROTO_HOPOPTS || kind == IPPROTO_ROUTING ||
                                             kind == IPPROTO_FRAGMENT || kind == IPPROTO_DSTOPTS);
}

// Parses an IPv6 header and its extension headers, and advances past them. Returns 0 if they are
// unreadable.
static __always_inline int read_ipv6(struct frame frame, struct headers *found)
{
    struct ipv6hdr ip;
    struct {
        __u8 next, length;
        __be16 offset;
        __u32 id;
    } extension;
    __u8 type;

    if (!peek(frame, found, &ip, sizeof ip))
        return 0;
    __builtin_memcpy(&found->from, &ip.saddr, sizeof found->from);
    // Refuse an IPv4-mapped source: a socket would show it as IPv4, although the packet was never
    // checked against the IPv4 rules.
    if (!found->from.words[0] && !found->from.words[1] && found->from.words[2] == bpf_htonl(0xffff))
        return 0;
    found->is_ipv6 = 1;
    found->protocol = ip.nexthdr;
    found->next += sizeof ip;
    found->end = packet_end(frame, found->next, bpf_ntohs(ip.payload_len));

    UNROLLED
    for (int count = 0; count < MAX_EXTENSIONS; count++) {
        if (!is_at_extension(found))
            break;
        if (!peek(frame, found, &extension, sizeof extension))
            return 0;
        if (found->protocol == IPPROTO_FRAGMENT) {
            // Fragments within fragments could hide a header from every one of them.
            if (found->fragment != WHOLE)
                return 0;
            found->fragment = extension.offset & bpf_htons(IPV6_OFFSET) ? LATER_FRAGMENT : FIRST_FRAGMENT;
            found->fragment_id = extension.id;
            extension.length = 0;
        }
        found->protocol = extension.next;
        found->next += 8 + 8 * extension.length;
    }
    if (is_at_extension(found))
        return 0;
    if (found->protocol == IPPROTO_ICMPV6 && found->fragment == WHOLE && peek(frame, found, &type, 1))
        found->is_discovery = is_discovery(type, ip.hop_limit);
    return 1;
}

// Parses a frame up to its destination port. The caller must zero `found` first.
static __always_inline enum parse_result read_headers(struct frame frame, struct headers *found)
{
    __be16 type, ports[2];

    found->end = 0xffff;
    found->next = 2 * ETH_ALEN;
    UNROLLED
    for (int tags = 0; tags <= MAX_VLAN_TAGS; tags++) {
        if (!peek(frame, found, &type, sizeof type))
            return UNREADABLE;
        if (type != bpf_htons(ETH_P_8021Q) && type != bpf_htons(ETH_P_8021AD))
            break;
        if (tags == MAX_VLAN_TAGS)
            return UNREADABLE;
        found->next += 4;
    }
    found->next += sizeof type;
    if (type != bpf_htons(ETH_P_IP) && type != bpf_htons(ETH_P_IPV6))
        return NOT_IP;
    if (!(type == bpf_htons(ETH_P_IP) ? read_ipv4(frame, found) : read_ipv6(frame, found)))
        return UNREADABLE;

    __u8 protocol = found->protocol;
    if (found->fragment != LATER_FRAGMENT &&
        (protocol == IPPROTO_TCP || protocol == IPPROTO_UDP || protocol == IPPROTO_SCTP)) {
        if (!peek(frame, found, ports, sizeof ports))
            return UNREADABLE;
        found->port = ports[1];
        found->has_port = 1;
    }
    return PARSED;
}
