#include "os/descendants.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cctype>
#include <csignal>
#include <fstream>
#include <random>
#include <set>

#include "os/error.hpp"
#include "os/process.hpp"

namespace viceroy::os {
namespace {
// No limit that a person would set lies between these.
constexpr rlim_t least_mark = rlim_t{1} << 61;
constexpr rlim_t greatest_mark = rlim_t{1} << 62;
// Not the agent's, so that killing agents by name spares it.
constexpr const char* watchdog_name = "viceroy-watchdog";

std::vector<pid_t> all_processes() {
  std::vector<pid_t> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc"))
    if (const std::string name = entry.path().filename(); std::isdigit(name[0]) != 0)
      found.push_back(std::stoi(name));
  return found;
}

std::vector<pid_t> children() {
  std::vector<pid_t> found = all_processes();
  std::erase_if(found, [](pid_t pid) {
    // "pid (name) state parent ...", where the name may hold anything.
    std::string stat;
    std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), stat, '\0');
    const auto name_end = stat.rfind(") ");
    return name_end == std::string::npos || std::stoi(stat.substr(name_end + 3)) != ::getpid();
  });
  return found;
}

rlim_t mark_of(pid_t pid) {
  rlimit limit{};
  return ::prlimit(pid, RLIMIT_LOCKS, nullptr, &limit) == 0 ? limit.rlim_cur : 0;
}
}  // namespace

void kill_descendants() {
  for (auto left = children(); !left.empty(); left = children()) {
    for (const pid_t child : left) kill_group(child);
    for (const pid_t child : left) ::waitpid(child, nullptr, __WALL);
  }
}

Watchdog::Watchdog() {
  std::random_device random;
  rlimit limit{};
  check(::getrlimit(RLIMIT_LOCKS, &limit), "getrlimit");
  limit.rlim_cur = std::uniform_int_distribution(least_mark, greatest_mark)(random);
  check(::setrlimit(RLIMIT_LOCKS, &limit), "`ulimit -Hx` is not unlimited");
  auto [theirs, mine] = make_pipe();
  const Fd null = Fd::open("/dev/null", O_WRONLY);
  pid_ = spawn({"/proc/self/exe", {watchdog_name, argument}, environment()},
               {theirs.get(), null.get(), null.get()});
  pipe_ = std::move(mine);
}

Watchdog::~Watchdog() {
  // Unless something else has ended it, and its pid has been given back.
  if (::waitpid(pid_, nullptr, WNOHANG) != 0) return;
  ::kill(pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

void Watchdog::run() {
  ::prctl(PR_SET_NAME, watchdog_name);
  // A scheduler sends these to every process, some time before its SIGKILL.
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2}) ::signal(signal, SIG_IGN);
  const rlim_t mark = mark_of(::getpid());
  if (mark < least_mark || mark > greatest_mark || ::getsid(0) != ::getpid())
    throw std::invalid_argument("only an agent starts its watchdog");
  Fd(STDIN_FILENO).read_all();
  std::set<pid_t> killed{::getpid()};
  for (std::size_t before = 0; std::exchange(before, killed.size()) < killed.size();)
    for (const pid_t pid : all_processes())
      if (mark_of(pid) == mark && killed.insert(pid).second) ::kill(pid, SIGKILL);
}
}  // namespace viceroy::os
