#pragma once
#include <string>
#include <zmq.hpp>

namespace viceroy::transport {
/// The one CurveZMQ key pair that both ends of every connection derive from the cluster key.
class Curve {
 public:
  /// `key` is 64 hexadecimal digits.
  explicit Curve(const std::string& key);

  /// Sockets that are yet to be connected, and to be bound.
  zmq::socket_t dialler(zmq::context_t& context) const;
  zmq::socket_t listener(zmq::context_t& context) const;
  /// Whether a peer's public key, as 32 bytes, is this pair's.
  bool admits(std::string_view public_key) const;

 private:
  std::string secret_;  // Both in Z85.
  std::string public_;
};

/// Receives some of the `ZMQ_EVENT_`s of `socket`. Each is two frames.
zmq::socket_t monitor(zmq::context_t& context, zmq::socket_t& socket, int events);
}  // namespace viceroy::transport
