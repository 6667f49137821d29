#include "transport/fabric.hpp"

#include <algorithm>

namespace viceroy::transport {
using Way = Packet::Way;

namespace {
/// Small packets share a frame.
void pack(const Packet& packet, std::vector<std::string>& frames) {
  if (packet.legs.empty()) return;
  if (frames.empty() || frames.back().size() >= Streams::largest_piece) frames.emplace_back();
  encode(packet, frames.back());
}
}  // namespace

Fabric::Fabric(HostId self, std::vector<wire::Message>& arrivals, Hooks hooks)
    : self_(self),
      arrivals_(arrivals),
      hooks_(std::move(hooks)),
      streams_(self, [this](const Packet& packet) { start(packet); }) {}

HostId Fabric::parent_of(HostId first, HostId index) {
  return index < fan_out ? 0 : first + index / fan_out - 1;
}

void Fabric::place(HostId host, HostId parent) {
  parents_[host] = parent;
  placed_more_ = true;
}

void Fabric::remove(HostId host) {
  removed_.insert(host);
  streams_.forget(host);
}

void Fabric::send(const std::vector<HostId>& hosts, const wire::Message& message) {
  if (!hosts.empty()) streams_.send(hosts, message);
}

void Fabric::bid_farewell(const std::vector<HostId>& hosts, const std::string& why) {
  Packet packet{.kind = Packet::Kind::farewell, .origin = self_, .payload = why};
  for (const HostId host : hosts) packet.legs.push_back({host});
  start(packet);
}

/// Chooses the way for a packet of this host's.
void Fabric::start(const Packet& packet) {
  if (self_ == 0) return packet.way == Way::usual ? send_down(packet) : send_straight(packet);
  if (packet.way == Way::detour) return send_up(packet);
  Packet near = packet;
  Packet far = packet;
  const auto is_near = [&](const Leg& leg) {
    return packet.legs.size() <= fan_out && parents_.contains(leg.host);
  };
  std::erase_if(near.legs, std::not_fn(is_near));
  std::erase_if(far.legs, is_near);
  send_straight(std::move(near));
  send_up(std::move(far));
}

void Fabric::send_up(Packet packet) {
  packet.rising = true;
  pack(packet, upward_);
}

void Fabric::send_straight(Packet packet) {
  for (const Leg& leg : std::exchange(packet.legs, {})) {
    packet.legs = {leg};
    pack(packet, outward_[leg.host]);
  }
}

void Fabric::send_down(Packet packet) {
  packet.rising = false;
  std::map<HostId, std::vector<Leg>> branches;
  std::vector<Leg> unplaced;
  // Host 0's own pulses are how it learns that the tree is mended.
  const bool avoids = self_ == 0 && (packet.origin != 0 || packet.kind != Packet::Kind::pulse);
  for (const Leg& leg : packet.legs)
    if (!parents_.contains(leg.host))
      unplaced.push_back(leg);
    else
      branches[avoids && streams_.detoured(leg.host) ? leg.host : next_towards(leg.host)].push_back(
          leg);
  for (auto& [next, legs] : branches) {
    packet.legs = std::move(legs);
    pack(packet, outward_[next]);
  }
  packet.legs = std::move(unplaced);
  pack(packet, unplaced_);
}

/// The highest living host below this one, on the line from which `host` descends.
HostId Fabric::next_towards(HostId host) const {
  if (removed_.contains(host)) return host;
  HostId next = host;
  for (HostId above = parents_.at(host); above != self_ && above != 0; above = parents_.at(above))
    if (!removed_.contains(above)) next = above;
  return next;
}

void Fabric::receive(std::string_view packets, const std::string& caller) {
  while (!packets.empty()) take(take_packet(packets), caller);
}

void Fabric::take(Packet packet, const std::string& caller) {
  if (packet.rising && self_ != 0) return send_up(std::move(packet));
  if (removed_.contains(packet.origin)) {
    if (self_ == 0 && packet.kind == Packet::Kind::pulse)
      bid_farewell({packet.origin}, "its controller had given it up");
    return;
  }
  if (packet.origin == 0) uplink_ = caller;
  std::optional<Leg> mine;
  std::erase_if(packet.legs, [&](const Leg& leg) {
    const bool gone = removed_.contains(leg.host) || (self_ == 0 && !parents_.contains(leg.host));
    if (leg.host == self_)
      mine = leg;
    else if (gone && self_ == 0 && packet.kind == Packet::Kind::pulse)
      hooks_.misdirected(packet.origin, leg.host);
    return gone || leg.host == self_;
  });
  send_down(packet);
  if (!mine) return;
  if (packet.kind == Packet::Kind::farewell)
    hooks_.farewell(packet.origin, std::string(packet.payload));
  else
    streams_.receive(packet, *mine, arrivals_);
}

void Fabric::flush() {
  if (std::exchange(placed_more_, false))
    for (const std::string& frame : std::exchange(unplaced_, {}))
      for (std::string_view rest = frame; !rest.empty();) send_down(take_packet(rest));
  streams_.flush();
  for (const auto& [host, frames] : std::exchange(outward_, {}))
    for (const std::string& frame : frames) hooks_.dial(host, frame);
  for (const std::string& frame : std::exchange(upward_, {}))
    if (!uplink_.empty()) hooks_.answer(uplink_, frame);
}
}  // namespace viceroy::transport
