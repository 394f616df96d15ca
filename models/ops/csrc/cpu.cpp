// Deformable attention on the CPU. A thread takes one head of one image at a time, and copies its
// values into a compact map with a border of zeros: the inner loops then need no bounds checks,
// stay in the cache, and add up gradients without atomics, in a fixed order.
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cstring>

#include "binding.h"

namespace oddspot {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;  // SSE2 and NEON
#endif
constexpr int kPrefetchQueries = 4;

template <class Real, int kBytes = kVectorBytes>
struct Simd {
  typedef Real Vector __attribute__((vector_size(kBytes), may_alias));
  static constexpr int kLanes = kBytes / sizeof(Real);

  static Real sum(const Vector& vector) {
    if constexpr (kLanes == 2) {
      return vector[0] + vector[1];
    } else {
      using Half = Simd<Real, kBytes / 2>;
      typename Half::Vector halves[2];
      std::memcpy(halves, &vector, kBytes);
      return Half::sum(halves[0] + halves[1]);
    }
  }
};

// kGroup vectors of channels are done together, in registers; it divides a pixel's vectors.
template <class Stored, class Real, int kGroup>
class Head {
  using Vector = typename Simd<Real>::Vector;
  static constexpr int kLanes = Simd<Real>::kLanes;
  struct alignas(kVectorBytes) Block {  // a container would drop a bare Vector's alignment
    Vector lanes;
  };

 public:
  explicit Head(const Call<Stored, Real>& call)
      : call(call), sizes(call.sizes), samples(sizes.samples()),
        blocks((sizes.channels + kLanes - 1) / kLanes), row_buffer(blocks), width(samples),
        height(samples), origin(samples), offset(samples), dx(samples), dy(samples),
        inside(samples), shares(4 * samples) {
    int pixels = 0;
    for (int level = 0; level < sizes.levels; ++level) {
      for (int sample = level * sizes.points; sample < (level + 1) * sizes.points; ++sample) {
        width[sample] = sizes.width[level];
        height[sample] = sizes.height[level];
        origin[sample] = pixels + sizes.width[level] + 3;  // pixel (0, 0), inside the border
      }
      pixels += (sizes.height[level] + 2) * (sizes.width[level] + 2);
    }
    map.resize(size_t(pixels) * blocks);
  }

  void forward(int64_t image, int head, int64_t first_query, int64_t end_query) {
    load_map(image, head);
    for (int64_t query = first_query; query < end_query; ++query) {
      const int64_t row = place_points(image, query, head);
      for (int block = 0; block < blocks; block += kGroup) {
        Vector sums[2][kGroup] = {};  // of left and right corners, so that the additions overlap
        for (int sample = 0; sample < samples; ++sample)
          for (int corner = 0; corner < 4; ++corner) {
            const Block* values = &map[at(sample, corner) + block];
            const Real share = shares[corner * samples + sample];
            for (int i = 0; i < kGroup; ++i) sums[corner & 1][i] += share * values[i].lanes;
          }
        for (int i = 0; i < kGroup; ++i) row_buffer[block + i].lanes = sums[0][i] + sums[1][i];
      }
      std::copy_n(numbers(row_buffer), sizes.channels, call.output + row * sizes.channels);
    }
  }

  void backward(int64_t image, int head) {
    load_map(image, head);
    grad_map.assign(map.size(), Block{});
    for (int64_t query = 0; query < sizes.queries; ++query) {
      const int64_t row = place_points(image, query, head);
      std::copy_n(call.output + row * sizes.channels, sizes.channels, numbers(row_buffer));
      for (int sample = 0; sample < samples; ++sample) backward_sample(row, sample);
    }
    each_token(image, head, [&](int64_t stored_at, size_t map_at) {
      std::copy_n(numbers(grad_map, map_at), sizes.channels, call.grad_value + stored_at);
    });
  }

 private:
  static Real* numbers(std::vector<Block>& blocks, size_t at = 0) {
    return reinterpret_cast<Real*>(blocks.data() + at);
  }

  size_t at(int sample, int corner) const {
    return size_t(offset[sample] + (corner & 1) + (corner >> 1) * (width[sample] + 2)) * blocks;
  }

  template <class Visit>
  void each_token(int64_t image, int head, Visit visit) const {
    int64_t token = image * sizes.tokens;
    for (int level = 0; level < sizes.levels; ++level)
      for (int y = 0; y < sizes.height[level]; ++y)
        for (int x = 0; x < sizes.width[level]; ++x, ++token)
          visit((token * sizes.heads + head) * sizes.channels,
                size_t(origin[level * sizes.points] + y * (sizes.width[level] + 2) + x) * blocks);
  }

