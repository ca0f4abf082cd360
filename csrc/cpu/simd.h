// Vectors of kLanes floats, in GCC/Clang vector extensions, and the matrices made of them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "../variants.h"

#define CTFAST_INLINE [[gnu::always_inline]] inline
// A kernel is one function with all its lambdas inlined, so its accumulators stay in registers.
#define CTFAST_KERNEL [[gnu::flatten, gnu::noinline]]

namespace ctfast::CTFAST_VARIANT {

constexpr Index kLanes = CTFAST_LANES;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef float Quad __attribute__((vector_size(16)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));

CTFAST_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
CTFAST_INLINE void store(float* to, Vec x) { *reinterpret_cast<UnalignedVec*>(to) = x; }
CTFAST_INLINE Vec splat(float x) { return x - Vec{}; }
// Like the hardware, gives `b` where either is NaN.
CTFAST_INLINE Vec max(Vec a, Vec b) {
  // GCC does not find the one instruction by itself.
#if CTFAST_LANES == 8 && defined(__AVX__)
  return __builtin_ia32_maxps256(a, b);
#else
  return a > b ? a : b;
#endif
}
CTFAST_INLINE Vec only(Ints mask, Vec x) { return mask ? x : Vec{}; }

CTFAST_INLINE Vec sqrt(Vec x) {
  for (Index lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// first, first + 1, ...
CTFAST_INLINE Ints counting(Index first) {
  constexpr Ints kIota = []<int... Lane>(std::integer_sequence<int, Lane...>) {
    return Ints{Lane...};
  }(std::make_integer_sequence<int, kLanes>{});
  return kIota + static_cast<std::int32_t>(first);
}

// The lanes with 0 <= first + lane < count, by one comparison of numbers shifted by 2^31.
CTFAST_INLINE Ints within(Index first, Index count) {
  const Bits shifted = Bits(counting(0)) + (static_cast<std::uint32_t>(first) ^ 0x80000000u);
  return Ints(shifted) < static_cast<std::int32_t>(count + INT32_MIN);
}

// 2^x for x <= 127, to a relative 3e-7; exactly 0 from -127 down. NaN stays NaN.
template <int Count>
CTFAST_INLINE void exp2(Vec (&x)[Count]) {
  constexpr float kRound = 12582912.0f + 127.0f;  // 1.5 * 2^23, and the exponent's bias
  // A polynomial fitted to the relative error on [-1/2, 1/2].
  constexpr float kTerms[] = {0.00132647272f, 0.00967151281f, 0.0555073374f,
                              0.240222421f,   0.693146978f,   1.0f};
  Vec rounded[Count], p[Count];
  for (int k = 0; k < Count; ++k) {
    x[k] = max(splat(-127.0f), x[k]);
    rounded[k] = x[k] + kRound;
    x[k] -= rounded[k] - kRound;
    p[k] = splat(kTerms[0]);
  }
  for (int term = 1; term < 6; ++term) {
    for (int k = 0; k < Count; ++k) p[k] = p[k] * x[k] + kTerms[term];
  }
  for (int k = 0; k < Count; ++k) x[k] = p[k] * Vec(Bits(rounded[k]) << 23);
}

CTFAST_INLINE Vec exp2(Vec x) {
  Vec one[] = {x};
  exp2(one);
  return one[0];
}

constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;

// log2(x) for positive x, by the series of atanh on a mantissa within [1/sqrt(2), sqrt(2)).
CTFAST_INLINE Vec log2(Vec x) {
  const Ints exponent = Ints(Bits(x) - 0x3f3504f3u) >> 23;
  const Vec mantissa = Vec(Bits(x) - (Bits(exponent) << 23));
  const Vec z = (mantissa - 1.0f) / (mantissa + 1.0f), zz = z * z;
  const Vec series = z * (1.0f + zz * (1.0f / 3 + zz * (1.0f / 5 + zz * (1.0f / 7))));
  return __builtin_convertvector(exponent, Vec) + series * (2 * kLog2E);
}

CTFAST_INLINE Vec sigmoid(Vec x) {
  const Vec small = exp2(max(x, -x) * -kLog2E);
  return (x > 0.0f ? splat(1.0f) : small) / (1.0f + small);
}

CTFAST_INLINE Vec softplus(Vec x) {
  return max(Vec{}, x) + log2(1.0f + exp2(max(x, -x) * -kLog2E)) * kLn2;
}

CTFAST_INLINE Vec clamp(Vec x, float bound) { return -max(splat(-bound), -max(splat(-bound), x)); }

// These three are right to an absolute 1e-7 near 0, and otherwise to a relative one.
CTFAST_INLINE Vec sinh(Vec x) {
  const Vec grown = exp2(x * kLog2E);
  return 0.5f * (grown - 1.0f / grown);
}

CTFAST_INLINE Vec asinh(Vec x) {
  const Vec size = log2(max(x, -x) + sqrt(x * x + 1.0f)) * kLn2;
  return x < 0.0f ? -size : size;
}

// cos(2 pi x) for x in [0, 1], by the series of the sine within a quarter turn.
CTFAST_INLINE Vec cos_of_turns(Vec x) {
  const Vec angle = (max(x - 0.5f, 0.5f - x) - 0.25f) * 6.28318531f, square = angle * angle;
  Vec sum = splat(1.0f);
  for (int k = 6; k >= 1; --k) sum = 1.0f - sum * square * (1.0f / (2 * k * (2 * k + 1)));
  return angle * sum;
}

// Lane i of the result is lane Pick(i) of a and b laid end to end.
template <auto Pick>
CTFAST_INLINE Vec shuffle(Vec a, Vec b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick(Lane)...);
#else
    return __builtin_shuffle(a, b, Ints{Pick(Lane)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

template <int Flip>
constexpr int partner(int lane) {
  return lane ^ Flip;
}

// Within each group of four lanes: two lanes of a, then the same two of b.
template <int First, int Second>
constexpr int pairs(int lane) {
  return (lane & ~3) + (lane & 1 ? Second : First) + (lane & 2 ? kLanes : 0);
}

// Calls visit(k, load(from + Sign * k)) for k < kWindows. It may read one float further.
constexpr int kWindows = std::min<int>(kLanes, 8);
template <int Sign, class Visit>
CTFAST_INLINE void each_window(const float* from, Visit visit) {
#if CTFAST_LANES == 8 && defined(__AVX2__)
  // An unaligned load costs two, so the vectors between two aligned ones are shuffled from those.
#pragma GCC unroll 2
  for (int k = 0; k < 8; k += 4) {
    const __m256i near = __m256i(load(from + Sign * k)), far = __m256i(load(from + Sign * (k + 4)));
    const __m256i low = Sign > 0 ? near : far, high = Sign > 0 ? far : near;
    visit(k, Vec(near));
    visit(k + 1, Vec(_mm256_alignr_epi8(high, low, Sign > 0 ? 4 : 12)));
    visit(k + 2, Vec(_mm256_alignr_epi8(high, low, 8)));
    visit(k + 3, Vec(_mm256_alignr_epi8(high, low, Sign > 0 ? 12 : 4)));
  }
#else
#pragma GCC unroll 8
  for (int k = 0; k < kWindows; ++k) visit(k, load(from + Sign * k));
#endif
}

// Blocks of Size lanes from a and b in turn: their even ones, or their odd ones.
template <int Size, bool Odd>
constexpr int alternate(int lane) {
  return (lane & ~Size) + (Odd ? Size : 0) + (lane & Size ? kLanes : 0);
}

template <int Size = kLanes / 2>
CTFAST_INLINE void transpose(Vec (&x)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & Size) continue;
    const Vec a = x[i], b = x[i + Size];
    x[i] = shuffle<alternate<Size, false>>(a, b);
    x[i + Size] = shuffle<alternate<Size, true>>(a, b);
  }
  if constexpr (Size > 1) transpose<Size / 2>(x);
}

// The sums over the lanes of four vectors.
CTFAST_INLINE Quad sums(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = shuffle<pairs<0, 1>>(a, b) + shuffle<pairs<2, 3>>(a, b);
  const Vec cd = shuffle<pairs<0, 1>>(c, d) + shuffle<pairs<2, 3>>(c, d);
  Vec x = shuffle<pairs<0, 2>>(ab, cd) + shuffle<pairs<1, 3>>(ab, cd);
  if constexpr (kLanes > 8) x += shuffle<partner<8>>(x, x);
  if constexpr (kLanes > 4) x += shuffle<partner<4>>(x, x);
  return Quad{x[0], x[1], x[2], x[3]};
}

// to[i] += scale * (the sum over the lanes of x[i]), for up to four vectors.
template <int Count>
CTFAST_INLINE void add_sums(float* to, const Vec (&x)[Count], float scale = 1.0f) {
  Quad old{};
  __builtin_memcpy(&old, to, Count * sizeof(float));
  old += scale * sums(x[0], x[1 % Count], x[2 % Count], x[3 % Count]);
  __builtin_memcpy(to, &old, Count * sizeof(float));
}

// Combines the lanes of x, and leaves the result in all of them.
template <int Flip = kLanes / 2, class Combine>
CTFAST_INLINE Vec across(Vec x, Combine combine) {
  x = combine(x, shuffle<partner<Flip>>(x, x));
  if constexpr (Flip > 1) x = across<Flip / 2>(x, combine);
  return x;
}

// Covers [first, count) with calls to body<Size>(start), with Size at most Most.
// This is how a register tile meets any matrix size.
template <int Most, class Body>
CTFAST_INLINE void in_groups(Index count, Body body, Index first = 0) {
  for (; first + Most <= count; first += Most) body.template operator()<Most>(first);
  if constexpr (Most > 1) in_groups<Most == 6 ? 4 : (Most + 1) / 2>(count, body, first);
}

constexpr Index round_up(Index count, Index unit) { return (count + unit - 1) / unit * unit; }

// Whole cache lines, and no multiple of 512 bytes, at which rows would evict each other.
constexpr Index stride_for(Index columns) {
  const Index stride = round_up(columns, kMaxLanes);
  return stride % 128 == 0 ? stride + kMaxLanes : stride;
}

// A matrix whose rows are features and whose columns, time steps or branches, fill the lanes.
template <class Element>
struct Matrix {
  Element* data;
  Index stride;

  Element* operator[](Index row) const { return data + row * stride; }
  Matrix from_row(Index row) const { return {data + row * stride, stride}; }
  Matrix from_column(Index column) const { return {data + column, stride}; }
};
using Rows = Matrix<float>;

// to[row][column] = value(row, column), a vector at a time.
template <class Value>
CTFAST_INLINE void assign(Rows to, Index rows, Index columns, Value value) {
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; column += kLanes) {
      store(to[row] + column, value(row, column));
    }
  }
}

inline void clear(Rows to, Index rows, Index columns) {
  assign(to, rows, columns, [](Index, Index) { return Vec{}; });
}

inline void copy(Rows to, Rows from, Index rows, Index columns) {
  assign(to, rows, columns, [=](Index row, Index column) { return load(from[row] + column); });
}

// to[column][row] = from[row][column], in whole vectors both ways.
inline void transpose(Rows to, Rows from, Index rows, Index columns) {
  for (Index row = 0; row < rows; row += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      Vec x[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) x[i] = load(from[row + i] + column);
      transpose(x);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to[column + i] + row, x[i]);
    }
  }
}

