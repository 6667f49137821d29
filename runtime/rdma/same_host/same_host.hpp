#pragma once
#include <sys/types.h>

namespace viceroy::rdma {
/// Under Yama, lets `ancestor` and its descendants copy to and from this process's memory.
void admit_descendants_of(pid_t ancestor);
}  // namespace viceroy::rdma
