#pragma once
#include <deque>
#include <string>
#include <vector>

#include "os/fd.hpp"
#include "wire/message.hpp"

namespace viceroy::transport {
/// Messages between a process and its host's agent, over a Unix stream socket.
///
/// Each is a u32 length, the envelope and an inline block. A larger block goes as a descriptor. One
/// thread at a time may read, and one may write.
class LocalLink {
 public:
  explicit LocalLink(os::Fd socket) : socket_(std::move(socket)) {}
  int fd() const { return socket_.get(); }

  /// Adds to what `flush` will write.
  void queue(const wire::Message& message);
  /// Returns whether nothing is left to write. What a closed peer cannot take is discarded.
  bool flush(bool block);

  /// Appends the messages that have arrived, without waiting, and returns false once the peer has
  /// closed. Unless `all`, it reads just once, so that one peer cannot starve the others.
  bool receive(std::vector<wire::Message>& messages, bool all);

 private:
  /// Bytes for one `sendmsg`, and the body whose file goes with them.
  struct Chunk {
    std::string bytes;
    std::size_t sent = 0;
    wire::Body attached;
  };

  std::string_view parse(std::string_view bytes, std::vector<wire::Message>& messages);

  os::Fd socket_;
  std::deque<Chunk> outgoing_;
  std::string unparsed_;
  std::deque<os::Fd> files_;
};
}  // namespace viceroy::transport
