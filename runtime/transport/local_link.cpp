#include "transport/local_link.hpp"

#include <array>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <thread>

#include "os/socket.hpp"
#include "wire/codec.hpp"

namespace viceroy::transport {
namespace {
constexpr std::size_t chunk_size = 64 << 10;
using Length = std::uint32_t;
}  // namespace

void LocalLink::queue(const wire::Message& message) {
  thread_local std::string envelope;
  envelope.clear();
  wire::encode(message, envelope);

  const wire::Body& body = message.body;
  if (outgoing_.empty() || !body.is_inline() || outgoing_.back().bytes.size() >= chunk_size)
    outgoing_.emplace_back();
  Chunk& chunk = outgoing_.back();
  const auto length = static_cast<Length>(envelope.size());
  chunk.bytes.reserve(sizeof length + length + (body.is_inline() ? body.size() : 0));
  chunk.bytes.append(reinterpret_cast<const char*>(&length), sizeof length).append(envelope);
  if (body.is_inline())
    chunk.bytes.append(body.block().data(), body.size());
  else
    chunk.attached = body;
}

bool LocalLink::flush(bool block) {
  while (!outgoing_.empty()) {
    Chunk& chunk = outgoing_.front();
    iovec piece{chunk.bytes.data() + chunk.sent, chunk.bytes.size() - chunk.sent};
    const int file = chunk.attached.is_inline() ? -1 : chunk.attached.file().get();
    const ssize_t count =
        os::send_with_fds(socket_, {&piece, 1}, {&file, file < 0 ? 0U : 1U}, block);
    if (count >= 0) {
      chunk.attached = {};
      chunk.sent += count;
      if (chunk.sent == chunk.bytes.size()) outgoing_.pop_front();
    } else if (errno == EPIPE || errno == ECONNRESET) {
      outgoing_.clear();
    } else {
      // Other than a full socket, this is a shortage that no event ends: the user has too many
      // descriptors in flight, or the kernel too little memory.
      if (errno != EAGAIN) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      if (!block) return false;
    }
  }
  return true;
}

bool LocalLink::receive(std::vector<wire::Message>& messages, bool all) {
  std::array<char, chunk_size> buffer;
  while (true) {
    const std::size_t files = files_.size();
    const ssize_t count = os::receive_with_fd(socket_, buffer, files_);
    if (count <= 0) return count < 0 && errno == EAGAIN;
    // A read stops short only at a descriptor, or when the socket is empty.
    const bool more = static_cast<std::size_t>(count) == buffer.size() || files_.size() > files;
    const std::string_view bytes(buffer.data(), count);
    if (unparsed_.empty()) {
      unparsed_ = parse(bytes, messages);
    } else {
      unparsed_ += bytes;
      unparsed_.erase(0, unparsed_.size() - parse(unparsed_, messages).size());
    }
    if (!all || !more) return true;
  }
}

/// Takes whole messages from the front of `bytes`, and returns the rest.
std::string_view LocalLink::parse(std::string_view bytes, std::vector<wire::Message>& messages) {
  while (bytes.size() >= sizeof(Length)) {
    Length length = 0;
    std::memcpy(&length, bytes.data(), sizeof length);
    if (length > wire::largest_envelope) throw wire::Malformed("a message's envelope is too long");
    std::size_t end = sizeof length + length;
    if (bytes.size() < end) break;
    auto [message, sizes] = wire::decode(bytes.substr(sizeof length, length));
    if (const auto size = wire::Body::block_size(sizes); size <= wire::Body::largest_inline) {
      if (bytes.size() < end + size) break;
      message.body = {std::move(sizes), bytes.substr(end, size)};
      end += size;
    } else {
      if (files_.empty())
        throw wire::Malformed("a message's file was lost: raise the limit on open files");
      message.body = {std::move(sizes), std::move(files_.front())};
      files_.pop_front();
    }
    messages.push_back(std::move(message));
    bytes.remove_prefix(end);
  }
  return bytes;
}
}  // namespace viceroy::transport
