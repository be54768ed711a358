// PTX's arithmetic, where C++ has no operator that means the same. It includes no library, so that it compiles fast.
#pragma once
#include "runtime.h"

#define INLINE [[gnu::always_inline]] inline

template <class T> constexpr bool is_real = T(0.5) != T(0) && T(0.5) != T(1);
template <class T> constexpr bool is_signed = T(-1) < T(0);
template <class T> constexpr u32 width = 8 * sizeof(T);

// Registers have no type of their own: the bits of a float are kept, and an integer is cut or extended.
template <class To, class From> INLINE To as(From value) {
    if constexpr (is_real<From> && sizeof value == 4) return as<To>(__builtin_bit_cast(u32, value));
    else if constexpr (is_real<From>) return as<To>(__builtin_bit_cast(u64, value));
    else if constexpr (is_real<To> && sizeof(To) == 4) return __builtin_bit_cast(To, u32(value));
    else if constexpr (is_real<To>) return __builtin_bit_cast(To, u64(value));
    else return To(value);
}
template <class To, class From> INLINE void put(To& to, From value) { to = as<To>(value); }
template <class To, class From> INLINE To part(From value, u32 number) { return as<u64>(value) >> width<To> * number; }
template <class T> INLINE auto join(T low, T high) {
    if constexpr (sizeof(T) == 1) return u16(u8(low) | u8(high) << 8);
    else if constexpr (sizeof(T) == 2) return u16(low) | u32(u16(high)) << 16;
    else return as<u32>(low) | u64(as<u32>(high)) << 32;
}

// Both pass over a NaN.
template <class T> INLINE T least(T a, T b) { return a != a || b < a ? b : a; }
template <class T> INLINE T most(T a, T b) { return a != a || b > a ? b : a; }

template <class T> INLINE T high(T a, T b) { return (unsigned __int128)a * (unsigned __int128)b >> width<T>; }
template <class T> INLINE T quotient(T a, T b) { return b == 0 ? -1 : is_signed<T> && b == T(-1) ? -a : a / b; }
template <class T> INLINE T shift_left(T a, u32 by) { return by < width<T> ? T(u64(a) << by) : T(0); }
template <class T> INLINE T shift_right(T a, u32 by) { return by < width<T> ? T(a >> by) : T(-(a < 0)); }
template <class T> INLINE u64 unsigned_bits(T a) { return u64(a) & ~0ull >> (64 - width<T>); }
template <class T> T sum(T a, T b, bool carry_in, bool& carry) {
    auto total = __int128(unsigned_bits(a)) + unsigned_bits(b) + carry_in;
    return carry = total >> width<T>, T(total);
}
template <class T> T difference(T a, T b, bool borrow_in, bool& borrow) {
    auto total = __int128(unsigned_bits(a)) - unsigned_bits(b) - borrow_in;
    return borrow = total < 0, T(total);
}
template <class T> INLINE s32 top_bit(T a) { return a = a < 0 ? ~a : a, a ? 63 - __builtin_clzll(a) : -1; }
template <class T> T reversed(T a) {
    T result = 0;
    for (u32 bit = 0; bit < width<T>; bit++) result = result << 1 | (a >> bit & 1);
    return result;
}
template <class T> INLINE T field(T a, u8 start, u8 length) {
    u32 spare = width<T> - least<u32>(length, width<T>);
    return shift_right(shift_left(shift_right(a, start), spare), spare);
}
template <class T> INLINE T with_field(T a, T value, u8 start, u8 length) {
    T mask = shift_left(T(~shift_left(T(-1), length)), start);
    return (a & ~mask) | (shift_left(value, start) & mask);
}
INLINE u32 permuted(u64 bytes, u32 selectors) {
    u32 result = 0;
    for (u32 at = 0; at < 4; at++, selectors >>= 4) {
        s8 byte = bytes >> 8 * (selectors & 7);
        result |= u32(u8(selectors & 8 ? byte >> 7 : byte)) << 8 * at;
    }
    return result;
}
// Bit 4a + 2b + c of the table is the result for the bits a, b and c.
INLINE u32 looked_up(u32 a, u32 b, u32 c, u32 table) {
    auto pick = [](u32 by, u32 one, u32 zero) { return (by & one) | (~by & zero); };
    auto pair = [&](u32 at) { return pick(c, -(table >> (at + 1) & 1), -(table >> at & 1)); };
    return pick(a, pick(b, pair(6), pair(4)), pick(b, pair(2), pair(0)));
}
template <class A, class B> u32 byte_dot(A a, B b, u32 total) {
    for (u32 at = 0; at < 32; at += 8) total += field(a, at, 8) * field(b, at, 8);
    return total;
}
template <class To, class From> INLINE To clamped(From value) {
    constexpr To top = ~0ull >> (64 - width<To> + is_signed<To>), bottom = is_signed<To> ? ~top : 0;
    return value != value ? 0 : f80(value) >= top ? top : f80(value) <= bottom ? bottom : To(value);
}

