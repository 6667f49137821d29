#pragma once
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "os/event_loop.hpp"
#include "os/own_folder.hpp"

namespace viceroy::host {
/// An agent's folder, with the socket for guests and a folder for each proc. It usually lies in
/// /tmp, so it must outlast cleaners.
class HostFolder {
 public:
  /// `path` lies in `owned`. `on_guest` takes each connection to the socket.
  HostFolder(os::EventLoop& loop, os::OwnFolder& owned, std::filesystem::path path,
             std::function<void(os::Fd)> on_guest);

  const std::filesystem::path& path() const { return path_; }
  /// Call it every second.
  void maintain();
  /// Makes it again if it has been removed, and returns whether it did. Throws if it cannot.
  bool restore();

 private:
  void make();

  os::EventLoop& loop_;
  os::OwnFolder& owned_;
  const std::filesystem::path path_;
  const std::function<void(os::Fd)> on_guest_;
  /// Small files that Python leaves for other processes, with what they held when last seen.
  std::map<std::filesystem::path, std::optional<std::string>> copies_;
  os::Clock::time_point touched_ = os::Clock::now();
  os::Fd listener_;
  std::optional<os::EventLoop::Watch> watch_;
};
}  // namespace viceroy::host
