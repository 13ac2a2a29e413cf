// Launches a kernel in clusters, or early.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace fusewright {

struct Queue {
  cudaStream_t stream;
  bool overlap;  // the kernel may start early, and waits for the one in front before it reads or writes
};

template <typename... Parameters, typename... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), int64_t blocks, int threads, int cluster, size_t shared, Queue queue,
                   const Arguments&... arguments) {
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {dim3(static_cast<unsigned>(blocks)), dim3(threads), shared, queue.stream, attributes, 0};
  if (queue.overlap) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {static_cast<unsigned>(cluster), 1, 1};
  }
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace fusewright
