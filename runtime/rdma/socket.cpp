#include "rdma/socket.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstddef>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "os/error.hpp"
#include "rdma/error.hpp"

namespace viceroy::rdma {
namespace {
using namespace std::chrono_literals;

struct OpenSockets {
  std::mutex mutex;
  std::set<int> fds;
};

OpenSockets& open_sockets() {
  static OpenSockets* const all = [] {
    ::pthread_atfork([] { open_sockets().mutex.lock(); }, [] { open_sockets().mutex.unlock(); },
                     [] {
                       for (const int fd : std::exchange(open_sockets().fds, {})) ::close(fd);
                       open_sockets().mutex.unlock();
                     });
    return new OpenSockets;
  }();
  return *all;
}

struct LocalAddress {
  explicit LocalAddress(const std::string& name)
      : size(offsetof(sockaddr_un, sun_path) + 1 +
             name.copy(address.sun_path + 1, sizeof address.sun_path - 1)) {}
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX};
  socklen_t size;
};

using Addresses = std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>;

/// Null if the name is unknown.
Addresses resolve(const std::string& host, std::uint16_t port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int failure = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  return {failure == 0 ? found : nullptr, ::freeaddrinfo};
}

int get_option(const os::Fd& fd, int name) {
  int value = 0;
  socklen_t size = sizeof value;
  ::getsockopt(fd.get(), SOL_SOCKET, name, &value, &size);
  return value;
}

void set_option(const os::Fd& fd, int level, int name, int value) {
  ::setsockopt(fd.get(), level, name, &value, sizeof value);
}

[[noreturn]] void throw_gone(int code) {
  throw Error(Cause::gone, code == 0 ? "the connection closed" : describe_errno(code));
}
}  // namespace

Socket::Socket(int fd) : fd_(fd) {}

template <typename Make>
Socket Socket::tracked(Make make) {
  OpenSockets& all = open_sockets();
  const std::lock_guard lock(all.mutex);
  const int fd = make();
  if (fd >= 0) all.fds.insert(fd);
  return Socket(fd);
}

Socket::~Socket() {
  if (!fd_) return;
  OpenSockets& all = open_sockets();
  const std::lock_guard lock(all.mutex);
  all.fds.erase(fd_.get());
  fd_.reset();
}

Socket Socket::open(int family) {
  return tracked([&] {
    const int fd = ::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    return errno == EAFNOSUPPORT ? fd : os::check(fd, "cannot open a socket");
  });
}

Socket Socket::listen_locally(const std::string& name) {
  Socket socket = open(AF_UNIX);
  const LocalAddress address(name);
  os::check(::bind(socket.fd_.get(), address.get(), address.size), "cannot listen for transfers");
  os::check(::listen(socket.fd_.get(), SOMAXCONN), "cannot listen for transfers");
  return socket;
}

std::optional<Socket> Socket::dial_locally(const std::string& name, Deadline deadline) {
  Socket socket = open(AF_UNIX);
  const LocalAddress address(name);
  while (::connect(socket.fd_.get(), address.get(), address.size) != 0) {
    if (errno != EAGAIN) return std::nullopt;
    if (Clock::now() >= deadline) throw Error(Cause::timed_out, "it accepts no connections");
    std::this_thread::sleep_for(10ms);  // Its backlog is full, which cannot be polled for.
  }
  return socket;
}

Socket Socket::listen_on_tcp(const std::string& host) {
  int failure = 0;
  const char* everywhere = host.find(':') == std::string::npos ? "0.0.0.0" : "::";
  for (const char* candidate : {host.c_str(), everywhere}) {
    const Addresses addresses = resolve(candidate, 0);
    for (const addrinfo* each = addresses.get(); each != nullptr; each = each->ai_next) {
      Socket socket = open(each->ai_family);
      const int fd = socket.fd_.get();
      if (::bind(fd, each->ai_addr, each->ai_addrlen) == 0 && ::listen(fd, SOMAXCONN) == 0)
        return socket;
      failure = errno;
    }
    if (addresses && failure != EADDRNOTAVAIL) break;
  }
  throw Error(Cause::failed, "cannot listen on " + host + ": " + describe_errno(failure));
}

