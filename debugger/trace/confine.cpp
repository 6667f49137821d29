#include "trace/confine.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cstdint>

#include "os/error.hpp"
#include "os/fd.hpp"

namespace viceroy::trace {
namespace {
// The kernel's interface, spelled out because the build's system headers predate it.
constexpr long create_ruleset = 444;
constexpr long add_rule = 445;
constexpr long restrict_self = 446;
constexpr unsigned ask_version = 1;
constexpr int path_beneath = 1;
constexpr std::uint64_t write_file = 1 << 1;
constexpr std::uint64_t remove_and_make = 0x1ff << 4;
constexpr std::uint64_t refer = 1 << 13;       // From version 2.
constexpr std::uint64_t truncate = 1 << 14;    // From version 3.
constexpr std::uint64_t connect_tcp = 1 << 1;  // From version 4.

struct Ruleset {
  std::uint64_t files;
  std::uint64_t network;
};

struct [[gnu::packed]] PathRule {
  std::uint64_t allowed;
  std::int32_t directory;
};
}  // namespace

bool confine_thread(std::span<const std::filesystem::path> writable) {
  const long version = ::syscall(create_ruleset, nullptr, 0, ask_version);
  if (version < 2) return false;  // Version 1 would forbid moving files between allowed folders.
  const Ruleset handled{write_file | remove_and_make | refer | (version >= 3 ? truncate : 0),
                        version >= 4 ? connect_tcp : 0};
  const char* doing = "cannot confine the replay";
  const os::Fd rules(
      static_cast<int>(os::check(::syscall(create_ruleset, &handled, sizeof handled, 0), doing)));
  for (const auto& path : writable) {
    const os::Fd directory = os::Fd::open(path, O_PATH);
    const PathRule rule{handled.files, directory.get()};
    os::check(::syscall(add_rule, rules.get(), path_beneath, &rule, 0), doing);
  }
  os::check(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), doing);
  os::check(::syscall(restrict_self, rules.get(), 0), doing);
  return true;
}
}  // namespace viceroy::trace
