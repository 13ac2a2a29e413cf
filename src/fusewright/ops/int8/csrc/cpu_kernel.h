// The CPU kernel, all but its integer sums. cpu.cpp includes it once for each instruction set, whose vectors these
// loops then use.

using torch::headeronly::BFloat16;
using torch::headeronly::Half;

template <typename T>
TARGET void widen(const Array& array, int64_t first, int64_t step, int64_t count, float* to) {
  const T* from = static_cast<const T*>(array.data) + first;
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<float>(from[i * step]);
}

TARGET void read(const Array& array, int64_t first, int64_t step, int64_t count, float* to) {
  if (!array.data) std::fill(to, to + count, 0.0f);
  else if (array.type == Type::kFloat32) widen<float>(array, first, step, count, to);
  else if (array.type == Type::kBFloat16) widen<BFloat16>(array, first, step, count, to);
  else widen<Half>(array, first, step, count, to);
}

// Adding 1.5 * 2^23 leaves no bits below the point, so it rounds to the nearest integer, and ties to even.
TARGET inline float nearest(float x) { return (x + 12582912.0f) - 12582912.0f; }

TARGET inline int32_t quantize(float x, float scale) {
  const float q = x / scale;
  return static_cast<int32_t>(nearest(q >= -128.0f ? (q < 127.0f ? q : 127.0f) : (q == q ? -128.0f : 0.0f)));
}

// The maximum is taken over the bits, among which NaN is the largest, so that it reaches the result.
TARGET float scale_of(const float* row, int64_t count) {
  int32_t largest;
  std::memcpy(&largest, &kLeastAbsmax, 4);
  for (int64_t i = 0; i < count; ++i) {
    int32_t bits;
    std::memcpy(&bits, row + i, 4);
    largest = std::max(largest, bits & 0x7fffffff);
  }
  float absmax;
  std::memcpy(&absmax, &largest, 4);
  return absmax / 127.0f;
}

// The library's exp would keep the loop scalar. This is e^-y = 2^n * e^r, with |r| <= ln(2) / 2 in Taylor's series.
TARGET inline float silu(float y) {
  const float t = y > -87.0f ? (y < 87.0f ? -y : -87.0f) : 87.0f;
  const float n = nearest(t * 1.44269504f), r = (t - n * 0.693359375f) + n * 2.12194440e-4f;
  const float tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
  const int32_t bits = (static_cast<int32_t>(n) + 127) << 23;
  float power;
  std::memcpy(&power, &bits, 4);
  const float exp = power * (1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * tail))));
  return y > -87.0f ? y / (1.0f + exp) : y * 0.0f;
}

// An activation that was taken out of a pair above kPairLimit, and is multiplied on its own.
struct Stray {
  uint32_t index;  // in the packed row
  int32_t value;
};

struct Activations {
  Packed* values;
  int64_t length;  // of a row, in whole steps
  float* scales;
  uint32_t* offsets;  // what kOffset adds to each sum of a row
  std::vector<Stray>* strays;
};

TARGET void pack(const Linear& call, const Activations& packed, int64_t row, float* floats, Packed* to) {
  const int64_t k = call.k, whole = k / kStep * kStep;
  float scale;
  read(call.x_scale, row * call.x_scale.stride, 0, 1, &scale);
  if (call.x.type == Type::kInt8) {
    std::copy_n(static_cast<const int8_t*>(call.x.data) + row * call.x.stride, k, to);
  } else {
    read(call.x, row * call.x.stride, 1, k, floats);
    if (!call.x_scale.data) scale = scale_of(floats, k);
    for (int64_t i = 0; i < k; ++i) to[i] = static_cast<Packed>(quantize(floats[i], scale));
  }
  if (whole < k) {
    std::copy_backward(to + whole, to + k, to + packed.length);
    std::fill_n(to + whole, packed.length - k, 0);
  }
  for (int64_t i = 1; kPairLimit && i < packed.length; i += 2)
    if (std::abs(to[i - 1] + to[i]) > kPairLimit)
      packed.strays[row].push_back({static_cast<uint32_t>(i), std::exchange(to[i], 0)});
  uint32_t total = 0;
  for (int64_t i = 0; i < packed.length; ++i) total += to[i];
  Packed* first = packed.values + row / kRows * kRows * packed.length + row % kRows * kStep;
  for (int64_t i = 0; i < packed.length; i += kStep) std::memcpy(first + i * kRows, to + i, kStep * sizeof(Packed));
  packed.scales[row] = scale;
  packed.offsets[row] = total * kOffset;
}

