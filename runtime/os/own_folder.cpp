#include "os/own_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <cstdlib>

#include "os/error.hpp"

namespace viceroy::os {
namespace fs = std::filesystem;

OwnFolder::OwnFolder(const fs::path& base, const std::string& prefix) {
  // Held so that nobody takes a folder for abandoned between its making and its locking.
  const Fd turn = Fd::open(base, O_RDONLY);
  check(::flock(turn.get(), LOCK_EX), "cannot lock " + base.string());
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(base)) {
    if (!entry.path().filename().string().starts_with(prefix)) continue;
    const Fd other(::open(entry.path().c_str(), O_RDONLY | O_CLOEXEC));
    if (other && ::flock(other.get(), LOCK_EX | LOCK_NB) == 0) fs::remove_all(entry, ignored);
  }
  std::string pattern = base / (prefix + "XXXXXX");
  check(::mkdtemp(pattern.data()) == nullptr ? -1 : 0, "cannot make a folder in " + base.string());
  path_ = pattern;
  lock_ = Fd::open(path_, O_RDONLY);
  check(::flock(lock_.get(), LOCK_EX), "cannot lock " + pattern);
}

OwnFolder::~OwnFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}
}  // namespace viceroy::os
