// The instructions that the preludes' shared formulas stand on, and then those formulas.
#pragma once
#include <cfloat>
#include <cmath>
#include <cstring>

#include "abi.h"

#define XF_DEVICE
#define XF_OUTLINED static
#define XF_TABLE static const

template <class To, class From> static To xf_cast_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
static float flushed(float x) { return std::fabs(x) < FLT_MIN ? std::copysign(0.0f, x) : x; }

float xf_bits_f32(xf_u32 bits) { return xf_cast_bits<float>(bits); }
double xf_bits_f64(xf_u64 bits) { return xf_cast_bits<double>(bits); }
static xf_u32 xf_bits_of(float x) { return xf_cast_bits<xf_u32>(x); }
static xf_u64 xf_bits_of(double x) { return xf_cast_bits<xf_u64>(x); }

#define XF_FROM_LIBRARY(T)                                               \
  T xf_fma(T a, T b, T c) { return std::fma(a, b, c); }                  \
  T xf_difference(T a, T b) { return a - b; }                            \
  T xf_sqrt(T x) { return std::sqrt(x); }                                \
  T xf_rsqrt(T x) { return 1 / std::sqrt((double)x); }                   \
  T xf_floor(T x) { return std::floor(x); }                              \
  T xf_round(T x) { return std::nearbyint(x); }                          \
  T xf_abs(T x) { return std::fabs(x); }                                 \
  T xf_max_ignoring_nan(T a, T b) { return std::fmax(a, b); }                        \
  static T xf_copysign(T x, T sign) { return std::copysign(x, sign); }
XF_FROM_LIBRARY(float) XF_FROM_LIBRARY(double)

float xf_maximum(float a, float b) { return a > b || a != a ? a : b; }
float xf_minimum(float a, float b) { return a < b || a != a ? a : b; }

// The hardware's one-instruction forms know no denormals.
float xf_exp2(float x) { return flushed(std::exp2(x)); }
static float xf_reciprocal(float x) { return flushed(1 / flushed(x)); }
float xf_fast_tanh(float x) { return x != x ? x : xf_bits_f32(xf_bits_of(std::tanh(x)) + 0x1000 & ~0x1fff); }  // 11 bits
static double xf_unfused_product(double a, double b) { return a * b; }

float xf_from_f16(xf_u16 bits) {
  xf_u32 rest = bits & 0x7fff;
  float size = rest >= 0x7c00 ? xf_bits_f32(0x7f800000 | rest << 13) : rest < 0x400 ? rest * 0x1p-24f : xf_bits_f32((rest << 13) + (112 << 23));
  return bits & 0x8000 ? -size : size;
}

xf_u16 xf_to_f16(float x) {
  xf_u32 sign = xf_bits_of(x) >> 16 & 0x8000, rest = xf_bits_of(x) & 0x7fffffff;
  if (x != x) return 0x7fff;
  if (std::fabs(x) >= 65520) return sign | 0x7c00;
  if (std::fabs(x) < 0x1p-14f) return sign | (xf_u32)std::nearbyint(std::fabs(x) * 0x1p24f);
  return sign | (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}

xf_u32 xf_pack_f16(float low, float high) { return xf_to_f16(low) | (xf_u32)xf_to_f16(high) << 16; }
static xf_u32 xf_upper_halves(xf_u32 low, xf_u32 high) { return low >> 16 | (high & 0xffff0000); }

xf_u32 xf_pick(xf_u32 x, xf_u32 y, int a, int b, int c, int d) {
  auto byte = [both = (xf_u64)y << 32 | x](int number) { return (xf_u32)(both >> 8 * number) & 0xff; };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}
xf_u32 xf_and_or(xf_u32 x, xf_u32 kept, xf_u32 set) { return (x & kept) | set; }

#define XF_FMA_PAIR(type)                                                                                                \
  xf_u32 xf_fma_##type##x2(xf_u32 a, xf_u32 b, xf_u32 c) {                                                               \
    auto half = [&](int at) { return (double)xf_from_##type(a >> at) * xf_from_##type(b >> at) + xf_from_##type(c >> at); }; \
    return xf_to_##type(half(0)) | (xf_u32)xf_to_##type(half(16)) << 16;                                                 \
  }
XF_FMA_PAIR(f16) XF_FMA_PAIR(bf16)

#include "narrowing.h"
#include "numbers.h"
#include "fp8.h"
#include "bytes.h"
#include "functions.h"
#include "trigonometry.h"
#include "ranking.h"
