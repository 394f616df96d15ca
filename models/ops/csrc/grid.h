// The CUDA kernel's launch plan and per-thread code. It is all __host__ __device__, so that
// emulator.h can run a whole grid of it on a CPU.
//
// A block serves several rows. Several threads ("lanes") share a pixel's channels, four to a load,
// so that their loads coalesce. The block works in phases, with a barrier between them:
//   place          every point of its rows is located once, into shared memory;
//   gather         (forward) each row's lanes sum its samples;
//   differentiate  (backward) each point's lanes work out their parts of its slopes, and
//   scatter        neighbouring threads add to neighbouring channels of the values' gradient;
//   reduce         (backward) the lanes' slopes are added up, without atomics.
//
// Global memory is reached only through a `Memory`, so that the emulator can count the accesses.
// An access that is not `wanted` does nothing, and a load then gives zeros.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "bilinear.h"

namespace oddspot {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 256;
constexpr int kSharedBudget = 24 * 1024;  // leaves room for four blocks on a multiprocessor
constexpr int kSharedLimit = 48 * 1024;   // what every card allows without opting in

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T item[kCount];
};

// A located point.
template <class Real>
struct alignas(16) Tap {
  int pixel[4];  // each corner's index into (images, tokens, heads); -1 outside the map
  Real dx, dy, weight;
  int row;  // within the block
};

// kWide channels are loaded at once.
template <class Stored, class Real, int kWide, bool kBackward>
struct Grid {
  static constexpr int kPhases = kBackward ? 3 : 2;
  using Channels = Pack<Stored, kWide>;

  Call<Stored, Real> call;
  int lanes, block_rows;

  explicit Grid(const Call<Stored, Real>& call)
      : call(call), lanes(std::min(call.sizes.channels / kWide, kWarp)), block_rows(kMaxThreads / lanes) {
    while (block_rows > 1 && shared_bytes() > kSharedBudget) block_rows /= 2;
    while (lanes > 1 && shared_bytes() > kSharedLimit) lanes /= 2;
    const int64_t pixels = call.sizes.images * call.sizes.tokens * call.sizes.heads;
    if (blocks() > INT32_MAX || pixels > INT32_MAX || shared_bytes() > kSharedLimit)
      throw std::runtime_error("deformable attention: too many tokens, queries or points for one launch");
  }

  // The lanes of one row in the forward pass, or of one point in the backward pass, are a group.
  HOST_DEVICE int groups() const { return kBackward ? kMaxThreads / lanes : block_rows; }
  HOST_DEVICE int threads() const { return lanes * groups(); }
  HOST_DEVICE int64_t rows() const { return call.sizes.images * call.sizes.queries * call.sizes.heads; }
  int64_t blocks() const { return (rows() + block_rows - 1) / block_rows; }

  // Shared memory holds the taps as (block_rows, tap_pitch), and then the backward pass's partial
  // slopes as (lanes, slope_pitch). The pitches are padded so that a warp meets different banks.
  HOST_DEVICE int tap_pitch() const { return call.sizes.samples() + (kBackward ? 0 : 1); }
  HOST_DEVICE int taps() const { return block_rows * tap_pitch(); }
  HOST_DEVICE int slope_pitch() const { return taps() + kWarp / lanes; }
  size_t shared_bytes() const {
    return taps() * sizeof(Tap<Real>) + (kBackward ? lanes * slope_pitch() * sizeof(Slopes<Real>) : 0);
  }

  // What one block works on.
  struct Block {
    int64_t first_row;
    int rows;
    Tap<Real>* taps;
    Slopes<Real>* slopes;
  };

