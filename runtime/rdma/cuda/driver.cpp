#include "rdma/cuda/driver.hpp"

#include <format>
#include <map>
#include <mutex>

#include "rdma/process.hpp"

namespace viceroy::rdma::cuda {
namespace {
void check_with(const Driver& cuda, CUresult result, const char* doing, Cause cause) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  cuda.error_string(result, &text);
  throw Error(cause, std::format("CUDA cannot {}: {} (error {})", doing,
                                 text != nullptr ? text : "unknown", static_cast<int>(result)));
}

/// Each is retained once, for good.
struct Contexts {
  std::mutex mutex;
  std::map<int, CUcontext> of_gpu;
};

CUcontext context_of(int gpu) {
  auto& contexts = per_process<Contexts>();
  const std::lock_guard lock(contexts.mutex);
  CUcontext& context = contexts.of_gpu[gpu];
  if (context == nullptr) {
    CUdevice device = 0;
    check(driver().device(&device, gpu), "find the GPU");
    check(driver().retain_context(&context, device), "use the GPU");
  }
  return context;
}
}  // namespace

const Driver& driver() {
  static const Driver started = [] {
    const Driver loaded;
    check_with(loaded, loaded.init(0), "start", Cause::unsuitable);
    return loaded;
  }();
  return started;
}

void check(CUresult result, const char* doing, Cause cause) {
  check_with(driver(), result, doing, cause);
}

OnGpu::OnGpu(int gpu) {
  check(driver().push_context(context_of(gpu)), "use the GPU");
  driver().exchange_capture_mode(&mode_);
}

OnGpu::~OnGpu() {
  driver().exchange_capture_mode(&mode_);
  CUcontext popped = nullptr;
  driver().pop_context(&popped);
}

CopyStream::CopyStream() {
  check(driver().create_stream(&stream_, CU_STREAM_NON_BLOCKING), "make a stream");
}

CopyStream::~CopyStream() {
  driver().synchronize_stream(stream_);
  driver().destroy_stream(stream_);
}

void CopyStream::copy(std::uintptr_t to, std::uintptr_t from, std::uint64_t size) const {
  if (size > 0) check(driver().copy(to, from, size, stream_), "copy");
}

void CopyStream::finish() const { check(driver().synchronize_stream(stream_), "finish a copy"); }
}  // namespace viceroy::rdma::cuda
