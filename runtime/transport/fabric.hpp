#pragma once
#include <memory>
#include <string>
#include <vector>

#include "wire/message.hpp"

namespace viceroy::transport {
/// Messages between agents, over ZeroMQ: a frame for the envelope and one for the block.
///
/// An agent listens on one socket, and connects to another agent when it first sends to it. Those
/// from one agent to another arrive in order. Sending never blocks or drops: it is the procs that
/// bound what is in flight. For one thread.
class Fabric {
 public:
  explicit Fabric(const std::string& endpoint);
  Fabric(const Fabric&) = delete;
  ~Fabric();

  /// Becomes readable when `receive` should be called.
  int fd() const;
  void send(const std::string& endpoint, const wire::Message& message);
  /// Closes the connection to an agent that is gone, and discards what waits for it.
  void forget(const std::string& endpoint);
  /// Appends all that has arrived.
  void receive(std::vector<wire::Message>& messages);

 private:
  struct Sockets;
  std::unique_ptr<Sockets> sockets_;
};
}  // namespace viceroy::transport
