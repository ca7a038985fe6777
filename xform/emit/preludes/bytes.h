// 8-bit types, and arithmetic on two 16-bit floats in a word. Both vendors and the simulator share this text.

XF_DEVICE xf_i64 xf_from_i8(xf_byte bits) { return (signed char)bits; }

XF_DEVICE xf_i64 xf_from_u8(xf_byte bits) { return bits; }

XF_DEVICE xf_byte xf_to_i8(xf_i64 x) { return x < -128 ? -128 : x > 127 ? 127 : x; }
XF_DEVICE xf_byte xf_to_i8(float x) { return x != x ? 0 : (int)xf_minimum(xf_maximum(x, -128.0f), 127.0f); }
XF_DEVICE xf_byte xf_to_i8(double x) { return xf_to_i8(xf_to_i64(x)); }

XF_DEVICE xf_byte xf_to_u8(xf_i64 x) { return x < 0 ? 0 : x > 255 ? 255 : x; }
XF_DEVICE xf_byte xf_to_u8(float x) { return (int)xf_minimum(xf_max_ignoring_nan(x, 0.0f), 255.0f); }
XF_DEVICE xf_byte xf_to_u8(double x) { return xf_to_u8(xf_to_i64(x)); }

XF_DEVICE xf_byte xf_to_f8e4m3(float x) { return xf_pack_f8e4m3(x, 0.0f); }
XF_DEVICE xf_byte xf_to_f8e4m3(double x) { return xf_to_f8e4m3(xf_round_to_odd(x)); }

XF_DEVICE xf_byte xf_to_f8e5m2(float x) { return xf_pack_f8e5m2(x, 0.0f); }
XF_DEVICE xf_byte xf_to_f8e5m2(double x) { return xf_to_f8e5m2(xf_round_to_odd(x)); }

XF_DEVICE float xf_from_f8e4m3(xf_byte bits) { return xf_from_f16(xf_f8e4m3_to_f16x2(bits)); }

// An e5m2 is the upper byte of an f16.
XF_DEVICE float xf_from_f8e5m2(xf_byte bits) { return xf_from_f16(bits << 8); }

XF_DEVICE xf_u32 xf_f8e5m2_to_f16x2(xf_u32 bytes) { return xf_pick(bytes, 0, 4, 0, 4, 1); }

// A NaN stays one even if all its payload is in the dropped bits.
XF_DEVICE float xf_truncated_to_tf32(float x) { return x != x ? xf_bits_f32(0x7fc00000) : xf_bits_f32(xf_bits_of(x) & 0xffffe000); }

// Two fields of a word, from bits `low` and `high`, as the fractions of two f16. Neither crosses a byte's edge.
// Under the exponent of 1024, a byte reads as 1024 more than itself; each bit of shift takes one from that exponent.
XF_DEVICE xf_u32 xf_byte_fields(xf_u32 word, int low, int high, int bits) {
  const int a = low & 7, b = high & 7, first = low >> 3, second = high >> 3;
  const xf_u32 mask = (1 << bits) - 1;
  if (bits == 8) return xf_pick(word, 0x6464, first, 4, second, 5);
  const xf_u32 both = high - low == 16 ? word >> 8 * first : xf_pick(word, word, first, first, second, second);
  return xf_and_or(both, mask << a | mask << 16 << b, 0x64006400 - 0x400 * (a | b << 16));
}

// What must be added to xf_byte_fields to leave each field plus `offset`.
XF_DEVICE xf_u32 xf_byte_fields_addend(int low, int high, int offset) { return xf_pack_f16(offset - (1024 >> (low & 7)), offset - (1024 >> (high & 7))); }

// 16 bits of each word, or as many as it has, from bits `low` and `high`. Lanes differ in the byte more often than in the shift.
XF_DEVICE xf_u32 xf_from_bits(xf_u32 x, int low, xf_u32 y, int high) {
  return xf_pick(x >> (low & 7), y >> (high & 7), low >> 3, (low >> 3) + 1, (high >> 3) + 4, ((high >> 3) + 5) & 7);
}

XF_DEVICE xf_u32 xf_f16x2_to_bf16x2(xf_u32 word) { return xf_pack_bf16(xf_from_f16(word), xf_from_f16(word >> 16)); }

XF_DEVICE xf_u32 xf_keep_halves(xf_u32 word, bool low, bool high) { return word & ((low ? 0xffff : 0) | (high ? 0xffff0000 : 0)); }

XF_DEVICE xf_byte xf_byte_at(xf_u32 word, int bit) { return word >> bit; }

// Byte `at` of each of four words. Neighbouring columns share the first two picks.
XF_DEVICE xf_u32 xf_column_of_bytes(xf_u32 a, xf_u32 b, xf_u32 c, xf_u32 d, int at) {
  const int even = at & 2, odd = 2 * (at & 1);
  return xf_pick(xf_pick(a, b, even, even + 4, even + 1, even + 5), xf_pick(c, d, even, even + 4, even + 1, even + 5), odd, odd + 1, odd + 4, odd + 5);
}

// A count outside 0 to 63 shifts every bit out.
XF_DEVICE xf_i64 xf_shift_left(xf_i64 x, xf_i64 count) { return (xf_u64)count < 64 ? (xf_u64)x << count : 0; }

XF_DEVICE xf_i64 xf_shift_right(xf_i64 x, xf_i64 count) { return x >> ((xf_u64)count < 64 ? count : 63); }

XF_DEVICE xf_i64 xf_bit_and(xf_i64 a, xf_i64 b) { return a & b; }

XF_DEVICE xf_i64 xf_bit_or(xf_i64 a, xf_i64 b) { return a | b; }

XF_DEVICE xf_i64 xf_bit_xor(xf_i64 a, xf_i64 b) { return a ^ b; }