  template <class Memory>
  HOST_DEVICE void run_phase(int phase, int64_t index, int thread, char* shared, Memory& memory) const {
    const int64_t first_row = index * block_rows, rows_left = rows() - first_row;
    Tap<Real>* block_taps = reinterpret_cast<Tap<Real>*>(shared);
    const Block block{first_row, rows_left < block_rows ? int(rows_left) : block_rows, block_taps,
                      reinterpret_cast<Slopes<Real>*>(block_taps + taps())};
    if (phase == 0) {
      place(block, thread, memory);
    } else if constexpr (!kBackward) {
      gather(block, thread, memory);
    } else if (phase == 1) {
      // Where one atomic can add four floats, a lane adds to the channels that it has just read.
      constexpr bool kAddsItsChannels = Memory::kAddsFourFloats && kWide == 4;
      differentiate<kAddsItsChannels>(block, thread, memory);
      if constexpr (!kAddsItsChannels) scatter(block, thread, memory);
    } else {
      reduce(block, thread, memory);
    }
  }

  template <class Memory>
  HOST_DEVICE void place(const Block& block, int thread, Memory& memory) const {
    const Sizes& s = call.sizes;
    for (int i = thread; i < block.rows * s.samples(); i += threads()) {
      const int row = i / s.samples(), sample = i % s.samples(), level = sample / s.points;
      const int width = s.width[level], height = s.height[level];
      const int64_t point = block.first_row * s.samples() + i;
      const Real u = memory.load(call.locations + 2 * point), v = memory.load(call.locations + 2 * point + 1);
      const Cell<Real> cell = locate(u, v, width, height);
      const int image = int((block.first_row + row) / (s.queries * s.heads));
      const int head = int((block.first_row + row) % s.heads);
      const int first_token = image * int(s.tokens) + s.first_token[level];
      Tap<Real> tap{{}, cell.dx, cell.dy, memory.load(call.weights + point), row};
      for (int corner = 0; corner < 4; ++corner) {
        const int x = cell.x + (corner & 1), y = cell.y + (corner >> 1);
        const bool on_map = cell.inside != 0 && x >= 0 && x < width && y >= 0 && y < height;
        tap.pixel[corner] = on_map ? (first_token + y * width + x) * s.heads + head : -1;
      }
      block.taps[row * tap_pitch() + sample] = tap;
    }
  }

  // Where a channel of a pixel or of a row lies. 64 bits: values may exceed 2^31 bytes.
  HOST_DEVICE int64_t offset(int64_t pixel_or_row, int channel) const {
    return pixel_or_row * call.sizes.channels + channel;
  }

  // All four loads start before the first is needed.
  template <class Memory>
  HOST_DEVICE void load_corners(const Tap<Real>& tap, int channel, Channels (&corners)[4], Memory& memory) const {
    for (int corner = 0; corner < 4; ++corner) {
      const Stored* values = call.value + offset(tap.pixel[corner], channel);
      corners[corner] = memory.load(reinterpret_cast<const Channels*>(values), tap.pixel[corner] >= 0);
    }
  }

  template <class Memory>
  HOST_DEVICE void gather(const Block& block, int thread, Memory& memory) const {
    const int row = thread / lanes, lane = thread % lanes;
    if (row >= block.rows) return;
    for (int channel = lane * kWide; channel < call.sizes.channels; channel += lanes * kWide) {
      Real sum[kWide] = {};
      for (int sample = 0; sample < call.sizes.samples(); ++sample) {
        const Tap<Real> tap = block.taps[row * tap_pitch() + sample];
        Channels corners[4];
        load_corners(tap, channel, corners, memory);
        for (int corner = 0; corner < 4; ++corner) {
          const Real share = tap.weight * corner_share(corner, tap.dx, tap.dy);
          for (int i = 0; i < kWide; ++i) sum[i] += share * Real(corners[corner].item[i]);
        }
      }
      Channels result;
      for (int i = 0; i < kWide; ++i) result.item[i] = Stored(sum[i]);
      memory.store(reinterpret_cast<Channels*>(call.output + offset(block.first_row + row, channel)), result);
    }
  }