  void load_map(int64_t image, int head) {
    each_token(image, head, [&](int64_t stored_at, size_t map_at) {
      std::copy_n(call.value + stored_at, sizes.channels, numbers(map, map_at));
    });
  }

  // Finds all of a row's points at once, in a loop that the compiler vectorises.
  int64_t place_points(int64_t image, int64_t query, int head) {
    const int64_t row = (image * sizes.queries + query) * sizes.heads + head;
    const Real* locations = call.locations + row * samples * 2;
    const Real* weights = call.weights + row * samples;
    const int count = samples;
    if (query + kPrefetchQueries < sizes.queries) {  // one head's rows lie far apart
      const int ahead = kPrefetchQueries * sizes.heads * count;
      __builtin_prefetch(locations + 2 * ahead);
      __builtin_prefetch(locations + 2 * ahead + count);
      __builtin_prefetch(weights + ahead);
      __builtin_prefetch(call.output + (row + kPrefetchQueries * sizes.heads) * sizes.channels);
    }
#pragma GCC ivdep
    for (int i = 0; i < count; ++i) {
      const Cell<Real> cell = locate(locations[2 * i], locations[2 * i + 1], width[i], height[i]);
      offset[i] = origin[i] + cell.y * (width[i] + 2) + cell.x;
      dx[i] = cell.dx, dy[i] = cell.dy, inside[i] = cell.inside;
      for (int corner = 0; corner < 4; ++corner)
        shares[corner * count + i] = weights[i] * cell.inside * corner_share(corner, cell.dx, cell.dy);
    }
    return row;
  }

  void backward_sample(int64_t row, int sample) {
    Vector products[4] = {};  // the output's gradient times each corner's value
    const Block* values[4];
    Block* grads[4];
    Real share[4];
    for (int corner = 0; corner < 4; ++corner) {  // before any store, which might alias them
      values[corner] = &map[at(sample, corner)];
      grads[corner] = &grad_map[at(sample, corner)];
      share[corner] = shares[corner * samples + sample];
    }
    const Block* grad_output = row_buffer.data();
    for (int block = 0, count = blocks; block < count; block += kGroup)
      for (int i = 0; i < kGroup; ++i) {
        const Vector grad = grad_output[block + i].lanes;
        for (int corner = 0; corner < 4; ++corner) {
          products[corner] += grad * values[corner][block + i].lanes;
          grads[corner][block + i].lanes += share[corner] * grad;
        }
      }
    const auto slope = slopes(products, dx[sample], dy[sample]);
    const int64_t index = row * samples + sample;
    const Real weight = call.weights[index] * inside[sample];
    call.grad_weights[index] = inside[sample] * Simd<Real>::sum(slope.value);
    call.grad_locations[2 * index] = weight * width[sample] * Simd<Real>::sum(slope.along_x);
    call.grad_locations[2 * index + 1] = weight * height[sample] * Simd<Real>::sum(slope.along_y);
  }

  const Call<Stored, Real> call;
  const Sizes sizes;
  const int samples, blocks;  // for each row; vectors for each pixel
  std::vector<Block> map, grad_map, row_buffer;
  std::vector<int> width, height, origin, offset;  // for each sample; the last two in pixels
  std::vector<Real> dx, dy, inside, shares;
};

struct CpuKernel {
  template <class Stored, class Real>
  static void launch(const Call<Stored, Real>& call, const Tensor&) {
    constexpr int kLanes = Simd<Real>::kLanes, kGroup = std::min(4, 32 / kLanes);
    if (call.sizes.channels % (kGroup * kLanes) == 0)  // as the paper's 32 are
      share_out<kGroup>(call);
    else
      share_out<1>(call);
  }

  template <int kGroup, class Stored, class Real>
  static void share_out(const Call<Stored, Real>& call) {
    const Sizes& sizes = call.sizes;
    const int64_t maps = sizes.images * sizes.heads;
    // With more threads than maps, the forward pass also shares out each map's queries.
    const int64_t parts = call.grad_value ? 1 : (torch::stable::get_num_threads() + maps - 1) / maps;
    torch::stable::parallel_for(0, maps * parts, 1, [&](int64_t begin, int64_t end) {
      Head<Stored, Real, kGroup> worker(call);
      for (int64_t task = begin; task < end; ++task) {
        const int64_t part = task % parts, image = task / parts / sizes.heads;
        const int head = task / parts % sizes.heads;
        if (call.grad_value)
          worker.backward(image, head);
        else
          worker.forward(image, head, sizes.queries * part / parts, sizes.queries * (part + 1) / parts);
      }
    });
  }
};

}  // namespace
}  // namespace oddspot

ODDSPOT_REGISTER(oddspot_cpu, CPU, oddspot::CpuKernel)