template <typename T>
TARGET void narrow(const float* y, int64_t count, void* out, int64_t first) {
  for (int64_t c = 0; c < count; ++c) static_cast<T*>(out)[first + c] = static_cast<T>(y[c]);
}

// Puts a block's integer sums in `sums`, which starts at zero. cpu_dots.h or cpu_panels.h defines it.
TARGET void multiply(const Linear& call, const Activations& packed, int64_t top, int64_t left, int64_t rows,
                     int64_t cols, uint32_t* sums, std::vector<Line>& panel);

TARGET void block(const Linear& call, const Activations& packed, int64_t top, int64_t left, std::vector<Line>& panel) {
  const int64_t rows = std::min(kBlockRows, call.m - top), cols = std::min(kBlockCols, call.n - left);
  uint32_t sums[kBlockRows * kBlockCols];
  std::fill_n(sums, rows * kBlockCols, 0);
  multiply(call, packed, top, left, rows, cols, sums, panel);

  float scales[kBlockCols], bias[kBlockCols], y[kBlockCols], out_scale;
  read(call.weight_scale, left * call.weight_scale.stride, call.weight_scale.stride, cols, scales);
  read(call.bias, left * call.bias.stride, call.bias.stride, cols, bias);
  read(call.out_scale, 0, 0, 1, &out_scale);
  for (int64_t row = 0; row < rows; ++row) {
    const float scale = packed.scales[top + row];
    const uint32_t offset = packed.offsets[top + row];
    for (int64_t c = 0; c < cols; ++c)
      y[c] = static_cast<int32_t>(sums[row * kBlockCols + c] - offset) * scale * scales[c] + bias[c];
    if (call.silu)
      for (int64_t c = 0; c < cols; ++c) y[c] = silu(y[c]);
    const int64_t first = (top + row) * call.n + left;
    if (call.out.type == Type::kFloat32) narrow<float>(y, cols, call.out.data, first);
    else if (call.out.type == Type::kBFloat16) narrow<BFloat16>(y, cols, call.out.data, first);
    else if (call.out.type == Type::kFloat16) narrow<Half>(y, cols, call.out.data, first);
    else {
      int8_t* to = static_cast<int8_t*>(call.out.data) + first;
      for (int64_t c = 0; c < cols; ++c) to[c] = static_cast<int8_t>(quantize(y[c], out_scale));
    }
  }
}

// Returns false, with no result written, if the strays are too many to pay.
bool run(const Linear& call) {
  const int64_t length = ceil_div(call.k, kStep) * kStep;
  const int64_t tile_size = kRows * length, tiles = ceil_div(call.m, kRows);
  const std::unique_ptr<Line[]> lines(new Line[ceil_div(tiles * tile_size * sizeof(Packed), sizeof(Line))]);
  Packed* values = reinterpret_cast<Packed*>(lines.get());
  std::fill_n(values + (tiles - 1) * tile_size, tile_size, 0);
  std::vector<float> scales(call.m);
  std::vector<uint32_t> offsets(call.m);
  std::vector<std::vector<Stray>> strays(kPairLimit ? call.m : 0);
  const Activations packed{values, length, scales.data(), offsets.data(), strays.data()};

  // A step that takes only microseconds stays on one thread.
  torch::stable::parallel_for(0, call.m, ceil_div(1 << 14, call.k + 1), [&](int64_t first, int64_t last) {
    std::vector<float> floats(call.k);
    std::vector<Packed> integers(length);
    for (int64_t row = first; row < last; ++row) pack(call, packed, row, floats.data(), integers.data());
  });
  int64_t count = 0;
  for (const auto& row : strays) count += row.size();
  if (count > call.m * (call.k / 36 + 2)) return false;

  // Each thread works through its own run of blocks, then helps with the others': cores differ, and are shared.
  const int64_t across = ceil_div(call.n, kBlockCols), blocks = across * ceil_div(call.m, kBlockRows);
  const int64_t most = std::min<int64_t>(torch::stable::get_num_threads(), blocks);
  const int64_t threads = std::clamp<int64_t>(call.m * call.n * call.k >> 18, 1, most);
  struct alignas(64) Run {
    std::atomic<int64_t> taken{0};
  };
  std::vector<Run> runs(threads);
  torch::stable::parallel_for(0, threads, 1, [&](int64_t own, int64_t) {
    std::vector<Line> panel;
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t run = (own + turn) % threads, first = blocks * run / threads, last = blocks * (run + 1) / threads;
      for (int64_t next; (next = first + runs[run].taken.fetch_add(1, std::memory_order_relaxed)) < last;)
        block(call, packed, next / across * kBlockRows, next % across * kBlockCols, panel);
    }
  });
  return true;
}
