// Sines and cosines of any argument. Both vendors and the simulator share this text.

// The binary digits of 2 / pi, after 64 zeros.
XF_TABLE xf_u32 xf_two_over_pi[] = {
    0, 0, 0xa2f9836e, 0x4e441529, 0xfc2757d1, 0xf534ddc0, 0xdb629599, 0x3c439041, 0xfe5163ab, 0xdebbc561, 0xb7246e3a, 0x424dd2e0,
    0x06492eea, 0x09d1921c, 0xfe1deb1c, 0xb129a73e, 0xe88235f5, 0x2ebb4484, 0xe99c7026, 0xb45f7e41, 0x3991d639, 0x835339f4,
    0x9c845f8b, 0xbdf9283b, 0x1ff897ff, 0xde05980f, 0xef2f118b, 0x5a0a6d1f, 0x6d367ecf, 0x27cb09b7, 0x4f463f66, 0x9e5fea2d,
    0x7527bac7, 0xebe5f17b, 0x3d0739f7, 0x8a5292ea, 0x6bfb5fb1, 0x1f8d5d08, 0x56033046, 0xfc7b6bab};

struct xf_angle { double rest; int quarters; };

// Payne and Hanek's reduction: only 192 digits of 2 / pi bear on the quarter turns modulo 4 and what is left.
XF_OUTLINED xf_angle xf_reduce_large_angle(double x) {
  const xf_u64 bits = xf_bits_of(x), mantissa = (bits & 0xfffffffffffff) | 1ull << 52;
  const int exponent = bits >> 52 & 0x7ff, first = exponent - 1013;
  if (exponent == 0x7ff) return {x - x, 0};
  xf_u64 high = 0, low = 0, carry = 0;
  for (int word = first / 32 + 5; word >= first / 32; --word) {
    const xf_u64 digits = (xf_u32)(((xf_u64)xf_two_over_pi[word] << 32 | xf_two_over_pi[word + 1]) >> (32 - first % 32));
    const xf_u64 sum = digits * (xf_u32)mantissa + (xf_u32)carry;
    carry = (carry >> 32) + (sum >> 32) + digits * (mantissa >> 32);
    low = low >> 32 | high << 32;
    high = high >> 32 | sum << 32;
  }
  const xf_u64 flip = 0 - (high >> 61 & 1);
  const int quarters = (high >> 62) - flip;
  const double turns = xf_fma((double)(low ^ flip), 0x1p-126, (double)((high ^ flip) << 2) * 0x1p-64);
  const double rest = (flip ? -turns : turns) * 1.5707963267948966;
  return {x < 0 ? -rest : rest, x < 0 ? -quarters : quarters};
}

// The sine, `shift` quarter turns further on.
XF_DEVICE float xf_shifted_sine(float x, int shift) {
  const float n = xf_round(x * 0.636619772f);
  float r = xf_fma(n, 1.7151245e-15f, xf_fma(n, 4.371139e-8f, xf_fma(n, -1.5707964f, x)));
  if (xf_abs(x) < 1e5f) {
    shift += (int)n;
  } else {
    const xf_angle angle = xf_reduce_large_angle(x);
    r = (float)angle.rest, shift += angle.quarters;
  }
  const float z = r * r, sine = xf_fma(r * z, xf_polynomial(z, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880), r);
  const float cosine = xf_polynomial(z, 1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800), value = shift & 1 ? cosine : sine;
  return shift & 2 ? -value : value;
}
XF_DEVICE double xf_shifted_sine(double x, int shift) {
  const double n = xf_round(x * 0.6366197723675814);
  const xf_angle angle = !(xf_abs(x) < 1e9) ? xf_reduce_large_angle(x)
      : xf_angle{xf_fma(n, 1.4973849048591698e-33, xf_fma(n, -6.123233995736766e-17, xf_fma(n, -1.5707963267948966, x))), (int)n};
  const double r = angle.rest, z = r * r;
  shift += angle.quarters;
  const double value = shift & 1
      ? xf_polynomial(z, 1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800, 1. / 479001600, -1. / 87178291200, 1. / 20922789888000)
      : xf_fma(r * z, xf_polynomial(z, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800, 1. / 6227020800, -1. / 1307674368000), r);
  return shift & 2 ? -value : value;
}

XF_DEVICE float xf_sin(float x) { return x == 0 ? x : xf_shifted_sine(x, 0); }
XF_DEVICE double xf_sin(double x) { return x == 0 ? x : xf_shifted_sine(x, 0); }

XF_DEVICE float xf_cos(float x) { return xf_shifted_sine(x, 1); }
XF_DEVICE double xf_cos(double x) { return xf_shifted_sine(x, 1); }
