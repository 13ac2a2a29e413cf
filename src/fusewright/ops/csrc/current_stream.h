// What an op does before it launches CUDA kernels, and with their status.
#pragma once

#include <cuda_runtime_api.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/headeronly/util/Exception.h>

namespace fusewright {

// Makes a device current for as long as it lives. `op` names the caller in errors.
class CurrentStream {
 public:
  CurrentStream(const char* op, int device) : op_(op), device_(device), guard_(device) {
    check(cudaSetDevice(device));  // a new thread has no context yet, and the driver's own calls need one
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream_));
  }

  cudaStream_t stream() const { return static_cast<cudaStream_t>(stream_); }

  int attribute(cudaDeviceAttr which) const {
    int value;
    check(cudaDeviceGetAttribute(&value, which, device_));
    return value;
  }

  void check(cudaError_t error) const {
    if (error == cudaSuccess) return;
    cudaGetLastError();
    STD_TORCH_CHECK(false, op_, ": ", cudaGetErrorString(error));
  }

 private:
  const char* op_;
  int device_;
  torch::stable::accelerator::DeviceGuard guard_;
  void* stream_;
};

}  // namespace fusewright
