// Runs every thread of the CUDA kernel's grid on the CPU, so that tests reach it without a GPU.
#include <cstring>

#include "binding.h"
#include "grid.h"

namespace oddspot {

struct EmulatedKernel {
  template <class Stored, class Real>
  static void launch(const Call<Stored, Real>& call, const Tensor&) {
    with_grid(call, [](const auto& grid) {
      std::vector<Pack<char, 16>> shared((grid.shared_bytes() + 15) / 16);
      for (int64_t block = 0; block < grid.blocks(); ++block) {
        std::memset(shared.data(), 0x7f, grid.shared_bytes());  // a block inherits garbage
        for (int phase = 0; phase < grid.kPhases; ++phase)
          for (int turn = 0; turn < grid.threads(); ++turn) {
            // Either order must do: within a phase, no thread may rely on another.
            const int thread = block % 2 ? turn : grid.threads() - 1 - turn;
            grid.run_phase(phase, block, thread, reinterpret_cast<char*>(shared.data()));
          }
      }
    });
  }
};

}  // namespace oddspot

ODDSPOT_REGISTER(oddspot_emulate, CPU, oddspot::EmulatedKernel)
