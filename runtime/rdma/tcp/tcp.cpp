// The bytes travel in the channel itself. While one frame is in the kernel's buffers the sender
// encrypts the next and the receiver decrypts the last, so the three steps overlap.
#include <algorithm>
#include <cstring>

#include "rdma/backend.hpp"
#include "rdma/cuda/staging.hpp"

namespace viceroy::rdma {
namespace {
class Stream : public Session {
 public:
  explicit Stream(bool owner) : owner_(owner) {}

  void copy(Channel& channel, std::span<const Piece> pieces) override {
    if (owner_)
      channel.signal();
    else
      channel.await_signal();
    for (const auto& [memory, write] : pieces) {
      if (write == owner_)
        cuda::fill(memory, [&](std::uint64_t, std::span<char> part) { receive(channel, part); });
      else
        cuda::drain(memory, [&](std::uint64_t, std::span<char> part) { send(channel, part); });
    }
    if (std::ranges::none_of(pieces, &Piece::write)) return;
    if (owner_)
      channel.signal();
    else
      channel.await_signal();
  }

 private:
  // Both ends cut a piece alike, whichever of them stages it.
  static_assert(cuda::kStagedPart % Channel::kLargestFrame == 0);

  static void send(Channel& channel, std::span<char> bytes) {
    for (std::size_t done = 0; done < bytes.size(); done += Channel::kLargestFrame) {
      mind_deadline(channel);
      channel.send_bytes({&bytes[done], std::min(Channel::kLargestFrame, bytes.size() - done)});
    }
  }

  void receive(Channel& channel, std::span<char> bytes) const {
    for (std::size_t done = 0; done < bytes.size(); done += Channel::kLargestFrame) {
      mind_deadline(channel);
      const auto part = bytes.subspan(done, std::min(Channel::kLargestFrame, bytes.size() - done));
      if (!owner_) {
        channel.receive_into(part);
        continue;
      }
      // The owner may be using its memory, so only what has been authenticated goes there.
      const std::string_view frame = channel.receive_bytes();
      if (frame.size() != part.size()) throw Error(Cause::failed, "a frame has the wrong size");
      std::memcpy(part.data(), frame.data(), frame.size());
    }
  }

  static void mind_deadline(const Channel& channel) {
    if (Clock::now() >= channel.deadline()) channel.check();
  }

  bool owner_;
};

class Tcp : public Backend {
 public:
  std::string_view name() const override { return "tcp"; }

  Availability probe(const std::string& /*card*/) const override {
    try {
      const Socket listener = Socket::listen_on_tcp("127.0.0.1");
      Socket::dial("127.0.0.1", listener.port(), Clock::now() + std::chrono::seconds(5));
      return {true, "encrypted with AEGIS-256"};
    } catch (const std::exception& error) {
      return {false, std::string(error.what()) + "; allow this process to open TCP sockets"};
    }
  }

  // The handshake was the probe.
  std::unique_ptr<Session> connect(Channel& channel, Placement /*placement*/,
                                   const std::string& /*card*/) const override {
    channel.await_signal();
    return std::make_unique<Stream>(false);
  }
  std::unique_ptr<Session> accept(Channel& channel, Placement /*placement*/,
                                  const std::string& /*card*/) const override {
    channel.signal();
    return std::make_unique<Stream>(true);
  }
};
}  // namespace

const Backend& tcp_backend() {
  static const auto* const backend = new Tcp;
  return *backend;
}
}  // namespace viceroy::rdma
