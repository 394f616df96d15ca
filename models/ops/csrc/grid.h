// The CUDA kernel's launch plan and per-thread code. It is all __host__ __device__, so that
// emulate.cpp can run a whole grid of it on a CPU.
//
// A block serves several rows, and each row has several threads ("lanes"). The block works in
// phases, with a barrier after each:
//   place    every point of its rows is located once, into shared memory;
//   gather   (forward) a lane sums 16 bytes of channels at a time, so a row's loads coalesce;
//   scatter  (backward) likewise, adding to the values' gradient and keeping partial slopes;
//   reduce   (backward) the lanes' slopes are added up, without atomics.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "bilinear.h"

namespace oddspot {

constexpr int kMaxThreads = 256;
constexpr int kSharedBudget = 24 * 1024;  // leaves room for several blocks on a multiprocessor
constexpr int kSharedLimit = 48 * 1024;   // what every card allows without opting in

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T item[kCount];
};

template <class Real>
struct alignas(16) Tap {
  int token[4];  // of each corner; -1 outside the map
  Real dx, dy, weight;
};

template <int kCount, class Real>
HOST_DEVICE void atomic_add(Real* target, const Real (&amount)[kCount]) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  if constexpr (sizeof(Real) == 4 && kCount % 4 == 0) {
    for (int i = 0; i < kCount; i += 4)
      atomicAdd(reinterpret_cast<float4*>(target + i),
                make_float4(amount[i], amount[i + 1], amount[i + 2], amount[i + 3]));
  } else {
    for (int i = 0; i < kCount; ++i) atomicAdd(target + i, amount[i]);
  }
#elif defined(__CUDA_ARCH__)
  for (int i = 0; i < kCount; ++i) atomicAdd(target + i, amount[i]);
#else
  for (int i = 0; i < kCount; ++i) target[i] += amount[i];
#endif
}

// kWide channels are loaded at once.
template <class Stored, class Real, int kWide, bool kBackward>
struct Grid {
  static constexpr int kPhases = kBackward ? 3 : 2;
  using Channels = Pack<Stored, kWide>;

  Call<Stored, Real> call;
  int lanes, block_rows;

  explicit Grid(const Call<Stored, Real>& call)
      : call(call), lanes(std::min(call.sizes.channels / kWide, 32)), block_rows(kMaxThreads / lanes) {
    while (block_rows > 1 && shared_bytes() > kSharedBudget) block_rows /= 2;
    while (lanes > 1 && shared_bytes() > kSharedLimit) lanes /= 2;
    if (blocks() > INT32_MAX || shared_bytes() > kSharedLimit)
      throw std::runtime_error("deformable attention: too many queries or points for one launch");
  }

  HOST_DEVICE int threads() const { return lanes * block_rows; }
  HOST_DEVICE int taps() const { return block_rows * call.sizes.samples(); }
  HOST_DEVICE int64_t rows() const { return call.sizes.images * call.sizes.queries * call.sizes.heads; }
  int64_t blocks() const { return (rows() + block_rows - 1) / block_rows; }
  size_t shared_bytes() const {
    return taps() * (sizeof(Tap<Real>) + (kBackward ? lanes * sizeof(Slopes<Real>) : 0));
  }

  HOST_DEVICE void run_phase(int phase, int64_t block, int thread, char* shared) const {
    // Both arrays are sample-major, so that a warp's rows fall into different banks.
    Tap<Real>* tap = reinterpret_cast<Tap<Real>*>(shared);                  // (samples, block_rows)
    Slopes<Real>* partial = reinterpret_cast<Slopes<Real>*>(tap + taps());  // (samples, threads)
    const int64_t first_row = block * block_rows, row = first_row + thread / lanes;
    if (phase == 1) {
      if (row >= rows()) return;
      if constexpr (kBackward)
        scatter(row, thread % lanes, tap + thread / lanes, partial + thread);
      else
        gather(row, thread % lanes, tap + thread / lanes);
      return;
    }
    const int samples = call.sizes.samples();
    for (int i = thread; i < taps() && first_row + i / samples < rows(); i += threads()) {
      const int sample = i % samples, slot = sample * block_rows + i / samples;
      if (phase == 0)
        tap[slot] = place(first_row * samples + i, sample / call.sizes.points);
      else
        reduce(first_row * samples + i, sample / call.sizes.points, tap[slot], partial + slot * lanes);
    }
  }

