// Reads a frame at either of the two hooks, XDP and tc. A frame may lie in several buffers.
//
// The programs are compiled twice. With MULTI_BUFFER the XDP program handles jumbo frames, and needs
// the helpers that came with Linux 5.18. Without MULTI_BUFFER it loads on older kernels, whose XDP
// frames have one buffer.

#pragma once

#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

#ifdef MULTI_BUFFER
#define XDP_SECTION "xdp.frags"
#else
#define XDP_SECTION "xdp"
#endif

// The highest offset that is read directly from the first buffer. The verifier needs a bound, and
// no driver's first buffer is longer.
#define MAX_LINEAR_OFFSET 0x3fff

// A program's context. Every function is inlined, so each program keeps only its own hook's code.
struct frame {
    enum { XDP_HOOK, TC_HOOK } hook;
    union {
        struct xdp_md *xdp;
        struct __sk_buff *skb;
    };
};

// Copies `len` bytes from an even offset, and returns whether the frame has them. Any of them may
// lie beyond the first buffer: with jumbo frames, mlx5 leaves that buffer empty.
static __always_inline int load(struct frame frame, __u64 offset, void *into, __u32 len)
{
    if (frame.hook == TC_HOOK)
        return !bpf_skb_load_bytes(frame.skb, offset, into, len);
    // The verifier must see the bound checked on the very register that is added to the pointer.
    barrier_var(offset);
    if (offset <= MAX_LINEAR_OFFSET) {
        void *from = (void *)(long)frame.xdp->data + offset;
        // The verifier must see the bytes read through the very pointer that was checked.
        barrier_var(from);
        if (from + len <= (void *)(long)frame.xdp->data_end) {
            __builtin_memcpy(into, __builtin_assume_aligned(from, 2), len);
            return 1;
        }
    }
#ifdef MULTI_BUFFER
    return !bpf_xdp_load_bytes(frame.xdp, offset, into, len);
#else
    return 0;
#endif
}

// Like `load`, at an offset that depends on earlier headers. With both of `load`'s branches at each
// such header, the verifier of Linux 6.18 would pass its limit of a million instructions.
static __always_inline int load_anywhere(struct frame frame, __u64 offset, void *into, __u32 len)
{
#ifdef MULTI_BUFFER
    if (frame.hook == XDP_HOOK)
        return !bpf_xdp_load_bytes(frame.xdp, offset, into, len);
#endif
    return load(frame, offset, into, len);
}

// Whether the frame is at least `len` bytes long.
static __always_inline int has_length(struct frame frame, __u64 len)
{
    if (frame.hook == TC_HOOK)
        return len <= frame.skb->len;
#ifdef MULTI_BUFFER
    return len <= bpf_xdp_get_buff_len(frame.xdp);
#else
    return len <= (__u64)((void *)(long)frame.xdp->data_end - (void *)(long)frame.xdp->data);
#endif
}

// Whether the frame holds several packets of one flow behind one set of headers. tc runs after GRO
// has merged them.
static __always_inline int is_merged(struct frame frame)
{
    return frame.hook == TC_HOOK && frame.skb->gso_size;
}

// How many packets the frame stands for.
static __always_inline __u32 packet_count(struct frame frame)
{
    __u32 count = frame.hook == TC_HOOK ? frame.skb->gso_segs : 1;

    return count ? count : 1;
}

// Where an IP packet ends, whose length field is `len` and counts from `start`. A merged packet may
// be too long for that field.
static __always_inline __u32 packet_end(struct frame frame, __u32 start, __u32 len)
{
    return is_merged(frame) ? frame.skb->len : start + len;
}
