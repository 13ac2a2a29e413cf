// AVX2 sums for many tokens. Sixteen weight rows are first transposed into a panel, so that a vector holds four weights
// of each of eight outputs. Then no sum has to be added across a vector, and a stray costs one step for all sixteen.

TARGET inline void transpose(__m256i (&v)[8]) {
  __m256i pairs[8], fours[8];
  UNROLL for (int i = 0; i < 8; i += 2)
    pairs[i] = _mm256_unpacklo_epi32(v[i], v[i + 1]), pairs[i + 1] = _mm256_unpackhi_epi32(v[i], v[i + 1]);
  UNROLL for (int i = 0; i < 8; i += 2) {
    const int from = i / 4 * 4 + i % 4 / 2;
    fours[i] = _mm256_unpacklo_epi64(pairs[from], pairs[from + 2]);
    fours[i + 1] = _mm256_unpackhi_epi64(pairs[from], pairs[from + 2]);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    v[i] = _mm256_permute2x128_si256(fours[i], fours[i + 4], 0x20);
    v[i + 4] = _mm256_permute2x128_si256(fours[i], fours[i + 4], 0x31);
  }
}

// Fills every second vector of the panel, from eight weight rows.
TARGET void fill_half(const Linear& call, int64_t left, __m256i* panel) {
  const int8_t* w[8];
  for (int c = 0; c < 8; ++c)
    w[c] = static_cast<const int8_t*>(call.weight.data) + std::min(left + c, call.n - 1) * call.weight.stride;
  int64_t i = 0;
  for (; i + 32 <= call.k; i += 32) {
    __m256i v[8];
    UNROLL for (int c = 0; c < 8; ++c) v[c] = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(w[c] + i));
    transpose(v);
    UNROLL for (int step = 0; step < 8; ++step) panel[i / 2 + 2 * step] = v[step] ^ _mm256_set1_epi8(-128);
  }
  for (; i < call.k; i += kStep) {
    int8_t bytes[32];
    for (int c = 0; c < 8; ++c) std::memcpy(bytes + kStep * c, w[c] + std::min(i, call.k - kStep), kStep);
    panel[i / 2] = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes)) ^ _mm256_set1_epi8(-128);
  }
}

TARGET inline __m256i plus_products(__m256i total, __m256i weights, __m256i four) {
  const __m256i products = _mm256_madd_epi16(_mm256_maddubs_epi16(weights, four), _mm256_set1_epi16(1));
  asm("vpaddd %1, %0, %0" : "+x"(total) : "x"(products));  // in place, or compilers spill
  return total;
}

// Writes the sums of kRows tokens. Rows past the last token hold zeros.
TARGET __attribute__((noinline)) void tile(const Packed* x, const __m256i* panel, int64_t length, uint32_t* sums) {
  __m256i totals[kRows][2] = {};
  for (const __m256i* end = panel + length / 2; panel < end; panel += 2, x += kRows * kStep)
    UNROLL for (int r = 0; r < kRows; ++r) {
      int32_t four;
      std::memcpy(&four, x + r * kStep, kStep);
      UNROLL for (int c = 0; c < 2; ++c) totals[r][c] = plus_products(totals[r][c], panel[c], _mm256_set1_epi32(four));
    }
  UNROLL for (int r = 0; r < kRows; ++r)
    UNROLL for (int c = 0; c < 2; ++c)
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(sums + r * kBlockCols) + c, totals[r][c]);
}

// The panel's weights are 128 too large, so 128 times each stray comes off again.
TARGET void add_strays(const std::vector<Stray>& strays, const __m256i* panel, uint32_t* sums) {
  __m256i totals[2] = {};
  int32_t total = 0;
  for (const Stray stray : strays) {
    const uint32_t at = stray.index;
    const __m256i four = _mm256_set1_epi32(static_cast<uint32_t>(stray.value & 0xff) << at % kStep * 8);
    UNROLL for (int c = 0; c < 2; ++c) totals[c] = plus_products(totals[c], panel[at / kStep * 2 + c], four);
    total += stray.value;
  }
  UNROLL for (int c = 0; c < 2; ++c) {
    __m256i* to = reinterpret_cast<__m256i*>(sums) + c;
    const __m256i exact = _mm256_sub_epi32(totals[c], _mm256_set1_epi32(kOffset * total));
    _mm256_storeu_si256(to, _mm256_add_epi32(_mm256_loadu_si256(to), exact));
  }
}

TARGET void multiply(const Linear& call, const Activations& packed, int64_t top, int64_t left, int64_t rows,
                     int64_t cols, uint32_t* sums, std::vector<Line>& lines) {
  lines.resize(packed.length / kStep);
  __m256i* panel = reinterpret_cast<__m256i*>(lines.data());
  for (int64_t col = 0; col < cols; col += kCols) {
    for (int half = 0; half < 2; ++half) fill_half(call, left + col + 8 * half, panel + half);
    for (int64_t row = 0; row < rows; row += kRows)
      tile(packed.values + (top + row) * packed.length, panel, packed.length, sums + row * kBlockCols + col);
    for (int64_t row = 0; row < rows; ++row)
      add_strays(packed.strays[top + row], panel, sums + row * kBlockCols + col);
  }
}
