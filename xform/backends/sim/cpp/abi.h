// What a simulated kernel may call. No standard header, as every kernel compiles this again.
#pragma once

typedef unsigned char xf_byte;
typedef unsigned short xf_u16;
typedef unsigned xf_u32;
typedef long long xf_i64;
typedef unsigned long long xf_u64;

#define XF_METHOD inline
#include "wide_key.h"

struct xf_tile { int id; };
struct xf_map { int id; };

namespace xf_sim {

// Each register of a kernel that uses wgmma has a stamp: the count of fences at its last ordinary access,
// or one of these flags with the number of the wgmma group that last used it.
constexpr xf_u32 ACCUMULATING = 1u << 31, MULTIPLYING = 1u << 30, GROUP_BITS = MULTIPLYING - 1;
constexpr int NO_COORDINATE = -2147483647 - 1;

enum Atomic { SUM, MAX, MIN };
struct Fragment { void* values; xf_u32* stamps; };
struct Coordinates { int along[5]; };
enum Element { F16, BF16, TF32, F32, E4M3, E5M2, I8, U8 };
struct Product {
  Element a_type, b_type;
  Fragment d, a, b;
  int columns = 0;  // the rest is for wgmma
  xf_u64 a_descriptor = 0, b_descriptor = 0;
  bool a_transposed = false, b_transposed = false, accumulate = true;
};

extern int thread_index, block_index, block_count;
extern xf_u32 fence_count;

[[noreturn]] void bad_registers(int at, int count, int size);
void check_register(xf_u32 stamp, bool writing);
void declare_shared(int bytes, int line);
xf_tile declare_tile(int offset, int bytes, const char* name, int line);
int uniform(int value, int line);

void load(void* to, const void* base, xf_i64 offset, int item, int count, bool ok, int line);
void store(const void* from, void* base, xf_i64 offset, int item, int count, bool ok, int line);
int ticket(int* base, xf_i64 offset, bool ordered, int line);
void atomic(Atomic kind, float* base, xf_i64 offset, float value, int line);
void atomic(Atomic kind, double* base, xf_i64 offset, double value, int line);
void atomic(Atomic kind, xf_i64* base, xf_i64 offset, xf_i64 value, int line);
void post(void* base, xf_i64 offset, const void* value, int item, bool is_float, int line);
void receive(void* value, void* base, xf_i64 offset, int item, bool is_float, int line);
void load_shared(void* to, xf_tile tile, int offset, int bytes, bool ok, int line);
void store_shared(const void* from, xf_tile tile, int offset, int bytes, bool ok, int line);
void shuffle(void* value, int bytes, int mask, int line);

void warp_sync(int line);
void block_sync(int line);
void named_barrier(int id, int threads, bool waits, int line);
void cluster_sync(int line);

void copy_async(xf_tile tile, int offset, const void* base, xf_i64 from, int item, int count, bool ok, int line);
void copy_commit();
void copy_wait(int pending);
void move_matrices(void* registers, xf_tile tile, int offset, int count, bool transpose, bool storing, int line);
void mma(const Product& product, int line);
void mfma(const Product& product, int side, int count, int line);
void regroup_bytes(xf_byte* bytes, int count, int line);
void count_sched_group();

xf_u64 descriptor(xf_tile tile, int offset, int swizzle, int leading, int stride, int line);
xf_u64 advance(xf_u64 descriptor, int bytes, int line);
void wgmma(const Product& product, int line);
void wgmma_fence(int line);
void wgmma_commit(int line);
void wgmma_wait(int pending, int line);
void fence_async();
void set_registers(int count, bool growing, int line);

void mbar_init(xf_tile tile, int offset, int arrivals, int line);
void mbar_arrive(xf_tile tile, int offset, int bytes, int line);
void mbar_arrive_at(xf_tile tile, int offset, int rank, int line);
void copy_arrive(xf_tile tile, int offset, int line);
void mbar_wait(xf_tile tile, int offset, int parity, int line);
void tma_load(xf_tile tile, int offset, xf_map map, xf_tile bar_tile, int bar_offset, bool multicast, int ranks,
              const Coordinates& at, int line);
void tma_store(xf_tile tile, int offset, xf_map map, const Coordinates& at, int line);
void tma_commit();
void tma_wait(int pending, int line);

}  // namespace xf_sim

