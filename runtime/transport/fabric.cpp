#include "transport/fabric.hpp"

#include <iostream>
#include <iterator>
#include <map>
#include <zmq_addon.hpp>

#include "wire/codec.hpp"

namespace viceroy::transport {
struct Fabric::Sockets {
  zmq::socket_t open(zmq::socket_type type) {
    zmq::socket_t socket(context, type);
    socket.set(zmq::sockopt::linger, 0);
    socket.set(zmq::sockopt::sndhwm, 0);
    return socket;
  }

  zmq::context_t context;
  zmq::socket_t incoming = open(zmq::socket_type::pull);
  std::map<std::string, zmq::socket_t> outgoing;
};

Fabric::Fabric(const std::string& endpoint) : sockets_(std::make_unique<Sockets>()) {
  sockets_->incoming.bind(endpoint);
  // ZeroMQ's descriptor signals only changes since the socket was last asked.
  static_cast<void>(sockets_->incoming.get(zmq::sockopt::events));
}

Fabric::~Fabric() = default;

int Fabric::fd() const { return sockets_->incoming.get(zmq::sockopt::fd); }

void Fabric::send(const std::string& endpoint, const wire::Message& message) {
  zmq::socket_t& socket = sockets_->outgoing[endpoint];
  if (!socket) {
    socket = sockets_->open(zmq::socket_type::push);
    socket.connect(endpoint);
  }
  std::string envelope;
  wire::encode(message, envelope);
  // The frame borrows the block, and keeps a copy of the body until it has been sent.
  const auto block = message.body.block();
  zmq::message_t frame;
  if (!block.empty())
    frame.rebuild(
        block.data(), block.size(),
        [](void*, void* body) { delete static_cast<wire::Body*>(body); },
        new wire::Body(message.body));
  socket.send(zmq::buffer(envelope), zmq::send_flags::sndmore);
  socket.send(frame, zmq::send_flags::none);
}

void Fabric::forget(const std::string& endpoint) { sockets_->outgoing.erase(endpoint); }

void Fabric::receive(std::vector<wire::Message>& messages) {
  std::vector<zmq::message_t> frames;
  while (zmq::recv_multipart(sockets_->incoming, std::back_inserter(frames),
                             zmq::recv_flags::dontwait)) {
    try {
      if (frames.size() != 2) throw wire::Malformed("a message does not have two frames");
      auto [message, sizes] = wire::decode(frames[0].to_string_view());
      message.body = {std::move(sizes), frames[1].to_string_view()};
      messages.push_back(std::move(message));
    } catch (const wire::Malformed& error) {
      std::cerr << "viceroy-agent: ignored a peer: " << error.what() << '\n';
    }
    frames.clear();
  }
}
}  // namespace viceroy::transport
