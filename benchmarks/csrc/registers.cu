// The kernels that the paper's model launches, for ptxas to report on.
#include <torch/headeronly/util/BFloat16.h>

#include "kernel.cuh"

namespace oddspot {

using torch::headeronly::BFloat16;

template __global__ void deform_attn_kernel(const __grid_constant__ Grid<float, float, 4, false>);
template __global__ void deform_attn_kernel(const __grid_constant__ Grid<float, float, 4, true>);
template __global__ void deform_attn_kernel(const __grid_constant__ Grid<BFloat16, float, 4, false>);
template __global__ void deform_attn_kernel(const __grid_constant__ Grid<BFloat16, float, 4, true>);

}  // namespace oddspot
