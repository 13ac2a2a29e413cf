// The ops that emit int8, a row at a time, so that its floats stay in the cache. Included once for each instruction
// set, after cpu_kernel.h.

// Sixteen running sums: the loop becomes vectors, and every instruction set adds in the same order.
template <bool kSquares>
TARGET float mean_of(const float* row, int64_t count) {
  constexpr int kLanes = 16, kRun = 1024;
  double total = 0;
  int64_t i = 0;
  while (i + kLanes <= count) {
    float sums[kLanes] = {};
    for (const int64_t end = std::min(count, i + kRun); i + kLanes <= end; i += kLanes)
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] += kSquares ? row[i + lane] * row[i + lane] : row[i + lane];
    for (const float sum : sums) total += sum;
  }
  for (; i < count; ++i) total += kSquares ? row[i] * row[i] : row[i];
  return static_cast<float>(total / count);
}

TARGET void normalise(const Rows& call, const float* weight, const float* bias, float* y) {
  const int64_t k = call.k;
  // The second pass removes what rounding left of a mean far larger than the spread.
  for (int pass = 0; pass < 2 && call.kind == Rows::kLayerNorm; ++pass) {
    const float mean = mean_of<false>(y, k);
    for (int64_t i = 0; i < k; ++i) y[i] -= mean;
  }
  const float inverse = 1.0f / std::sqrt(mean_of<true>(y, k) + call.eps);
  for (int64_t i = 0; i < k; ++i) y[i] = y[i] * inverse * weight[i] + bias[i];
}

TARGET void quantize_rows(const Rows& call, int64_t first, int64_t last) {
  const int64_t k = call.k;
  const bool norm = call.kind == Rows::kRmsNorm || call.kind == Rows::kLayerNorm;
  std::vector<float> floats(3 * k);
  float *y = floats.data(), *other = y + k, *bias = other + k;
  if (norm) {
    read(call.weight, 0, call.weight.stride, k, other);
    read(call.bias, 0, call.bias.stride, k, bias);
    const float offset = call.weight.data ? call.offset : 1.0f;
    for (int64_t i = 0; i < k; ++i) other[i] += offset;
  }
  for (int64_t row = first; row < last; ++row) {
    read(call.x, row * call.x.stride, 1, k, y);
    if (norm) normalise(call, other, bias, y);
    if (call.kind == Rows::kSwiglu) {
      read(call.up, row * call.up.stride, 1, k, other);
      for (int64_t i = 0; i < k; ++i) y[i] = silu(y[i]) * other[i];
    }
    float scale;
    if (call.scale.data) read(call.scale, row * call.scale.stride, 0, 1, &scale);
    else call.scales[row] = scale = scale_of(y, k);
    int8_t* to = call.values + row * k;
    for (int64_t i = 0; i < k; ++i) to[i] = static_cast<int8_t>(quantize(y[i], scale));
  }
}
