// Offers the emulated CUDA kernel to PyTorch, so that tests reach it without a GPU.
#include "binding.h"
#include "emulator.h"

namespace oddspot {

struct EmulatedKernel {
  template <class Stored, class Real>
  static void launch(const Call<Stored, Real>& call, const Tensor&) {
    with_grid(call, [](const auto& grid) {
      // Blocks take turns at being an older card's and a newer one's, so that both codes run.
      EmulatedMemory<false> older;
      EmulatedMemory<true> newer;
      for (int64_t block = 0; block < grid.blocks(); ++block)
        block % 4 < 2 ? emulate_block(grid, block, older) : emulate_block(grid, block, newer);
    });
  }
};

}  // namespace oddspot

ODDSPOT_REGISTER(oddspot_emulate, CPU, oddspot::EmulatedKernel)
