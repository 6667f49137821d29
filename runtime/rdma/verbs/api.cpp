#include "rdma/verbs/api.hpp"

#include <sys/resource.h>

#include <format>

namespace viceroy::rdma::verbs {
const Api& api() {
  static const Api started = [] {
    const Api loaded;
    // On older kernels a fork would leave the card with the child's copy of a registered page.
    if (loaded.fork_status == nullptr || loaded.fork_status() == IBV_FORK_DISABLED)
      loaded.fork_init();
    return loaded;
  }();
  return started;
}

std::string explain(const std::string& doing, int code) {
  rlimit locked{};
  ::getrlimit(RLIMIT_MEMLOCK, &locked);
  if ((code != ENOMEM && code != EPERM) || locked.rlim_cur == RLIM_INFINITY)
    return std::format("cannot {}: {}", doing, describe_errno(code));
  return std::format(
      "cannot {}: the locked-memory limit of {} KiB is too low; raise it with `ulimit -l "
      "unlimited`, or `--ulimit memlock=-1` for a container",
      doing, locked.rlim_cur >> 10);
}
}  // namespace viceroy::rdma::verbs
