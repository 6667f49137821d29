#include "rdma/cuda/gpu.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <set>
#include <thread>

#include "rdma/cuda/driver.hpp"

namespace viceroy::rdma::cuda {
namespace {
using namespace std::chrono_literals;

void follow(int gpu, CUstream stream, const Channel& channel) {
  const OnGpu scope(gpu);
  const Driver& cuda = driver();
  // An event recorded during a capture would become part of the graph.
  for (CUstreamCaptureStatus status{};; std::this_thread::sleep_for(1ms)) {
    const CUresult result = cuda.is_capturing(stream, &status);
    if (result != CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) check(result, "look at the tensor's stream");
    if (result == CUDA_SUCCESS && status == CU_STREAM_CAPTURE_STATUS_NONE) break;
    channel.check();
  }
  CUevent made = nullptr;
  check(cuda.create_event(&made, CU_EVENT_DISABLE_TIMING), "make an event");
  const std::unique_ptr<CUevent_st, decltype(cuda.destroy_event)> event(made, cuda.destroy_event);
  check(cuda.record_event(made, stream), "follow the tensor's stream");
  // Polled, since the stream may be stuck in a collective.
  CUresult result = CUDA_SUCCESS;
  while ((result = cuda.query_event(made)) == CUDA_ERROR_NOT_READY) {
    if (Clock::now() >= channel.deadline())
      throw Error(Cause::timed_out, "the work queued on the local tensor's stream did not finish");
    channel.check();
    std::this_thread::sleep_for(50us);
  }
  check(result, "finish the work on the tensor's stream");
}
}  // namespace

int gpu_count() {
  try {
    int count = 0;
    return driver().device_count(&count) == CUDA_SUCCESS ? count : 0;
  } catch (const Error&) {
    return 0;
  }
}

std::string pci_address(int gpu) {
  CUdevice device = 0;
  std::array<char, 32> text{};
  check(driver().device(&device, gpu), "find the GPU");
  check(driver().bus_id(text.data(), text.size(), device), "find the GPU's PCI address");
  std::string address = text.data();
  std::ranges::transform(address, address.begin(), [](unsigned char c) { return std::tolower(c); });
  return address;
}

void follow_streams(std::span<const Piece> pieces, const Channel& channel) {
  std::set<std::pair<int, std::uintptr_t>> streams;
  for (const auto& [memory, write] : pieces)
    if (memory.on_gpu() && memory.size > 0) streams.emplace(memory.gpu, memory.stream);
  for (const auto& [gpu, stream] : streams)
    follow(gpu, reinterpret_cast<CUstream>(stream), channel);
}

std::vector<std::uint64_t> backing_of(const Memory& memory) {
  if (!memory.on_gpu()) return {};
  const OnGpu scope(memory.gpu);
  std::vector<std::uint64_t> ids;
  for (CUdeviceptr at = memory.address; at < memory.address + memory.size;) {
    unsigned long long id = 0;
    CUdeviceptr base = 0;
    std::size_t size = 0;
    check(driver().pointer_attribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, at),
          "identify the tensor's memory", Cause::unsuitable);
    check(driver().address_range(&base, &size, at), "find the tensor's allocation",
          Cause::unsuitable);
    ids.push_back(id);
    at = base + size;
  }
  return ids;
}

DmaBuf export_dma_buf(const Memory& memory) {
  const Driver& cuda = driver();
  if (cuda.handle_for_range == nullptr) return {};
  const OnGpu scope(memory.gpu);
  const auto page = static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE));
  const std::uint64_t offset = memory.address % page;
  const std::uint64_t size = (offset + memory.size + page - 1) / page * page;
  int fd = -1;
  if (cuda.handle_for_range(&fd, memory.address - offset, size, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD,
                            0) != CUDA_SUCCESS)
    return {};
  return {os::Fd(fd), offset};
}
}  // namespace viceroy::rdma::cuda