  // Adds each corner's share of the output's gradient to kCount channels of the values' gradient.
  template <int kCount, class Memory>
  HOST_DEVICE void add_to_corners(const Tap<Real>& tap, int channel, const Pack<Stored, kCount>& grad,
                                  Memory& memory) const {
    for (int corner = 0; corner < 4; ++corner) {
      const Real share = tap.weight * corner_share(corner, tap.dx, tap.dy);
      Pack<Real, kCount> amount;
      for (int i = 0; i < kCount; ++i) amount.item[i] = share * Real(grad.item[i]);
      memory.atomic_add(call.grad_value + offset(tap.pixel[corner], channel), amount, tap.pixel[corner] >= 0);
    }
  }

  template <bool kAddsItsChannels, class Memory>
  HOST_DEVICE void differentiate(const Block& block, int thread, Memory& memory) const {
    const int lane = thread % lanes;
    for (int point = thread / lanes; point < block.rows * call.sizes.samples(); point += groups()) {
      const Tap<Real> tap = block.taps[point];
      Real products[4] = {};  // the output's gradient times each corner's value
      for (int channel = lane * kWide; channel < call.sizes.channels; channel += lanes * kWide) {
        const Stored* grads = call.output + offset(block.first_row + tap.row, channel);
        const Channels grad = memory.load(reinterpret_cast<const Channels*>(grads));
        Channels corners[4];
        load_corners(tap, channel, corners, memory);
        for (int corner = 0; corner < 4; ++corner)
          for (int i = 0; i < kWide; ++i) products[corner] += Real(grad.item[i]) * Real(corners[corner].item[i]);
        if constexpr (kAddsItsChannels) add_to_corners(tap, channel, grad, memory);
      }
      block.slopes[lane * slope_pitch() + point] = slopes(products, tap.dx, tap.dy);
    }
  }

  // One thread for each channel, so that a warp's scalar atomics fill whole sectors.
  template <class Memory>
  HOST_DEVICE void scatter(const Block& block, int thread, Memory& memory) const {
    const Sizes& s = call.sizes;
    for (int i = thread; i < block.rows * s.channels; i += threads()) {
      const int row = i / s.channels, channel = i % s.channels;
      const Pack<Stored, 1> grad{{memory.load(call.output + offset(block.first_row + row, channel))}};
      for (int sample = 0; sample < s.samples(); ++sample) {
        const Tap<Real> tap = block.taps[row * tap_pitch() + sample];
        add_to_corners(tap, channel, grad, memory);
      }
    }
  }

  template <class Memory>
  HOST_DEVICE void reduce(const Block& block, int thread, Memory& memory) const {
    const Sizes& s = call.sizes;
    for (int i = thread; i < block.rows * s.samples(); i += threads()) {
      Slopes<Real> sum{};
      for (int lane = 0; lane < lanes; ++lane) {
        const Slopes<Real>& part = block.slopes[lane * slope_pitch() + i];
        sum.value += part.value;
        sum.along_x += part.along_x;
        sum.along_y += part.along_y;
      }
      const int level = i % s.samples() / s.points;
      const int64_t point = block.first_row * s.samples() + i;
      const Real weight = block.taps[i].weight;
      memory.store(call.grad_weights + point, sum.value);
      memory.store(call.grad_locations + 2 * point, weight * s.width[level] * sum.along_x);
      memory.store(call.grad_locations + 2 * point + 1, weight * s.height[level] * sum.along_y);
    }
  }
};

// Hands `start` the grid with the widest loads that the head size and the addresses allow. 16-bit
// values also go four at a time: with eight, a block's taps would halve the occupancy.
template <class Stored, class Real, class Start>
void with_grid(const Call<Stored, Real>& call, Start start) {
  constexpr int kWide = 16 / sizeof(Real);
  const auto addresses = uintptr_t(call.value) | uintptr_t(call.output) | uintptr_t(call.grad_value);
  const bool wide = call.sizes.channels % kWide == 0 && addresses % 16 == 0;
  if (call.grad_value)
    wide ? start(Grid<Stored, Real, kWide, true>(call)) : start(Grid<Stored, Real, 1, true>(call));
  else
    wide ? start(Grid<Stored, Real, kWide, false>(call)) : start(Grid<Stored, Real, 1, false>(call));
}

}  // namespace oddspot
