// Reads a frame, which may lie in several buffers.
//
// The program is compiled twice. With MULTI_BUFFER it handles jumbo frames, and needs the helpers
// that came with Linux 5.18. Without MULTI_BUFFER it loads on older kernels, whose frames have one
// buffer.

#pragma once

#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

#ifdef MULTI_BUFFER
#define PROGRAM_SECTION "xdp.frags"
#else
#define PROGRAM_SECTION "xdp"
#endif

// The highest offset that is read directly from the first buffer. The verifier needs a bound, and
// no driver's first buffer is longer.
#define MAX_LINEAR_OFFSET 0x3fff

// Copies `len` bytes from an even offset, and returns whether the frame has them. Any of them may
// lie beyond the first buffer: with jumbo frames, mlx5 leaves that buffer empty.
static __always_inline int load(struct xdp_md *frame, __u64 offset, void *into, __u32 len)
{
    // The verifier must see the bound checked on the very register that is added to the pointer.
    barrier_var(offset);
    if (offset <= MAX_LINEAR_OFFSET) {
        void *from = (void *)(long)frame->data + offset;
        // The verifier must see the bytes read through the very pointer that was checked.
        barrier_var(from);
        if (from + len <= (void *)(long)frame->data_end) {
            __builtin_memcpy(into, __builtin_assume_aligned(from, 2), len);
            return 1;
        }
    }
#ifdef MULTI_BUFFER
    return !bpf_xdp_load_bytes(frame, offset, into, len);
#else
    return 0;
#endif
}

// Like `load`, at an offset that depends on earlier headers. With both of `load`'s branches at each
// such header, the verifier of Linux 6.18 would pass its limit of a million instructions.
static __always_inline int load_anywhere(struct xdp_md *frame, __u64 offset, void *into, __u32 len)
{
#ifdef MULTI_BUFFER
    return !bpf_xdp_load_bytes(frame, offset, into, len);
#else
    return load(frame, offset, into, len);
#endif
}

// Whether the frame is at least `len` bytes long.
static __always_inline int has_length(struct xdp_md *frame, __u64 len)
{
#ifdef MULTI_BUFFER
    return len <= bpf_xdp_get_buff_len(frame);
#else
    return len <= (__u64)((void *)(long)frame->data_end - (void *)(long)frame->data);
#endif
}
