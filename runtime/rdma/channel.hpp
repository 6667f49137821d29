#pragma once
#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "rdma/error.hpp"
#include "rdma/socket.hpp"

namespace viceroy::rdma {
using Secret = std::array<unsigned char, 32>;

void fill_randomly(std::span<unsigned char> bytes);

/// Records go on the wire as they lie in memory, so they must have no padding.
template <typename T>
concept Record = std::has_unique_object_representations_v<T>;

/// Frames between two holders of a secret, encrypted and authenticated with AEGIS-256. The keys
/// come from the secret and an X25519 exchange, so a recorded stream is of no use, even with the
/// secret. For one thread. After any exception it is good only for `report`.
class Channel {
 public:
  enum class Role : std::uint8_t { client, server };
  static constexpr std::size_t kLargestFrame = 256 << 10;

  /// Shakes hands. Throws `Cause::gone` if the peer lacks the secret.
  Channel(const Socket& socket, Role role, const Secret& secret, Deadline deadline);

  const Socket& socket() const { return socket_; }
  Deadline deadline() const { return deadline_; }
  void set_deadline(Deadline deadline) { deadline_ = deadline; }
  /// Between the steps of long work: throws if time is up, or the peer has hung up.
  void check() const;

  void send_bytes(std::string_view bytes);
  /// Valid until the next call. Throws what the peer has reported, as the other receivers do.
  std::string_view receive_bytes();
  /// A frame of just that size, without a further copy. A forged one leaves zeros.
  void receive_into(std::span<char> bytes);
  /// Tells the peer why this end gives up, if it still listens.
  void report(const Error& error) noexcept;
  /// Frees the room for frames, which an idle connection should not hold.
  void rest();

  template <Record T>
  void send_all(const std::vector<T>& records) {
    send_bytes({reinterpret_cast<const char*>(records.data()), records.size() * sizeof(T)});
  }
  template <Record T>
  void send(const T& record) {
    send_bytes({reinterpret_cast<const char*>(&record), sizeof record});
  }
  template <Record T>
  std::vector<T> receive_all(std::size_t count) {
    std::vector<T> records(count);
    receive_into({reinterpret_cast<char*>(records.data()), count * sizeof(T)});
    return records;
  }
  template <Record T>
  T receive() {
    return receive_all<T>(1).front();
  }
  /// An empty frame: "go on", or "done".
  void signal() { send_bytes({}); }
  void await_signal() { receive_into({}); }

 private:
  struct Direction {
    Secret key{};
    std::uint64_t frames = 0;
    std::array<unsigned char, 32> next_nonce();
  };

  void send_frame(std::string_view bytes, std::uint32_t flags);
  std::size_t fetch_frame();
  void decrypt(std::uint32_t header, char* into);
  char* room(std::size_t size);

  const Socket& socket_;
  Deadline deadline_;
  Direction out_;
  Direction in_;
  std::unique_ptr<char[]> room_;
  std::size_t room_size_ = 0;
};
}  // namespace viceroy::rdma
