#pragma once
#include <sys/types.h>
#include <sys/uio.h>

#include <deque>
#include <filesystem>
#include <span>
#include <utility>

#include "os/fd.hpp"

namespace viceroy::os {
/// Two connected Unix sockets of `type`, such as SOCK_STREAM.
std::pair<Fd, Fd> make_socket_pair(int type);

/// Unix stream sockets, at a path of any length.
Fd listen_at(const std::filesystem::path& path);
Fd connect_to(const std::filesystem::path& path);

/// A short name for a file in an open folder. Socket addresses hold only 107 bytes.
std::string short_path(const Fd& folder, const std::string& name);

/// `sendmsg` without SIGPIPE, passing `fds` with the first byte. Returns -1 and sets errno.
ssize_t send_with_fds(const Fd& socket, std::span<iovec> pieces, std::span<const int> fds,
                      bool block);
/// `recvmsg` that never blocks, and appends the descriptor that came along, if any.
ssize_t receive_with_fd(const Fd& socket, std::span<char> buffer, std::deque<Fd>& fds);
}  // namespace viceroy::os
