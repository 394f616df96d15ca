// Runs every thread of a CUDA grid on the CPU, and counts what its warps ask of global memory.
#pragma once

#include <cstring>
#include <set>
#include <vector>

#include "grid.h"

namespace oddspot {

enum Access { kLoad, kStore, kAtomic, kAccesses };

struct Counts {
  int64_t instructions[kAccesses] = {};  // of a warp, in which at least one thread takes part
  int64_t sectors[kAccesses] = {};       // the 32-byte pieces of memory that each of them touches
};

// A warp runs in step, so each thread's n-th access of a kind belongs to the same instruction.
class WarpCounter {
 public:
  Counts counts;

  void start_thread() { std::fill(next_, next_ + kAccesses, 0); }

  void record(Access kind, const void* address, bool wanted) {
    const size_t instruction = next_[kind]++;
    if (sectors_[kind].size() <= instruction) sectors_[kind].emplace_back();
    if (wanted) sectors_[kind][instruction].insert(uintptr_t(address) / 32);  // none spans two
  }

  void finish_warp() {
    for (int kind = 0; kind < kAccesses; ++kind) {
      for (const auto& touched : sectors_[kind]) {
        counts.instructions[kind] += !touched.empty();
        counts.sectors[kind] += touched.size();
      }
      sectors_[kind].clear();
    }
  }

 private:
  size_t next_[kAccesses] = {};
  std::vector<std::set<uintptr_t>> sectors_[kAccesses];
};

template <bool kHasVectorAtomics>  // as cards have from sm_90 on
struct EmulatedMemory : WarpCounter {
  static constexpr bool kAddsFourFloats = kHasVectorAtomics;

  template <class T>
  T load(const T* source, bool wanted = true) {
    record(kLoad, source, wanted);
    return wanted ? *source : T{};
  }

  template <class T>
  void store(T* target, const T& value, bool wanted = true) {
    record(kStore, target, wanted);
    if (wanted) *target = value;
  }

  template <class Real, int kCount>
  void atomic_add(Real* target, const Pack<Real, kCount>& amount, bool wanted) {
    static_assert(kCount == 1 || kAddsFourFloats);
    record(kAtomic, target, wanted);
    for (int i = 0; wanted && i < kCount; ++i) target[i] += amount.item[i];
  }
};

template <class Grid, class Memory>
void emulate_block(const Grid& grid, int64_t block, Memory& memory) {
  std::vector<Pack<char, 16>> shared((grid.shared_bytes() + 15) / 16);
  std::memset(shared.data(), 0x7f, grid.shared_bytes());  // a block inherits garbage
  const bool ascending = block % 2;  // either order must do: no thread may rely on another in a phase
  for (int phase = 0; phase < grid.kPhases; ++phase)
    for (int turn = 0; turn < grid.threads(); ++turn) {
      const int thread = ascending ? turn : grid.threads() - 1 - turn;
      memory.start_thread();
      grid.run_phase(phase, block, thread, reinterpret_cast<char*>(shared.data()), memory);
      const int next = ascending ? thread + 1 : thread - 1;
      if (turn + 1 == grid.threads() || next / kWarp != thread / kWarp) memory.finish_warp();
    }
}

}  // namespace oddspot
