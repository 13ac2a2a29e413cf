// Sums as dot products of rows, with the weights read where they lie. The instruction set gives
//   tile<R>(x, w, length, ahead, sums), which adds the dot products of R packed rows and kCols weight rows.
// With few rows it waits on memory, so it prefetches the next tile's weights, `ahead` bytes on.

template <int R, typename... Arguments>
TARGET void tile_of(int64_t rows, Arguments... arguments) {
  if (rows >= R) tile<R>(arguments...);
  else if constexpr (R > 1) tile_of<R - 1>(rows, arguments...);
}

// A tile's tokens stay in L1 while the block's weights pass by from L2.
TARGET void multiply(const Linear& call, const Activations& packed, int64_t top, int64_t left, int64_t rows,
                     int64_t cols, uint32_t* sums, std::vector<Line>&) {
  const int64_t whole = call.k / kStep * kStep, depth = kTileBytes / sizeof(Packed) / kRows / kStep * kStep;
  for (int64_t begin = 0, length; begin < packed.length; begin += length) {
    length = begin < whole ? std::min(depth, whole - begin) : kStep;
    const int8_t* weights = static_cast<const int8_t*>(call.weight.data) + std::min(begin, call.k - kStep);
    for (int64_t row = 0; row < rows; row += kRows)
      for (int64_t col = 0; col < cols; col += kCols) {
        const int8_t* w[kCols];
        for (int c = 0; c < kCols; ++c) w[c] = weights + (left + std::min(col + c, cols - 1)) * call.weight.stride;
        tile_of<kRows>(rows - row, packed.values + (top + row) * packed.length + begin * kRows, w, length,
                       kCols * call.weight.stride, sums + row * kBlockCols + col);
      }
  }
}
