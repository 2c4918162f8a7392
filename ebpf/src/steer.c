// senic's packet filter, as one program for the XDP hook and one for the tc hook. The two share their
// code and their maps, and one instance of each serves all rails.

#include "tc.h"
#include "xdp.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";
