// Steers senic's packets to AF_XDP, drops those from strangers, and passes all else to the kernel.
//
// A packet is senic's if it is whole, plain UDP to the rail's address and port. One with a VLAN
// tag, IP options, an extension header or in fragments goes to the kernel, where the rail's
// ordinary socket receives it. Nothing here is trusted: the AEAD tag is the real check.

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define IP_FRAGMENT 0x3fff // "more fragments", and the offset

// An IPv6 address, or an IPv4 address mapped into one.
struct address {
    __be32 words[4];
};

// The loader sets these, and the sizes of `peers` and `sockets`.
const volatile __be16 port;
const volatile struct address own_v4;
const volatile struct address own_v6;

struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __uint(max_entries, 1);
    __type(key, struct address);
    __type(value, __u8);
} peers SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_XSKMAP);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u32);
} sockets SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u64);
} strangers SEC(".maps");

static __always_inline int is_own(const struct address *to, const volatile struct address *own)
{
    return to->words[0] == own->words[0] && to->words[1] == own->words[1] &&
           to->words[2] == own->words[2] && to->words[3] == own->words[3];
}

static __always_inline struct address mapped(__be32 ip)
{
    return (struct address){{0, 0, bpf_htonl(0xffff), ip}};
}

// Returns whether the packet is senic's, and then its source.
static __always_inline int parse(void *data, void *end, struct address *from)
{
    struct ethhdr *eth = data;
    struct udphdr *udp;
    struct address to;

    if ((void *)(eth + 1) > end)
        return 0;
    if (eth->h_proto == bpf_htons(ETH_P_IP)) {
        struct iphdr *ip = (void *)(eth + 1);
        udp = (void *)(ip + 1);
        if ((void *)(udp + 1) > end || ip->ihl != 5 || ip->protocol != IPPROTO_UDP ||
            ip->frag_off & bpf_htons(IP_FRAGMENT))
            return 0;
        *from = mapped(ip->saddr);
        to = mapped(ip->daddr);
        return udp->dest == port && is_own(&to, &own_v4);
    }
    if (eth->h_proto == bpf_htons(ETH_P_IPV6)) {
        struct ipv6hdr *ip = (void *)(eth + 1);
        udp = (void *)(ip + 1);
        if ((void *)(udp + 1) > end || ip->nexthdr != IPPROTO_UDP)
            return 0;
        __builtin_memcpy(from, &ip->saddr, sizeof *from);
        __builtin_memcpy(&to, &ip->daddr, sizeof to);
        return udp->dest == port && is_own(&to, &own_v6);
    }
    return 0;
}

SEC("xdp.frags")
int senic(struct xdp_md *context)
{
    struct address from;

    if (!parse((void *)(long)context->data, (void *)(long)context->data_end, &from))
        return XDP_PASS;
    if (!bpf_map_lookup_elem(&peers, &from)) {
        __u32 only = 0;
        __u64 *count = bpf_map_lookup_elem(&strangers, &only);
        if (count)
            ++*count;
        return XDP_DROP;
    }
    // A queue without a socket leaves the packet to the kernel's.
    return bpf_redirect_map(&sockets, context->rx_queue_index, XDP_PASS);
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
