// Turns tensors into a Call, on PyTorch's stable ABI. kernels.py has checked their shapes,
// dtypes, devices and contiguity, and allocated the results.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>
#include <torch/headeronly/core/ScalarType.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <optional>
#include <vector>

#include "bilinear.h"

namespace oddspot {

using torch::stable::Tensor;
using Gradient = std::optional<Tensor>;

// Runs the forward pass, or the backward pass if it is given gradients to fill.
template <class Kernel>
void run(Tensor value, std::vector<int64_t> shapes, Tensor locations, Tensor weights, Tensor output,
         Gradient grad_value, Gradient grad_locations, Gradient grad_weights) {
  Sizes sizes{value.size(0),      value.size(1),        weights.size(1),     int(value.size(2)),
              int(value.size(3)), int(weights.size(3)), int(weights.size(4))};
  for (int level = 0, token = 0; level < sizes.levels; ++level) {
    sizes.height[level] = int(shapes[2 * level]);
    sizes.width[level] = int(shapes[2 * level + 1]);
    sizes.first_token[level] = token;
    token += sizes.height[level] * sizes.width[level];
  }
  const auto run_as = [&](auto stored, auto real) {
    using Stored = decltype(stored);
    using Real = decltype(real);
    const auto data = [](const Gradient& tensor) {
      return tensor ? static_cast<Real*>(tensor->data_ptr()) : nullptr;
    };
    const Call<Stored, Real> call{sizes,
                                  static_cast<const Stored*>(value.data_ptr()),
                                  data(locations),
                                  data(weights),
                                  static_cast<Stored*>(output.data_ptr()),
                                  data(grad_value),
                                  data(grad_locations),
                                  data(grad_weights)};
    Kernel::launch(call, value);
  };
  using Type = torch::headeronly::ScalarType;
  switch (value.scalar_type()) {
    case Type::Double: return run_as(double(), double());
    case Type::Half: return run_as(torch::headeronly::Half(), float());
    case Type::BFloat16: return run_as(torch::headeronly::BFloat16(), float());
    default: return run_as(float(), float());
  }
}

}  // namespace oddspot

#define ODDSPOT_REGISTER(library_name, dispatch_key, Kernel)                                     \
  STABLE_TORCH_LIBRARY(library_name, m) {                                                        \
    m.def("run(Tensor value, int[] shapes, Tensor locations, Tensor weights, Tensor(a!) output," \
          " Tensor(b!)? grad_value, Tensor(c!)? grad_locations, Tensor(d!)? grad_weights) -> ()"); \
  }                                                                                              \
  STABLE_TORCH_LIBRARY_IMPL(library_name, dispatch_key, m) {                                     \
    m.impl("run", TORCH_BOX(&oddspot::run<Kernel>));                                             \
  }
