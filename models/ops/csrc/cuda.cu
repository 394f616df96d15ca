// Launches the CUDA kernel on PyTorch's current stream.
#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>

#include "binding.h"
#include "kernel.cuh"

namespace oddspot {

struct StartOnStream {
  cudaStream_t stream;

  template <class Grid>
  void operator()(const Grid& grid) const {
    deform_attn_kernel<<<unsigned(grid.blocks()), grid.threads(), grid.shared_bytes(), stream>>>(grid);
    const cudaError_t status = cudaGetLastError();
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
  }
};

struct CudaKernel {
  template <class Stored, class Real>
  static void launch(const Call<Stored, Real>& call, const Tensor& value) {
    const torch::stable::accelerator::DeviceGuard guard(value.get_device_index());
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(value.get_device_index(), &stream));
    with_grid(call, StartOnStream{static_cast<cudaStream_t>(stream)});
  }
};

}  // namespace oddspot

ODDSPOT_REGISTER(oddspot_cuda, CUDA, oddspot::CudaKernel)
