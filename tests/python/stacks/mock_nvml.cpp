// Stands in for NVIDIA's library. GPU 0 is lost. GPU 1 has more processes than a first guess has
// room for, and the last of them is the one whose pid is in the file $GPU_USER.
#include <stdio.h>
#include <stdlib.h>

struct Process {
  unsigned pid;
  unsigned long long memory;
  unsigned gpu_instance, compute_instance;
};

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
int nvmlInit_v2() { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 2;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void**) { return index == 0 ? 15 : 0; }

int nvmlDeviceGetUtilizationRates(void*, unsigned* rates) {
  rates[0] = 87;
  rates[1] = 12;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void*, unsigned* count, Process* processes) {
  const unsigned room = *count;
  *count = 100;
  if (room < *count) return 7;
  char pid[16] = "";
  if (FILE* file = fopen(getenv("GPU_USER"), "r")) {
    fgets(pid, sizeof pid, file);
    fclose(file);
  }
  processes[99] = {static_cast<unsigned>(strtoul(pid, nullptr, 10)), 3ULL << 30};
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
