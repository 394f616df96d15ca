// Prints, as JSON lines, what our CUDA kernel asks of global memory for each row of the paper's
// model, beside a kernel with one thread for each channel. Every point lies inside its map.
#include <torch/headeronly/util/BFloat16.h>

#include <cstdio>
#include <random>

#include "emulator.h"

using namespace oddspot;

constexpr int kQueries = 16, kHeads = 8, kChannels = 32, kLevels = 4, kPoints = 4, kSide = 16;
constexpr int kTokens = kLevels * kSide * kSide, kRows = kQueries * kHeads;
constexpr int kSamples = kLevels * kPoints;

// The accesses of the usual design. A warp is one row, and its first thread writes the slopes.
template <class Stored>
struct ThreadPerChannel {
  static constexpr int kPhases = 1;
  Call<Stored, float> call;

  int threads() const { return kChannels; }
  int64_t blocks() const { return kRows; }
  size_t shared_bytes() const { return 16; }

  template <class Memory>
  void run_phase(int, int64_t row, int channel, char*, Memory& memory) const {
    const bool backward = call.grad_value;
    Stored* output = call.output + row * kChannels + channel;
    backward ? void(memory.load(output)) : memory.store(output, Stored(0));
    for (int64_t point = row * kSamples; point < (row + 1) * kSamples; ++point) {
      const float u = memory.load(call.locations + 2 * point), v = memory.load(call.locations + 2 * point + 1);
      memory.load(call.weights + point);
      const Cell<float> cell = locate(u, v, kSide, kSide);
      for (int corner = 0; corner < 4; ++corner) {
        const int first_token = call.sizes.first_token[point / kPoints % kLevels];
        const int token = first_token + (cell.y + corner / 2) * kSide + cell.x + corner % 2;
        const int64_t at = (token * kHeads + row % kHeads) * kChannels + channel;
        memory.load(call.value + at);
        if (backward) memory.atomic_add(call.grad_value + at, Pack<float, 1>{}, true);
      }
      if (!backward) continue;
      for (float* slope : {call.grad_weights + point, call.grad_locations + 2 * point, call.grad_locations + 2 * point + 1})
        memory.store(slope, 0.0f, channel == 0);
    }
  }
};

template <bool kHasVectorAtomics, class Grid>
void print_counts(const char* kernel, const char* dtype, const Grid& grid) {
  EmulatedMemory<kHasVectorAtomics> memory;
  for (int64_t block = 0; block < grid.blocks(); ++block) emulate_block(grid, block, memory);
  const auto& [instructions, sectors] = memory.counts;
  std::printf(
      R"({"kernel": "%s", "dtype": "%s", "direction": "%s", "threads": %d, "shared_bytes": %zu, )"
      R"("load_sectors": %g, "store_sectors": %g, "atomic_sectors": %g, "atomics": %g})" "\n",
      kernel, dtype, grid.call.grad_value ? "backward" : "forward", grid.threads(), grid.shared_bytes(),
      1.0 * sectors[kLoad] / kRows, 1.0 * sectors[kStore] / kRows, 1.0 * sectors[kAtomic] / kRows,
      1.0 * instructions[kAtomic] / kRows);
}

template <class Stored>
void count(const char* dtype) {
  alignas(256) static Stored value[kTokens * kHeads * kChannels], output[kRows * kChannels];
  alignas(256) static float locations[kRows * kSamples * 2], weights[kRows * kSamples];
  alignas(256) static float grad_value[kTokens * kHeads * kChannels];
  alignas(256) static float grad_locations[kRows * kSamples * 2], grad_weights[kRows * kSamples];
  std::mt19937 generator(0);
  for (float& location : locations) location = 0.1f + 0.8f * generator() / float(generator.max());

  Sizes sizes{1, kTokens, kQueries, kHeads, kChannels, kLevels, kPoints};
  for (int level = 0; level < kLevels; ++level) {
    sizes.height[level] = sizes.width[level] = kSide;
    sizes.first_token[level] = level * kSide * kSide;
  }
  const Call<Stored, float> forward{sizes, value, locations, weights, output};
  const Call<Stored, float> backward{sizes, value, locations, weights, output, grad_value, grad_locations, grad_weights};
  for (const auto& call : {forward, backward}) {
    print_counts<false>("thread per channel", dtype, ThreadPerChannel<Stored>{call});
    with_grid(call, [&](const auto& grid) {
      print_counts<false>("ours", dtype, grid);
      print_counts<true>("ours from sm_90", dtype, grid);
    });
  }
}

int main() {
  count<float>("fp32");
  count<torch::headeronly::BFloat16>("bf16");
}
