// The CUDA kernel: grid.h's phases on a card's memory.
#pragma once

#include <type_traits>

#include "grid.h"

namespace oddspot {

struct GlobalMemory {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  static constexpr bool kAddsFourFloats = true;
#else
  static constexpr bool kAddsFourFloats = false;
#endif

  template <class T>
  __device__ __forceinline__ T load(const T* source, bool wanted = true) const {
    T value{};
    if (wanted) value = *source;
    return value;
  }

  template <class T>
  __device__ __forceinline__ void store(T* target, const T& value) const {
    *target = value;
  }

  template <class Real, int kCount>
  __device__ __forceinline__ void atomic_add(Real* target, const Pack<Real, kCount>& amount, bool wanted) const {
    if (!wanted) return;
    if constexpr (kCount == 4) {
      using Vector = std::conditional_t<kCount == 4, float4, Real>;  // dependent: older cards lack it
      const auto& [x, y, z, w] = amount.item;
      atomicAdd(reinterpret_cast<Vector*>(target), Vector{x, y, z, w});
    } else {
      atomicAdd(target, amount.item[0]);
    }
  }
};

// Four blocks on a multiprocessor hold the compiler to 64 registers for each thread.
template <class Grid>
__global__ void __launch_bounds__(kMaxThreads, 4) deform_attn_kernel(const __grid_constant__ Grid grid) {
  extern __shared__ __align__(16) char shared[];
  GlobalMemory memory;
#pragma unroll
  for (int phase = 0; phase < Grid::kPhases; ++phase) {
    if (phase > 0) __syncthreads();
    grid.run_phase(phase, blockIdx.x, threadIdx.x, shared, memory);
  }
}

}  // namespace oddspot
