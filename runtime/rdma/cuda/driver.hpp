#pragma once
#include <cuda.h>

#include <cstdint>

#include "rdma/library.hpp"

namespace viceroy::rdma::cuda {
/// The CUDA driver API. Only this folder sees it.
struct Driver {
  Library library{"libcuda.so.1", "install NVIDIA's driver, or give the container a GPU"};
  VICEROY_REQUIRED(init, cuInit);
  VICEROY_REQUIRED(error_string, cuGetErrorString);
  VICEROY_REQUIRED(device_count, cuDeviceGetCount);
  VICEROY_REQUIRED(device, cuDeviceGet);
  VICEROY_REQUIRED(bus_id, cuDeviceGetPCIBusId);
  VICEROY_REQUIRED(retain_context, cuDevicePrimaryCtxRetain);
  VICEROY_REQUIRED(push_context, cuCtxPushCurrent);
  VICEROY_REQUIRED(pop_context, cuCtxPopCurrent);
  VICEROY_REQUIRED(create_stream, cuStreamCreate);
  VICEROY_REQUIRED(destroy_stream, cuStreamDestroy);
  VICEROY_REQUIRED(synchronize_stream, cuStreamSynchronize);
  VICEROY_REQUIRED(is_capturing, cuStreamIsCapturing);
  VICEROY_REQUIRED(exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
  VICEROY_REQUIRED(create_event, cuEventCreate);
  VICEROY_REQUIRED(destroy_event, cuEventDestroy);
  VICEROY_REQUIRED(record_event, cuEventRecord);
  VICEROY_REQUIRED(query_event, cuEventQuery);
  VICEROY_REQUIRED(copy, cuMemcpyAsync);
  VICEROY_REQUIRED(allocate, cuMemAlloc);
  VICEROY_REQUIRED(free, cuMemFree);
  VICEROY_REQUIRED(allocate_pinned, cuMemHostAlloc);
  VICEROY_REQUIRED(address_range, cuMemGetAddressRange);
  VICEROY_REQUIRED(pointer_attribute, cuPointerGetAttribute);
  VICEROY_REQUIRED(export_memory, cuIpcGetMemHandle);
  VICEROY_REQUIRED(open_memory, cuIpcOpenMemHandle);
  VICEROY_REQUIRED(close_memory, cuIpcCloseMemHandle);
  VICEROY_OPTIONAL(handle_for_range, cuMemGetHandleForAddressRange);
};

/// Loads and initialises it. Throws `Cause::unsuitable` if there is none, or no GPU.
const Driver& driver();
void check(CUresult result, const char* doing, Cause cause = Cause::failed);

/// Makes a GPU's primary context, which is torch's, current for a scope. Calls made in it do not
/// disturb a CUDA graph that another thread is capturing.
class OnGpu {
 public:
  explicit OnGpu(int gpu);
  OnGpu(const OnGpu&) = delete;
  ~OnGpu();

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// Copies that wait for no other stream. It lives within an `OnGpu`, and waits for them at its end.
class CopyStream {
 public:
  CopyStream();
  CopyStream(const CopyStream&) = delete;
  ~CopyStream();

  /// Between any two addresses, of the host or a GPU.
  void copy(std::uintptr_t to, std::uintptr_t from, std::uint64_t size) const;
  void finish() const;

 private:
  CUstream stream_ = nullptr;
};
}  // namespace viceroy::rdma::cuda
