#include "host/host_folder.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "os/socket.hpp"

namespace viceroy::host {
using namespace std::chrono_literals;

HostFolder::HostFolder(os::EventLoop& loop, os::OwnFolder& owned, std::filesystem::path path,
                       std::function<void(os::Fd)> on_guest)
    : loop_(loop),
      owned_(owned),
      path_(std::move(path)),
      on_guest_(std::move(on_guest)),
      copies_{{owned.path() / "command", {}}, {path_ / "mirrors.json", {}}} {
  make();
  maintain();
}

void HostFolder::make() {
  owned_.restore();
  std::filesystem::create_directories(path_);
  for (const auto& [path, text] : copies_)
    if (text) os::Fd::open(path, O_WRONLY | O_CREAT | O_TRUNC).write_all(*text);
  os::Fd listener = os::listen_at(path_ / "socket");
  watch_.reset();
  listener_ = std::move(listener);
  watch_.emplace(loop_, listener_.get(), [this] {
    if (os::Fd guest{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)})
      on_guest_(std::move(guest));
  });
}

void HostFolder::maintain() {
  for (auto& [path, text] : copies_)
    if (const os::Fd file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)}) text = file.read_all();
  if (os::Clock::now() < touched_ + 10min) return;
  touched_ = os::Clock::now();
  owned_.touch();
}

bool HostFolder::restore() {
  if (::access((path_ / "socket").c_str(), F_OK) == 0) return false;
  make();
  return true;
}
}  // namespace viceroy::host
