#pragma once
#include <sys/types.h>

#include <map>
#include <optional>
#include <vector>

namespace viceroy::usage {
/// One process's use of one GPU. A figure is empty where the device does not report it.
struct GpuUse {
  unsigned index = 0;
  std::optional<unsigned> percent;           // The whole device's: the driver has no steady share.
  std::optional<unsigned long long> memory;  // This process's, in bytes.
};

/// Which GPUs each process computes on. Empty where NVIDIA's driver is not installed.
std::map<pid_t, std::vector<GpuUse>> read_gpus();
}  // namespace viceroy::usage
