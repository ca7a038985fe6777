// Narrowing for machines that have no instruction for it: AMD and the simulator.

// The upper half is the result. Adding just under half a place, or exactly half if odd, rounds to even.
XF_DEVICE xf_u32 xf_rounded_for_bf16(float x) { return x != x ? 0x7fff0000 : xf_bits_of(x) + 0x7fff + (xf_bits_of(x) >> 16 & 1); }

XF_DEVICE xf_u16 xf_to_bf16(float x) { return xf_rounded_for_bf16(x) >> 16; }

XF_DEVICE xf_u32 xf_pack_bf16(float low, float high) { return xf_upper_halves(xf_rounded_for_bf16(low), xf_rounded_for_bf16(high)); }
