// What the CPU and CUDA kernels share: the sizes of a call, where a point lands, and the
// derivatives of a bilinear sample.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline
#endif

namespace oddspot {

constexpr int kMaxLevels = 8;  // MAX_LEVELS in kernels.py

struct Sizes {
  int64_t images, tokens, queries;
  int heads, channels, levels, points;
  int height[kMaxLevels], width[kMaxLevels], first_token[kMaxLevels];

  HOST_DEVICE int samples() const { return levels * points; }
};

// The tensors of one call. Values are stored as `Stored`; all arithmetic is done in `Real`.
// A row is one (image, query, head).
template <class Stored, class Real>
struct Call {
  Sizes sizes;
  const Stored* value;    // (images, tokens, heads, channels)
  const Real* locations;  // (rows, levels, points, 2)
  const Real* weights;    // (rows, levels, points)
  Stored* output;         // (rows, channels); in the backward pass, its gradient
  Real *grad_value, *grad_locations, *grad_weights;  // null in the forward pass
};

// The 2 x 2 pixels that a point reads: their upper left one, and the point's offset from it.
template <class Real>
struct Cell {
  int x, y;     // from -1
  Real dx, dy;  // in [0, 1)
  Real inside;  // 0 if all four pixels lie outside the map, else 1
};

template <class Real>
HOST_DEVICE Cell<Real> locate(Real u, Real v, int width, int height) {
  const Real x = u * width - Real(0.5), y = v * height - Real(0.5);
  const bool inside = (x >= -1) & (x < width) & (y >= -1) & (y < height);  // false for NaN
  const Real safe_x = inside ? x : Real(-1), safe_y = inside ? y : Real(-1);
  const int left = int(safe_x) - (safe_x < int(safe_x));  // a floor that vectorises
  const int top = int(safe_y) - (safe_y < int(safe_y));
  return {left, top, safe_x - left, safe_y - top, Real(inside)};
}

// The share of a corner (0 upper left, 1 upper right, 2 lower left, 3 lower right) in a sample.
template <class Real>
HOST_DEVICE Real corner_share(int corner, Real dx, Real dy) {
  return (corner & 1 ? dx : 1 - dx) * (corner & 2 ? dy : 1 - dy);
}

template <class T>
struct Slopes {
  T value, along_x, along_y;
};

// A bilinear sample and its derivatives per pixel. T is a number, or a vector of them.
template <class T, class Real>
HOST_DEVICE Slopes<T> slopes(const T (&corner)[4], Real dx, Real dy) {
  const T upper_step = corner[1] - corner[0], lower_step = corner[3] - corner[2];
  const T upper = corner[0] + dx * upper_step, lower = corner[2] + dx * lower_step;
  return {upper + dy * (lower - upper), upper_step + dy * (lower_step - upper_step), lower - upper};
}

}  // namespace oddspot