Socket Socket::dial(const std::string& host, std::uint16_t port, Deadline deadline) {
  const Addresses addresses = resolve(host, port);
  if (!addresses) throw Error(Cause::failed, "the name of its host, " + host + ", is unknown here");
  int failure = 0;
  for (const addrinfo* each = addresses.get(); each != nullptr; each = each->ai_next) {
    Socket socket = open(each->ai_family);
    failure = ::connect(socket.fd_.get(), each->ai_addr, each->ai_addrlen) == 0 ? 0 : errno;
    if (failure == EINPROGRESS) {
      socket.wait(POLLOUT, deadline);
      failure = get_option(socket.fd_, SO_ERROR);
    }
    if (failure != 0) continue;
    socket.tune();
    return socket;
  }
  throw Error(Cause::gone,
              "port " + std::to_string(port) + " of " + host + ": " + describe_errno(failure));
}

std::optional<Socket> Socket::accept() const {
  while (true) {
    wait(POLLIN, kNever);
    if (hung_up()) return std::nullopt;
    Socket socket = tracked(
        [&] { return ::accept4(fd_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
    if (socket.fd_) {
      socket.tune();
      // Keep-alives are not sent while data is waiting to be acknowledged.
      set_option(socket.fd_, IPPROTO_TCP, TCP_USER_TIMEOUT, 50'000);
      return socket;
    }
    std::this_thread::sleep_for(10ms);  // Out of descriptors, perhaps: the peer stays queued.
  }
}

void Socket::tune() const {
  if (is_local()) return;
  set_option(fd_, IPPROTO_TCP, TCP_NODELAY, 1);
  // So that a host which vanishes gives up its leases within a minute.
  set_option(fd_, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(fd_, IPPROTO_TCP, TCP_KEEPIDLE, 20);
  set_option(fd_, IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set_option(fd_, IPPROTO_TCP, TCP_KEEPCNT, 6);
}

std::uint16_t Socket::port() const {
  sockaddr_in6 address{};  // The port lies at the same place for IPv4.
  socklen_t size = sizeof address;
  os::check(::getsockname(fd_.get(), reinterpret_cast<sockaddr*>(&address), &size), "getsockname");
  return ntohs(address.sin6_port);
}

bool Socket::is_local() const { return get_option(fd_, SO_DOMAIN) == AF_UNIX; }

pid_t Socket::peer_pid() const {
  ucred peer{};
  socklen_t size = sizeof peer;
  ::getsockopt(fd_.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer.pid;
}

void Socket::wait(short events, Deadline deadline) const {
  pollfd watched{.fd = fd_.get(), .events = events};
  while (::poll(&watched, 1, os::milliseconds_until(deadline)) <= 0)
    if (Clock::now() >= deadline) throw Error(Cause::timed_out, "it did not answer");
}

void Socket::send(std::string_view bytes, Deadline deadline) const {
  while (!bytes.empty()) {
    const ssize_t count = ::send(fd_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count >= 0)
      bytes.remove_prefix(static_cast<std::size_t>(count));
    else if (errno == EAGAIN)
      wait(POLLOUT, deadline);
    else if (errno != EINTR)
      throw_gone(errno);
  }
}

void Socket::receive(std::span<char> bytes, Deadline deadline) const {
  while (!bytes.empty()) {
    const ssize_t count = ::recv(fd_.get(), bytes.data(), bytes.size(), 0);
    if (count > 0)
      bytes = bytes.subspan(static_cast<std::size_t>(count));
    else if (count == 0)
      throw_gone(0);
    else if (errno == EAGAIN)
      wait(POLLIN, deadline);
    else if (errno != EINTR)
      throw_gone(errno);
  }
}

bool Socket::hung_up() const {
  pollfd watched{.fd = fd_.get(), .events = POLLRDHUP};
  return ::poll(&watched, 1, 0) > 0;
}

void Socket::shut_down() const { ::shutdown(fd_.get(), SHUT_RDWR); }
}  // namespace viceroy::rdma