enum Rounding { nearest, to_zero, down, up };

INLINE f32 fused(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
INLINE f64 fused(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
INLINE f80 fused(f80 a, f80 b, f80 c) { return __builtin_fmal(a, b, c); }
template <class T, class Sign> INLINE T signed_as(T a, Sign sign) { return __builtin_copysign(a, sign); }
template <class T> INLINE T saturated(T a) { return a > 1 ? 1 : a > 0 ? a : 0; }
template <class T> INLINE T rectified(T a) { return a < 0 ? 0 : a; }
INLINE f32 flushed(f32 a) { return __builtin_fabsf(a) < 0x1p-126f ? signed_as(0.0f, a) : a; }

// Keeps 10 bits of the mantissa, after adding `bias` to the 13 that go.
INLINE f32 as_tf32(f32 a, u32 bias) { return a != a ? a : as<f32>((as<u32>(a) + bias) & ~0x1fffu); }

// Whether the rounding makes a number of this sign larger in magnitude.
INLINE bool goes_outwards(Rounding rounding, bool negative) { return rounding == (negative ? down : up); }

template <class To, class From> INLINE To rounded(From exact, Rounding rounding) {
    To near = exact;
    if (rounding == nearest) return near;
    bool outwards = goes_outwards(rounding, exact < 0);
    bool inside = exact < 0 ? near > exact : near < exact, outside = exact < 0 ? near < exact : near > exact;
    return as<To>(as<u64>(near) + (outwards ? inside : -outside));
}

// A float of fewer than 32 bits. LARGEST is the code of its largest finite value.
template <class Bits, int MANTISSA, u32 LARGEST> struct Narrow {
    static constexpr u32 SIGN = 1 << (width<Bits> - 1), NOT_A_NUMBER = SIGN - 1;
    static constexpr int BIAS = (SIGN >> MANTISSA) / 2 - 1;

    INLINE static f32 decode(Bits bits) {
        if (BIAS == 127) return as<f32>(u32(bits) << 16);
        u32 code = bits & ~SIGN;
        f32 size = code <= LARGEST ? as<f32>(code << (23 - MANTISSA)) * as<f32>((254 - BIAS) << 23)
                   : code == LARGEST + 1 && code != NOT_A_NUMBER ? __builtin_inff()
                                                                 : __builtin_nanf("");
        return bits & SIGN ? -size : size;
    }

    [[gnu::noinline]] static Bits encode(f64 value, Rounding rounding, bool keep_finite) {
        if (value != value) return NOT_A_NUMBER;
        bool negative = __builtin_signbit(value), outwards = goes_outwards(rounding, negative);
        f64 size = __builtin_fabs(value);
        s64 exponent = most<s64>((as<s64>(size) >> 52) - 1023, 1 - BIAS);
        f64 units = size * as<f64>((1023 + MANTISSA - exponent) << 52);
        units = rounding == nearest ? __builtin_rint(units) : outwards ? __builtin_ceil(units) : __builtin_floor(units);
        f64 code = ((exponent + BIAS - 1) << MANTISSA) + units;
        keep_finite |= rounding != nearest && !outwards && __builtin_isfinite(value);
        return (negative ? SIGN : 0) | u32(least<f64>(code, LARGEST + !keep_finite));
    }
};
using f16 = Narrow<u16, 10, 0x7bff>;
using bf16 = Narrow<u16, 7, 0x7f7f>;
using e4m3 = Narrow<u8, 3, 0x7e>;
using e5m2 = Narrow<u8, 2, 0x7b>;
