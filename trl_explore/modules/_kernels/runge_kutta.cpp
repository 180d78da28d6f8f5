// The two loops of runge_kutta.py, fused for a CPU: explicit Runge-Kutta steps of a tanh network.
//
// The networks are tiny, so each SIMD lane holds one row of the batch, and weights are broadcast.
// All arrays are contiguous float32. `weights` is each layer's matrix and then its bias, in order.

#include "vectors.h"

namespace {

using Vecs = std::vector<Vec>;

// out[o] = bias[o] + sum_i weight[o * across + i * along] * in[i], for COUNT outputs from `first`.
template <int COUNT>
inline void multiply_some(const float* weight, int64_t across, int64_t along, const float* bias,
                          const Vec* in, int64_t inputs, Vec* out, int64_t first) {
  Vec sums[COUNT];
  for (int o = 0; o < COUNT; ++o) sums[o] = Vec{} + (bias ? bias[first + o] : 0.0f);
  for (int64_t i = 0; i < inputs; ++i)
    for (int o = 0; o < COUNT; ++o) sums[o] += weight[(first + o) * across + i * along] * in[i];
  for (int o = 0; o < COUNT; ++o) out[first + o] = sums[o];
}

void multiply(const float* weight, int64_t across, int64_t along, const float* bias, const Vec* in,
              int64_t inputs, Vec* out, int64_t outputs) {
  int64_t o = 0;
  for (; o + 10 <= outputs; o += 10)
    multiply_some<10>(weight, across, along, bias, in, inputs, out, o);
  for (; o + 4 <= outputs; o += 4) multiply_some<4>(weight, across, along, bias, in, inputs, out, o);
  for (; o + 2 <= outputs; o += 2) multiply_some<2>(weight, across, along, bias, in, inputs, out, o);
  if (o < outputs) multiply_some<1>(weight, across, along, bias, in, inputs, out, o);
}

inline float sum_of_lanes(Vec value) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int lane = 0; lane < LANES; ++lane) sum += value[lane];
  return sum;
}

// One block of LANES rows. An evaluation's record is its three layers' inputs, end to end.
struct Block {
  int64_t rows, size, hidden, steps, stages, first;
  const float *weights, *tableau, *step_sizes;

  int64_t record() const { return size + 2 * hidden; }
  int64_t inputs(int layer) const { return layer ? hidden : size; }
  int64_t outputs(int layer) const { return layer < 2 ? hidden : size; }
  int64_t offset(int layer) const {
    return layer ? offset(layer - 1) + (inputs(layer - 1) + 1) * outputs(layer - 1) : 0;
  }
  // Where a layer's input is in a record, and where its output's gradient is in one of gradients.
  int64_t input_at(int layer) const { return layer ? size + (layer - 1) * hidden : 0; }
  int64_t output_at(int layer) const { return layer * hidden; }

  void gather(const float* from, int64_t width, Vec* to) const {
    for (int64_t i = 0; i < width; ++i)
      for (int lane = 0; lane < LANES; ++lane)
        to[i][lane] = first + lane < rows ? from[(first + lane) * width + i] : 0.0f;
  }

  void scatter(const Vec* from, float* to) const {
    for (int lane = 0; lane < LANES && first + lane < rows; ++lane)
      for (int64_t i = 0; i < size; ++i) to[(first + lane) * size + i] = from[i][lane];
  }

  void field(Vec* kept, Vec* slope) const {
    for (int layer = 0; layer < 3; ++layer) {
      const int64_t in = inputs(layer), count = outputs(layer);
      const float* matrix = weights + offset(layer);
      Vec* out = layer < 2 ? kept + input_at(layer + 1) : slope;
      multiply(matrix, in, 1, matrix + in * count, kept + input_at(layer), in, out, count);
      if (layer < 2)
        for (int64_t o = 0; o < count; ++o) out[o] = 2.0f * sigmoid(2.0f * out[o]) - 1.0f;
    }
  }

  // Takes all the steps. Records are `stride` apart, so a stride of zero keeps only the last.
  void advance(Vec* state, Vec* kept, int64_t stride) const {
    Vecs slopes(stages * size);
    for (int64_t step = 0; step < steps; ++step) {
      Vec h;
      gather(step_sizes + step * rows, 1, &h);
      for (int64_t stage = 0; stage <= stages; ++stage) {
        Vec* point = stage < stages ? kept + (step * stages + stage) * stride : state;
        for (int64_t i = 0; i < size; ++i) {
          Vec sum{};
          for (int64_t j = 0; j < stage; ++j) sum += tableau[stage * stages + j] * slopes[j * size + i];
          point[i] = state[i] + h * sum;
        }
        if (stage < stages) field(point, &slopes[stage * size]);
      }
    }
  }

