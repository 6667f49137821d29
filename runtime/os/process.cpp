#include "os/process.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>

#include "os/error.hpp"
#include "os/fd.hpp"

namespace viceroy::os {
namespace {
std::vector<char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const auto& string : strings) pointers.push_back(const_cast<char*>(string.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}
}  // namespace

pid_t spawn(const Command& command, const std::vector<int>& fds) {
  const int count = static_cast<int>(fds.size());
  std::vector<Fd> copies;  // Above the numbers they will take, so that none overwrites another.
  copies.reserve(fds.size());
  for (const int fd : fds) copies.emplace_back(check(::fcntl(fd, F_DUPFD_CLOEXEC, count), "dup"));
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  for (int fd = 0; fd < count; ++fd)
    ::posix_spawn_file_actions_adddup2(&actions, copies[fd].get(), fd);

  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  sigset_t signals;
  ::sigemptyset(&signals);
  ::posix_spawnattr_setsigmask(&attributes, &signals);
  ::sigfillset(&signals);
  ::posix_spawnattr_setsigdefault(&attributes, &signals);
  ::posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
  pid_t pid = 0;
  const int error = ::posix_spawnp(&pid, command.program.c_str(), &actions, &attributes,
                                   pointers_to(command.arguments).data(),
                                   pointers_to(command.environment).data());
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0)
    throw std::system_error(error, std::generic_category(), "cannot run " + command.program);
  return pid;
}

void kill_group(pid_t leader) {
  if (leader <= 1) return;
  ::kill(leader, SIGKILL);
  ::kill(-leader, SIGKILL);
}

void die_with(pid_t parent, int signal) {
  check(::prctl(PR_SET_PDEATHSIG, signal), "prctl");
  if (::getppid() != parent) ::kill(::getpid(), signal);
}

std::vector<std::string> environment() {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) entries.emplace_back(*entry);
  return entries;
}

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string describe_signal(int signal) {
  static constexpr std::array names{"",    "HUP",  "INT",  "QUIT", "ILL",  "TRAP", "ABRT", "BUS",
                                    "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE", "ALRM", "TERM"};
  const bool named = signal > 0 && static_cast<std::size_t>(signal) < names.size();
  return (named ? std::string("SIG") + names[signal] : "signal " + std::to_string(signal)) + " (" +
         ::strsignal(signal) + ")";
}
}  // namespace viceroy::os