// The runtime compiles these once, from the text that the preludes use.
#define XF_FLOATING(T)                                                                                       \
  T xf_fma(T, T, T), xf_exp(T), xf_exp2(T), xf_log(T), xf_sqrt(T), xf_rsqrt(T), xf_tanh(T), xf_erf(T),       \
      xf_sin(T), xf_cos(T), xf_floor(T), xf_round(T), xf_sigmoid(T), xf_gelu(T), xf_gelu_tanh(T), xf_max_ignoring_nan(T, T), \
      xf_divide(T, T), xf_difference(T, T), xf_log1p(T), xf_expm1(T), xf_ceil(T), xf_silu(T);                \
  xf_u16 xf_to_f16(T), xf_to_bf16(T);
#define XF_WIDE(T) T xf_pow(T, T), xf_abs(T), xf_relu(T); int xf_to_i32(T); xf_i64 xf_to_i64(T);
#define XF_NUMERIC(T) T xf_floordiv(T, T), xf_mod(T, T), xf_maximum(T, T), xf_minimum(T, T);
XF_FLOATING(float) XF_FLOATING(double)
XF_WIDE(float) XF_WIDE(double) XF_WIDE(xf_i64)
XF_NUMERIC(float) XF_NUMERIC(double) XF_NUMERIC(xf_i64) XF_NUMERIC(int)
bool xf_maximum(bool, bool), xf_minimum(bool, bool);
xf_i64 xf_saturated_sum(xf_u64, double);
float xf_fast_tanh(float), xf_small_tanh(float), xf_damping(float), xf_from_f16(xf_u16), xf_from_bf16(xf_u16), xf_bits_f32(xf_u32);
double xf_bits_f64(xf_u64);
xf_u32 xf_pack_f16(float, float), xf_pack_bf16(float, float);

xf_byte xf_to_i8(xf_i64), xf_to_i8(float), xf_to_i8(double), xf_to_u8(xf_i64), xf_to_u8(float), xf_to_u8(double);
xf_byte xf_to_f8e4m3(float), xf_to_f8e4m3(double), xf_to_f8e5m2(float), xf_to_f8e5m2(double);
float xf_from_f8e4m3(xf_byte), xf_from_f8e5m2(xf_byte), xf_truncated_to_tf32(float);
xf_i64 xf_from_i8(xf_byte), xf_from_u8(xf_byte), xf_shift_left(xf_i64, xf_i64), xf_shift_right(xf_i64, xf_i64);
xf_i64 xf_bit_and(xf_i64, xf_i64), xf_bit_or(xf_i64, xf_i64), xf_bit_xor(xf_i64, xf_i64);
xf_u32 xf_pack_f8e4m3(float, float), xf_pack_f8e5m2(float, float), xf_f8e4m3_to_f16x2(xf_u32), xf_f8e5m2_to_f16x2(xf_u32);
xf_u32 xf_pick(xf_u32, xf_u32, int, int, int, int), xf_fma_f16x2(xf_u32, xf_u32, xf_u32), xf_fma_bf16x2(xf_u32, xf_u32, xf_u32);
xf_u32 xf_byte_fields(xf_u32, int, int, int), xf_f16x2_to_bf16x2(xf_u32), xf_keep_halves(xf_u32, bool, bool);
xf_u32 xf_byte_fields_addend(int, int, int), xf_from_bits(xf_u32, int, xf_u32, int), xf_and_or(xf_u32, xf_u32, xf_u32);
xf_u32 xf_column_of_bytes(xf_u32, xf_u32, xf_u32, xf_u32, int);
xf_byte xf_byte_at(xf_u32, int);

xf_i64 xf_place_key(float, xf_i64), xf_exact_key(float, xf_i64), xf_key_place(xf_i64), xf_key_place(xf_key), xf_key_i64(xf_key);
xf_key xf_place_key(double, xf_i64), xf_place_key(xf_i64, xf_i64), xf_exact_key(double, xf_i64), xf_exact_key(xf_i64, xf_i64);
float xf_key_f32(xf_i64), xf_gated(float, float);
double xf_key_f64(xf_key), xf_gated(double, double);