  // Turns the gradient of the last state into that of the first, and keeps each layer's.
  void retreat(Vec* grad, const Vec* kept, Vec* grads) const {
    Vecs of_points((stages + 1) * size);
    for (int64_t step = steps - 1; step >= 0; --step) {
      Vec h;
      gather(step_sizes + step * rows, 1, &h);
      std::copy(grad, grad + size, &of_points[stages * size]);
      for (int64_t stage = stages - 1; stage >= 0; --stage) {
        const int64_t at = (step * stages + stage) * record();
        for (int64_t i = 0; i < size; ++i) {
          Vec sum{};
          for (int64_t j = stage + 1; j <= stages; ++j)
            sum += tableau[j * stages + stage] * of_points[j * size + i];
          grads[at + output_at(2) + i] = h * sum;
        }
        for (int layer = 2; layer >= 0; --layer) {
          const int64_t in = inputs(layer);
          Vec* out = layer ? grads + at + output_at(layer - 1) : &of_points[stage * size];
          multiply(weights + offset(layer), 1, in, nullptr, grads + at + output_at(layer),
                   outputs(layer), out, in);
          const Vec* value = kept + at + input_at(layer);
          if (layer)
            for (int64_t i = 0; i < in; ++i) out[i] *= 1.0f - value[i] * value[i];
        }
        for (int64_t i = 0; i < size; ++i) grad[i] += of_points[stage * size + i];
      }
    }
  }

  template <int DOWN, int ACROSS>
  void outer_products(const Vec* grads, const Vec* kept, float* out, int64_t width) const {
    Vec sums[DOWN][ACROSS] = {};
    for (int64_t at = 0; at < steps * stages * record(); at += record())
      for (int o = 0; o < DOWN; ++o)
        for (int i = 0; i < ACROSS; ++i) sums[o][i] += grads[at + o] * kept[at + i];
    for (int o = 0; o < DOWN; ++o)
      for (int i = 0; i < ACROSS; ++i) out[o * width + i] = sum_of_lanes(sums[o][i]);
  }

  template <int DOWN>
  void matrix_rows(const Vec* grads, const Vec* kept, float* out, int64_t width) const {
    int64_t i = 0;
    for (; i + 5 <= width; i += 5) outer_products<DOWN, 5>(grads, kept + i, out + i, width);
    for (; i < width; ++i) outer_products<DOWN, 1>(grads, kept + i, out + i, width);
  }

  void weight_gradients(const Vec* kept, const Vec* grads, float* out) const {
    for (int layer = 0; layer < 3; ++layer) {
      const int64_t in = inputs(layer), count = outputs(layer);
      const Vec *values = kept + input_at(layer), *errors = grads + output_at(layer);
      float* matrix = out + offset(layer);
      int64_t o = 0;
      for (; o + 2 <= count; o += 2) matrix_rows<2>(errors + o, values, matrix + o * in, in);
      if (o < count) matrix_rows<1>(errors + o, values, matrix + o * in, in);
      for (o = 0; o < count; ++o) {
        Vec sum{};
        for (int64_t at = 0; at < steps * stages * record(); at += record()) sum += errors[at + o];
        matrix[in * count + o] = sum_of_lanes(sum);
      }
    }
  }
};

}  // namespace

extern "C" void forward(int64_t threads, int64_t rows, int64_t size, int64_t hidden, int64_t steps,
                        int64_t stages, const float* start, const float* step_sizes,
                        const float* weights, const float* tableau, float* end) {
#pragma omp parallel for num_threads(threads) if (rows > LANES)
  for (int64_t first = 0; first < rows; first += LANES) {
    const Block block{rows, size, hidden, steps, stages, first, weights, tableau, step_sizes};
    Vecs state(size), kept(block.record());
    block.gather(start, size, state.data());
    block.advance(state.data(), kept.data(), 0);
    block.scatter(state.data(), end);
  }
}

// `grad_weights` has a zeroed row for every 8 rows of the batch. Their sum is the gradient.
extern "C" void backward(int64_t threads, int64_t rows, int64_t size, int64_t hidden, int64_t steps,
                         int64_t stages, const float* grad_end, const float* start,
                         const float* step_sizes, const float* weights, const float* tableau,
                         float* grad_start, float* grad_weights) {
#pragma omp parallel for num_threads(threads) if (rows > LANES)
  for (int64_t first = 0; first < rows; first += LANES) {
    const Block block{rows, size, hidden, steps, stages, first, weights, tableau, step_sizes};
    thread_local Vecs kept, grads;
    for (Vecs* records : {&kept, &grads}) records->resize(steps * stages * block.record());
    Vecs state(size);
    block.gather(start, size, state.data());
    block.advance(state.data(), kept.data(), block.record());
    block.gather(grad_end, size, state.data());
    block.retreat(state.data(), kept.data(), grads.data());
    block.scatter(state.data(), grad_start);
    block.weight_gradients(kept.data(), grads.data(), grad_weights + first / 8 * block.offset(3));
  }
}
