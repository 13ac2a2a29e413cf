// Describes a matrix to Hopper's copy engine.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <cstdint>

namespace fusewright {

// Copies move boxes of `box_rows` by 128 bytes, swizzled in shared memory. Rows are `stride` bytes apart, and columns
// count elements of `element_size` bytes, 1 or 2. The driver is looked up at run time, so that the build needs none.
inline bool describe_matrix(CUtensorMap& map, void* data, int element_size, int64_t rows, int64_t columns,
                            int64_t stride, int box_rows, CUtensorMapL2promotion promotion) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled"));
  const cuuint64_t shape[2] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t strides[1] = {static_cast<cuuint64_t>(stride)};
  const cuuint32_t box[2] = {static_cast<cuuint32_t>(128 / element_size), static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[2] = {1, 1};
  const auto type = element_size == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  return encode && encode(&map, type, 2, data, shape, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                          CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace fusewright
