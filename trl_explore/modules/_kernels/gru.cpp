// The two loops of gru_torch.py, fused for a CPU. gru_cpp.py builds and calls them.
//
// Rows of a batch never meet, so each thread takes some rows through all the steps, with no
// waiting in between. All arrays are contiguous float32, batch first. `size` is a multiple of 16.
// A step works on compact copies of its rows, since in the full arrays they share cache sets.

#include <memory>

#include "vectors.h"

namespace {

// Rows multiplied at once. With three vectors each, they fill three quarters of the registers.
constexpr int TILE = LANES / 2;

// sums[i] += row i @ weight, for rows `stride` apart and a weight of [depth, WIDTH * LANES].
template <int WIDTH>
__attribute__((always_inline)) inline void accumulate(
    Vec (&sums)[TILE][WIDTH], const float* rows, int64_t stride, const float* weight,
    int64_t depth) {
  // Volatile, or the compiler reads each weight again for every row, and loads become the limit.
  auto* next = reinterpret_cast<const volatile UnalignedVec*>(weight);
  for (int64_t k = 0; k < depth; ++k) {
    Vec weights[WIDTH];
    for (int j = 0; j < WIDTH; ++j) weights[j] = *next++;
    for (int i = 0; i < TILE; ++i)
      for (int j = 0; j < WIDTH; ++j) sums[i][j] += rows[i * stride + k] * weights[j];
  }
}

// Calls work(first_row, count, padded) on each thread, where padded is count in whole tiles.
template <typename Work>
void share_rows(int64_t rows, int64_t threads, Work work) {
  const auto whole_tiles = [](int64_t count) { return (count + TILE - 1) / TILE * TILE; };
  const int64_t share = whole_tiles((rows + threads - 1) / threads);
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int64_t first = 0; first < rows; first += share) {
    const int64_t count = std::min(share, rows - first);
    work(first, count, whole_tiles(count));
  }
}

}  // namespace

// gates may be null, when no backward pass will follow.
extern "C" void forward(
    int64_t threads, int64_t rows, int64_t steps, int64_t size, int64_t features,
    const float* inputs, const float* state, const bool* starts, const float* weight_ih,
    const float* weight_hh, const float* bias_ih, const float* bias_hh,
    float* states, float* gates) {
  // The weights as [size / LANES, features + size, 3, LANES]: all that LANES units need, in a row.
  const int64_t width = features + size;
  const auto packed = std::unique_ptr<Vec[]>(new Vec[size / LANES * width * 3]);
  float* const weight = reinterpret_cast<float*>(packed.get());
#pragma omp parallel for num_threads(threads)
  for (int64_t unit = 0; unit < size; ++unit)
    for (int64_t j = 0; j < 3; ++j) {
      float* out = weight + (unit / LANES * width * 3 + j) * LANES + unit % LANES;
      const int64_t row = j * size + unit;
      for (int64_t k = 0; k < features; ++k, out += 3 * LANES) *out = weight_ih[row * features + k];
      for (int64_t k = 0; k < size; ++k, out += 3 * LANES) *out = weight_hh[row * size + k];
    }

  share_rows(rows, threads, [=](int64_t first, int64_t count, int64_t padded) {
    // A row of `given` is an input and the state before it. A row of `sums` is the two gates'
    // sums, then the state's and the input's share of the candidate.
    Scratch given_rows(padded * width), sum_rows(padded * 4 * size);
    float *const given = given_rows.data(), *const sums = sum_rows.data();
    for (int64_t t = 0; t < steps; ++t) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t at = (first + i) * steps + t;
        std::copy_n(inputs + at * features, features, given + i * width);
        if (!t) std::copy_n(state + (first + i) * size, size, given + i * width + features);
        if (starts[at]) std::fill_n(given + i * width + features, size, 0.0f);
      }
      for (int64_t unit = 0; unit < size; unit += LANES)
        for (int64_t row = 0; row < padded; row += TILE) {
          const float* block = weight + unit * width * 3;
          float* out = sums + row * 4 * size + unit;
          Vec tile[TILE][3] = {};
          accumulate(tile, given + row * width, width, block, features);
          for (int i = 0; i < TILE; ++i) {
            store(out + (4 * i + 3) * size, tile[i][2]);
            tile[i][2] = Vec{};
          }
          block += features * 3 * LANES;
          accumulate(tile, given + row * width + features, width, block, size);
          for (int i = 0; i < TILE; ++i)
            for (int j = 0; j < 3; ++j) store(out + (4 * i + j) * size, tile[i][j]);
        }
      for (int64_t i = 0; i < count; ++i) {
        const int64_t at = (first + i) * steps + t;
        float *const gate = sums + i * 4 * size, *const current = given + i * width + features;
        for (int64_t k = 0; k < 2 * size; k += LANES)
          store(gate + k, sigmoid(load(gate + k) + load(bias_ih + k) + load(bias_hh + k)));
        for (int64_t k = 0, third = 2 * size; k < size; k += LANES, third += LANES) {
          const Vec recalled = load(gate + third) + load(bias_hh + third);
          const Vec from_input = load(gate + third + size) + load(bias_ih + third);
          const Vec sum = from_input + load(gate + k) * recalled;
          const Vec candidate = 2.0f * sigmoid(2.0f * sum) - 1.0f;  // tanh
          store(gate + third, recalled);
          store(gate + third + size, candidate);
          store(current + k, candidate + load(gate + size + k) * (load(current + k) - candidate));
        }
        std::copy_n(current, size, states + at * size);
        if (gates) std::copy_n(gate, 4 * size, gates + at * 4 * size);
      }
    }
  });
}

