// What the other back ends need to know of GPUs. Nothing here loads the driver for host memory.
#pragma once
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "os/fd.hpp"
#include "rdma/backend.hpp"

namespace viceroy::rdma::cuda {
/// Zero without a driver.
int gpu_count();
/// As sysfs writes it: "0000:3b:00.0".
std::string pci_address(int gpu);

/// Waits for the work that is queued on the pieces' streams, while the channel lasts.
void follow_streams(std::span<const Piece> pieces, const Channel& channel);

/// The ids, never reused, of the driver's allocations under `memory`. With expandable segments
/// there are many, and each may be replaced at its address. Empty for host memory.
std::vector<std::uint64_t> backing_of(const Memory& memory);

struct DmaBuf {
  os::Fd fd;  // Empty if the GPU or its driver cannot export one.
  std::uint64_t offset = 0;
};
DmaBuf export_dma_buf(const Memory& memory);
}  // namespace viceroy::rdma::cuda
