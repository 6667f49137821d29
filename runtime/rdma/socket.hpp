#pragma once
#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "os/event_loop.hpp"
#include "os/fd.hpp"

namespace viceroy::rdma {
using os::Clock;
using Deadline = Clock::time_point;
constexpr Deadline kNever = Deadline::max();

/// A stream socket. The child of a fork does not inherit it, because peers take its closing for
/// this process's death. Failures are `Error`s: gone, or timed out.
class Socket {
 public:
  /// In Linux's abstract namespace, which leaves no file behind.
  static Socket listen_locally(const std::string& name);
  /// Empty if nobody listens under that name on this host.
  static std::optional<Socket> dial_locally(const std::string& name, Deadline deadline);
  /// On a free port of `host`. If that is not an address of this machine, as behind NAT, on all.
  static Socket listen_on_tcp(const std::string& host);
  static Socket dial(const std::string& host, std::uint16_t port, Deadline deadline);

  Socket(Socket&&) noexcept = default;
  Socket& operator=(Socket&&) = delete;
  ~Socket();

  /// Blocks. Empty once the listener has been shut down.
  std::optional<Socket> accept() const;
  std::uint16_t port() const;
  bool is_local() const;
  /// As this process sees it. Zero if the peer is on another host or in a hidden PID namespace.
  pid_t peer_pid() const;

  void send(std::string_view bytes, Deadline deadline) const;
  void receive(std::span<char> bytes, Deadline deadline) const;
  bool hung_up() const;
  /// From any thread: ends every call, now and later.
  void shut_down() const;

 private:
  explicit Socket(int fd);
  template <typename Make>
  static Socket tracked(Make make);
  static Socket open(int family);
  void tune() const;
  void wait(short events, Deadline deadline) const;

  os::Fd fd_;
};
}  // namespace viceroy::rdma
