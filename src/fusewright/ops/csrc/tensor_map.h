// Describes a tensor to Hopper's copy engine.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdint>

namespace fusewright {

// Copies move boxes that are 128 bytes wide and `box` along the other axes, swizzled in shared memory. Axes go from the
// innermost, whose elements are `element_size` bytes, 1 or 2. Strides count bytes. The driver is looked up at run time,
// so that the build needs none.
template <int kRank>
bool describe_tensor(CUtensorMap& map, void* data, int element_size, const int64_t (&shape)[kRank],
                     const int64_t (&strides)[kRank - 1], const int (&box)[kRank - 1],
                     CUtensorMapL2promotion promotion) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled"));
  cuuint64_t sizes[kRank], bytes[kRank - 1];
  cuuint32_t sides[kRank] = {static_cast<cuuint32_t>(128 / element_size)}, steps[kRank];
  std::copy_n(shape, kRank, sizes);
  std::copy_n(strides, kRank - 1, bytes);
  std::copy_n(box, kRank - 1, sides + 1);
  std::fill_n(steps, kRank, 1);
  const auto type = element_size == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  return encode && encode(&map, type, kRank, data, sizes, bytes, sides, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                          CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

inline bool describe_matrix(CUtensorMap& map, void* data, int element_size, int64_t rows, int64_t columns,
                            int64_t stride, int box_rows, CUtensorMapL2promotion promotion) {
  return describe_tensor<2>(map, data, element_size, {columns, rows}, {stride}, {box_rows}, promotion);
}

}  // namespace fusewright
