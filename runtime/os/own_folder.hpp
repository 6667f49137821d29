#pragma once
#include <filesystem>
#include <string>

#include "os/fd.hpp"

namespace viceroy::os {
/// Owns a new 0700 folder in `base`. If this process is killed, the next to make one with the same
/// prefix removes it: a lock, unlike a pid, shows in any namespace whether its owner lives.
class OwnFolder {
 public:
  OwnFolder(const std::filesystem::path& base, const std::string& prefix);
  OwnFolder(const OwnFolder&) = delete;
  ~OwnFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  Fd lock_;
};
}  // namespace viceroy::os
