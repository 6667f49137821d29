#include "usage/nvml.hpp"

#include <dlfcn.h>

namespace viceroy::usage {
namespace {
// The little of NVML's interface that is needed, so that building takes no CUDA toolkit.
using Device = void*;
constexpr int success = 0;
constexpr int buffer_too_small = 7;
constexpr unsigned long long not_available = ~0ULL;

struct Utilization {
  unsigned gpu;
  unsigned memory;
};

struct ProcessInfo {
  unsigned pid;
  unsigned long long memory;
  unsigned gpu_instance;
  unsigned compute_instance;
};

struct Nvml {
  int (*start)();
  int (*count)(unsigned*);
  int (*device)(unsigned, Device*);
  int (*utilization)(Device, Utilization*);
  int (*processes)(Device, unsigned*, ProcessInfo*);
};

std::optional<Nvml> load() {
  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW);  // Kept for the life of the agent.
  const auto find = [&]<typename Function>(Function*& function, const char* name) {
    return (function = reinterpret_cast<Function*>(dlsym(library, name))) != nullptr;
  };
  Nvml nvml{};
  const bool usable =
      library && find(nvml.start, "nvmlInit_v2") && find(nvml.count, "nvmlDeviceGetCount_v2") &&
      find(nvml.device, "nvmlDeviceGetHandleByIndex_v2") &&
      find(nvml.utilization, "nvmlDeviceGetUtilizationRates") &&
      find(nvml.processes, "nvmlDeviceGetComputeRunningProcesses_v3") && nvml.start() == success;
  return usable ? std::optional(nvml) : std::nullopt;
}

std::vector<ProcessInfo> processes_on(const Nvml& nvml, Device device) {
  for (unsigned room = 64; room <= 65536; room *= 4) {
    std::vector<ProcessInfo> found(room);
    unsigned count = room;
    const int result = nvml.processes(device, &count, found.data());
    if (result == buffer_too_small) continue;
    found.resize(result == success ? count : 0);
    return found;
  }
  return {};
}
}  // namespace

std::map<pid_t, std::vector<GpuUse>> read_gpus() {
  static const std::optional<Nvml> nvml = load();
  std::map<pid_t, std::vector<GpuUse>> uses;
  unsigned count = 0;
  if (!nvml || nvml->count(&count) != success) return uses;
  for (unsigned index = 0; index < count; ++index) {
    Device device = nullptr;
    if (nvml->device(index, &device) != success) continue;
    GpuUse use{index};
    if (Utilization busy{}; nvml->utilization(device, &busy) == success) use.percent = busy.gpu;
    for (const ProcessInfo& process : processes_on(*nvml, device)) {
      use.memory = process.memory == not_available ? std::nullopt : std::optional(process.memory);
      uses[static_cast<pid_t>(process.pid)].push_back(use);
    }
  }
  return uses;
}
}  // namespace viceroy::usage