  HOST_DEVICE Tap<Real> place(int64_t point, int level) const {
    const int width = call.sizes.width[level], height = call.sizes.height[level];
    const Cell<Real> cell = locate(call.locations[2 * point], call.locations[2 * point + 1], width, height);
    Tap<Real> tap{{}, cell.dx, cell.dy, call.weights[point]};
    for (int corner = 0; corner < 4; ++corner) {
      const int x = cell.x + (corner & 1), y = cell.y + (corner >> 1);
      const bool on_map = cell.inside != 0 && x >= 0 && x < width && y >= 0 && y < height;
      tap.token[corner] = on_map ? call.sizes.first_token[level] + y * width + x : -1;
    }
    return tap;
  }

  // Where token 0 of the row's image and head starts. 64 bits: values may exceed 2^31 bytes.
  HOST_DEVICE int64_t head_start(int64_t row) const {
    const Sizes& s = call.sizes;
    return (row / (s.queries * s.heads) * s.tokens * s.heads + row % s.heads) * s.channels;
  }

  HOST_DEVICE void gather(int64_t row, int lane, const Tap<Real>* row_taps) const {
    const Sizes& s = call.sizes;
    const int64_t token_stride = s.heads * s.channels;
    for (int channel = lane * kWide; channel < s.channels; channel += lanes * kWide) {
      const Stored* values = call.value + head_start(row) + channel;
      Real sum[kWide] = {};
      for (int sample = 0; sample < s.samples(); ++sample) {
        const Tap<Real> tap = row_taps[sample * block_rows];
        Channels pixel[4] = {};  // all four loads start before the first is needed
        for (int corner = 0; corner < 4; ++corner)
          if (tap.token[corner] >= 0)
            pixel[corner] = *reinterpret_cast<const Channels*>(values + tap.token[corner] * token_stride);
        for (int corner = 0; corner < 4; ++corner) {
          const Real share = tap.weight * corner_share(corner, tap.dx, tap.dy);
          for (int i = 0; i < kWide; ++i) sum[i] += share * Real(pixel[corner].item[i]);
        }
      }
      Channels result;
      for (int i = 0; i < kWide; ++i) result.item[i] = Stored(sum[i]);
      *reinterpret_cast<Channels*>(call.output + row * s.channels + channel) = result;
    }
  }

  HOST_DEVICE void scatter(int64_t row, int lane, const Tap<Real>* row_taps, Slopes<Real>* partial) const {
    const Sizes& s = call.sizes;
    const int64_t token_stride = s.heads * s.channels, start = head_start(row);
    for (int sample = 0; sample < s.samples(); ++sample) {
      const Tap<Real> tap = row_taps[sample * block_rows];
      Real products[4] = {};  // the output's gradient times each corner's value
      for (int channel = lane * kWide; channel < s.channels; channel += lanes * kWide) {
        const Channels grad = *reinterpret_cast<const Channels*>(call.output + row * s.channels + channel);
        for (int corner = 0; corner < 4; ++corner) {
          if (tap.token[corner] < 0) continue;
          const int64_t at = start + tap.token[corner] * token_stride + channel;
          const Channels pixel = *reinterpret_cast<const Channels*>(call.value + at);
          const Real share = tap.weight * corner_share(corner, tap.dx, tap.dy);
          Real amount[kWide];
          for (int i = 0; i < kWide; ++i) {
            products[corner] += Real(grad.item[i]) * Real(pixel.item[i]);
            amount[i] = share * Real(grad.item[i]);
          }
          atomic_add(call.grad_value + at, amount);
        }
      }
      partial[sample * threads()] = slopes(products, tap.dx, tap.dy);
    }
  }

  HOST_DEVICE void reduce(int64_t point, int level, const Tap<Real>& tap, const Slopes<Real>* partial) const {
    Slopes<Real> sum{};
    for (int lane = 0; lane < lanes; ++lane) {
      sum.value += partial[lane].value;
      sum.along_x += partial[lane].along_x;
      sum.along_y += partial[lane].along_y;
    }
    call.grad_weights[point] = sum.value;
    call.grad_locations[2 * point] = tap.weight * call.sizes.width[level] * sum.along_x;
    call.grad_locations[2 * point + 1] = tap.weight * call.sizes.height[level] * sum.along_y;
  }
};

// Hands `start` the grid with the widest loads that the head size and the addresses allow.
template <class Stored, class Real, class Start>
void with_grid(const Call<Stored, Real>& call, Start start) {
  constexpr int kWide = 16 / sizeof(Stored);
  const auto addresses = uintptr_t(call.value) | uintptr_t(call.output) | uintptr_t(call.grad_value);
  const bool wide = call.sizes.channels % kWide == 0 && addresses % 16 == 0;
  if (call.grad_value)
    wide ? start(Grid<Stored, Real, kWide, true>(call)) : start(Grid<Stored, Real, 1, true>(call));
  else
    wide ? start(Grid<Stored, Real, kWide, false>(call)) : start(Grid<Stored, Real, 1, false>(call));
}

}  // namespace oddspot
