#include "os/socket.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <vector>

#include "os/error.hpp"

namespace viceroy::os {
namespace {
Fd open_socket(const std::filesystem::path& path, decltype(::bind) attach, const char* doing) {
  const Fd folder = Fd::open(path.parent_path(), O_PATH | O_DIRECTORY);
  sockaddr_un address{.sun_family = AF_UNIX};
  short_path(folder, path.filename()).copy(address.sun_path, sizeof address.sun_path - 1);
  Fd socket(check(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"));
  const std::string failure = doing + path.string();
  check(attach(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof address), failure);
  return socket;
}
}  // namespace

std::pair<Fd, Fd> make_socket_pair(int type) {
  std::array<int, 2> ends{};
  check(::socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()), "cannot create a socket");
  return {Fd(ends[0]), Fd(ends[1])};
}

Fd listen_at(const std::filesystem::path& path) {
  Fd socket = open_socket(path, ::bind, "cannot listen at ");
  check(::listen(socket.get(), SOMAXCONN), "listen");
  return socket;
}

Fd connect_to(const std::filesystem::path& path) {
  return open_socket(
      path,
      [](int fd, const sockaddr* address, socklen_t size) noexcept {
        return ::connect(fd, address, size);
      },
      "cannot connect to ");
}

std::string short_path(const Fd& folder, const std::string& name) {
  return "/proc/self/fd/" + std::to_string(folder.get()) + "/" + name;
}

ssize_t send_with_fds(const Fd& socket, std::span<iovec> pieces, std::span<const int> fds,
                      bool block) {
  msghdr message{.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
  std::vector<char> control;
  if (!fds.empty()) {
    control.resize(CMSG_SPACE(fds.size_bytes()));
    message.msg_control = control.data();
    message.msg_controllen = control.size();
    auto* rights = reinterpret_cast<cmsghdr*>(control.data());
    rights->cmsg_len = CMSG_LEN(fds.size_bytes());
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), fds.data(), fds.size_bytes());
  }
  const int flags = MSG_NOSIGNAL | (block ? 0 : MSG_DONTWAIT);
  return TEMP_FAILURE_RETRY(::sendmsg(socket.get(), &message, flags));
}

ssize_t receive_with_fd(const Fd& socket, std::span<char> buffer, std::deque<Fd>& fds) {
  iovec piece{buffer.data(), buffer.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{.msg_iov = &piece,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = CMSG_LEN(sizeof(int))};
  const ssize_t count =
      TEMP_FAILURE_RETRY(::recvmsg(socket.get(), &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC));
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&message); count > 0 && rights != nullptr) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    fds.emplace_back(fd);
  }
  return count;
}
}  // namespace viceroy::os
