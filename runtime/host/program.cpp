#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "host/agent.hpp"

namespace viceroy::host {
namespace {
/// Each proc takes three descriptors, and the usual soft limit is 1,024.
void allow_many_files() {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::min<rlim_t>(limit.rlim_max, 1 << 20);
  ::setrlimit(RLIMIT_NOFILE, &limit);
}
}  // namespace

int run_agent(const std::vector<std::string>& arguments) {
  if (arguments.size() != 2) {
    std::cerr << "viceroy-agent is started by Viceroy, not by hand\n";
    return 2;
  }
  const std::filesystem::path directory = arguments[0];
  const auto host = static_cast<wire::HostId>(std::stoul(arguments[1]));
  ::signal(SIGPIPE, SIG_IGN);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  if (host != 0) os::die_with(::getppid(), SIGHUP);
  allow_many_files();

  int status = 0;
  try {
    Agent(directory, host, os::Fd(host == 0 ? ::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 3) : -1))
        .run();
  } catch (const std::exception& error) {
    std::cerr << "viceroy-agent: " << error.what() << '\n';
    status = 1;
  }
  os::kill_descendants();
  std::error_code ignored;
  if (host == 0) std::filesystem::remove_all(directory, ignored);
  return status;
}
}  // namespace viceroy::host
