// The minimal XDP program for the benchmark's raw AF_XDP baseline. It redirects all UDP over IPv4
// to one socket, and passes everything else to the kernel.

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

struct {
    __uint(type, BPF_MAP_TYPE_XSKMAP);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u32);
} sockets SEC(".maps");

SEC("xdp.frags")
int receive(struct xdp_md *frame)
{
    struct ethhdr *eth = (void *)(long)frame->data;
    struct iphdr *ip = (void *)(eth + 1);

    if ((void *)(ip + 1) > (void *)(long)frame->data_end || eth->h_proto != bpf_htons(ETH_P_IP) ||
        ip->protocol != IPPROTO_UDP)
        return XDP_PASS;
    return bpf_redirect_map(&sockets, 0, XDP_PASS);
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