// to[row] += the sum of value(row, column) over the columns.
template <class Value>
CTFAST_INLINE void add_row_sums(float* to, Index rows, Index columns, Value value) {
  in_groups<4>(rows, [&]<int Size>(Index row) {
    Vec sum[Size] = {};
    for (Index column = 0; column < columns; column += kLanes) {
      for (int i = 0; i < Size; ++i) sum[i] += value(row + i, column);
    }
    add_sums(to + row, sum);
  });
}

// Turns `count` records of `width` floats into columns, and zeroes the rest of the last vector.
// record(i) gives the address of record i, or null for zeros.
template <class Record>
void to_columns(Rows to, Index width, Index count, Record record) {
  for (Index column = 0; column < count; column += kLanes) {
    const float* from[kLanes];
    for (Index i = 0; i < kLanes; ++i) from[i] = column + i < count ? record(column + i) : nullptr;
    Index row = 0;
    // A last square overlaps the one before, so that it stays within the records.
    for (; width >= kLanes && row < width; row += kLanes) {
      row = std::min(row, width - kLanes);
      Vec x[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) x[i] = from[i] ? load(from[i] + row) : Vec{};
      transpose(x);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to[row + i] + column, x[i]);
    }
    for (; row < width; ++row) {
      for (Index i = 0; i < kLanes; ++i) to[row][column + i] = from[i] ? from[i][row] : 0.0f;
    }
  }
}

// The reverse. A column whose record is null is left out.
template <class Record>
void to_records(Index width, Index count, Rows from, Record record) {
  for (Index column = 0; column < count; ++column) {
    float* to = record(column);
    for (Index row = 0; to && row < width; ++row) to[row] = from[row][column];
  }
}

inline void to_records(float* to, Index width, Index count, Rows from) {
  to_records(width, count, from, [=](Index column) { return to + column * width; });
}

// Cuts matrices out of one buffer. Without a buffer it only adds up their sizes.
struct Arena {
  float* data = nullptr;
  Index used = 0;

  float* floats(Index count) {
    float* start = data ? data + used : nullptr;
    used += round_up(count, kMaxLanes);
    return start;
  }
  Rows rows(Index count, Index stride) { return {floats(count * stride), stride}; }
};

// The floats that Parts(arena, sizes...) takes.
template <class Parts, class... Sizes>
Index floats_for(const Sizes&... sizes) {
  Arena arena;
  [[maybe_unused]] const Parts parts(arena, sizes...);
  return arena.used;
}

}  // namespace ctfast::CTFAST_VARIANT