// weight is weight_hh as [size / 16, 3 * size, 16].
extern "C" void backward(
    int64_t threads, int64_t rows, int64_t steps, int64_t size,
    const float* grad, const float* previous, const bool* starts, const float* gates,
    const float* weight, float* grad_state, float* grad_gates) {
  share_rows(rows, threads, [=](int64_t first, int64_t count, int64_t padded) {
    // `carried` is the gradient that later steps pass to the state, and `slopes` that of the gates.
    Scratch carried_rows(padded * size), slope_rows(padded * 4 * size);
    float *const carried = carried_rows.data(), *const slopes = slope_rows.data();
    for (int64_t t = steps - 1; t >= 0; --t) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t at = (first + i) * steps + t;
        const float* gate = gates + at * 4 * size;
        float* slope = slopes + i * 4 * size;
        for (int64_t k = 0; k < size; k += LANES) {
          const Vec reset = load(gate + k), update = load(gate + size + k);
          const Vec recalled = load(gate + 2 * size + k), candidate = load(gate + 3 * size + k);
          const Vec total = load(grad + at * size + k) + load(carried + i * size + k);
          const Vec by_candidate = total * (1.0f - update) * (1.0f - candidate * candidate);
          const Vec change = load(previous + at * size + k) - candidate;
          store(slope + k, by_candidate * reset * recalled * (1.0f - reset));
          store(slope + size + k, total * change * update * (1.0f - update));
          store(slope + 2 * size + k, by_candidate * reset);
          store(slope + 3 * size + k, by_candidate);
          store(carried + i * size + k, total * update);
        }
        std::copy_n(slope, 4 * size, grad_gates + at * 4 * size);
      }
      for (int64_t unit = 0; unit < size; unit += 16)
        for (int64_t row = 0; row < padded; row += TILE) {
          Vec tile[TILE][16 / LANES] = {};
          accumulate(tile, slopes + row * 4 * size, 4 * size, weight + unit * 3 * size, 3 * size);
          for (int i = 0; i < TILE; ++i)
            for (int j = 0; j < 16 / LANES; ++j) {
              float* out = carried + (row + i) * size + unit + j * LANES;
              store(out, load(out) + tile[i][j]);
            }
        }
      for (int64_t i = 0; i < count; ++i)
        if (starts[(first + i) * steps + t]) std::fill_n(carried + i * size, size, 0.0f);
    }
    std::copy_n(carried, count * size, grad_state + first * size);
  });
}
