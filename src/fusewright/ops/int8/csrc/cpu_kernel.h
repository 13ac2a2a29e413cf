// The CPU kernel around `tile`. cpu.cpp includes it once for each instruction set, whose vectors these loops then use.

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

struct Activations {
  Packed* values;
  int64_t length, stride;  // of a row: in whole steps, and with the gap to the next
  float* scales;
  uint32_t* offsets;  // what kOffset adds to each sum of a row
};

TARGET void pack(const Linear& call, const Activations& packed, int64_t row, float* floats) {
  const int64_t k = call.k, whole = k / kStep * kStep;
  Packed* to = packed.values + row * packed.stride;
  float scale;
  read(call.x_scale, row * call.x_scale.stride, 0, 1, &scale);
  if (call.x.type == Type::kInt8) {
    std::copy_n(static_cast<const int8_t*>(call.x.data) + row * call.x.stride, k, to);
  } else {
    read(call.x, row * call.x.stride, 1, k, floats);
    if (!call.x_scale.data) scale = scale_of(floats, k);
    for (int64_t i = 0; i < k; ++i) to[i] = static_cast<Packed>(quantize(floats[i], scale));
  }
  uint32_t total = 0;
  for (int64_t i = 0; i < k; ++i) total += to[i];
  if (whole < k) {
    std::copy_backward(to + whole, to + k, to + packed.length);
    std::fill_n(to + whole, packed.length - k, 0);
  }
  packed.scales[row] = scale;
  packed.offsets[row] = total * kOffset;
}

template <int R, typename... Arguments>
TARGET void tile_of(int64_t rows, Arguments... arguments) {
  if (rows >= R) tile<R>(arguments...);
  else if constexpr (R > 1) tile_of<R - 1>(rows, arguments...);
}

template <typename T>
TARGET void narrow(const float* y, int64_t count, void* out, int64_t first) {
  for (int64_t c = 0; c < count; ++c) static_cast<T*>(out)[first + c] = static_cast<T>(y[c]);
}

// A tile's weights stay in L1 while the block's tokens pass by from L2.
TARGET void block(const Linear& call, const Activations& packed, int64_t top, int64_t left) {
  const int64_t rows = std::min(kBlockRows, call.m - top), cols = std::min(kBlockCols, call.n - left);
  uint32_t sums[kBlockRows * kBlockCols];
  std::fill_n(sums, rows * kBlockCols, 0);
  for (int64_t begin = 0; begin < packed.length; begin += kBlockDepth) {
    const int64_t end = std::min(begin + kBlockDepth, packed.length);
    for (int64_t col = 0; col < cols; col += kCols) {
      const int8_t* w[kCols];
      for (int c = 0; c < kCols; ++c)
        w[c] = static_cast<const int8_t*>(call.weight.data) + (left + std::min(col + c, cols - 1)) * call.weight.stride;
      for (int64_t row = 0; row < rows; row += kRows)
        tile_of<kRows>(rows - row, packed.values + (top + row) * packed.stride, packed.stride, w, begin, end,
                       call.k - kStep, sums + row * kBlockCols + col);
    }
  }

  float scales[kBlockCols], bias[kBlockCols], y[kBlockCols], out_scale;
  read(call.weight_scale, left * call.weight_scale.stride, call.weight_scale.stride, cols, scales);
  read(call.bias, left * call.bias.stride, call.bias.stride, cols, bias);
  read(call.out_scale, 0, 0, 1, &out_scale);
  for (int64_t row = 0; row < rows; ++row) {
    const float scale = packed.scales[top + row];
    const uint32_t offset = packed.offsets[top + row];
    for (int64_t c = 0; c < cols; ++c)
      y[c] = static_cast<float>(static_cast<int32_t>(sums[row * kBlockCols + c] - offset)) * scale * scales[c] + bias[c];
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

void run(const Linear& call) {
  // An odd number of cache lines between rows keeps a tile's rows in different cache sets.
  const int64_t length = ceil_div(call.k, kStep) * kStep, lines = ceil_div(length * sizeof(Packed), 64) | 1;
  struct alignas(64) Line {
    Packed values[64 / sizeof(Packed)];
  };
  const std::unique_ptr<Line[]> values(new Line[call.m * lines]);
  std::vector<float> scales(call.m);
  std::vector<uint32_t> offsets(call.m);
  const int64_t stride = lines * 64 / sizeof(Packed);
  const Activations packed{reinterpret_cast<Packed*>(values.get()), length, stride, scales.data(), offsets.data()};

  // The grain sizes leave a call that takes microseconds on one thread.
  torch::stable::parallel_for(0, call.m, ceil_div(1 << 14, call.k + 1), [&](int64_t first, int64_t last) {
    std::vector<float> floats(call.k);
    for (int64_t row = first; row < last; ++row) pack(call, packed, row, floats.data());
  });
  // Each thread gets a range of outputs for a run of tokens, which shares out a short last block of tokens too.
  const int64_t across = ceil_div(call.n, kBlockCols), down = ceil_div(call.m, kBlockRows);
  const int64_t grain = ceil_div(1 << 12, std::min(call.m, kBlockRows) * (call.k + 1));
  torch::stable::parallel_for(0, across * down, grain, [&](int64_t first, int64_t last) {
    for (int64_t row = 0; row < down; ++row)
      for (int64_t task = first + (row - first % down + down) % down; task < last; task += down)
        block(call, packed, row * kBlockRows, task / down * kBlockCols);
  });
}
