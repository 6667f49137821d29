#pragma once
#include <cstdint>
#include <optional>
#include <string>

#include "wire/body.hpp"
#include "wire/route.hpp"

namespace viceroy::wire {
enum class Kind : std::uint8_t {
  // To the actor `target`.
  call,
  spawn,
  stop,
  fence,  // Answered once all that came before it has left the mailbox.
  // To the port `target`.
  reply,
  port_fence,
  // To an agent. `name` is the operation, and the body is JSON.
  control,
  // From an agent.
  down,      // The actor `target` of the proc `from` has ended; 0 is the proc, and mesh 0 the host.
  shutdown,  // Stop every actor, and exit.
  output,    // What the proc `from` wrote to its descriptor `index`.
  removed,   // To the controller: all of the mesh `target` has been stopped for good.
  restored,  // The process's folder was removed, and is there again, empty.
  last = restored,
};

enum class Outcome : std::uint8_t {
  value,
  error,    // The endpoint raised, and the actor lives.
  failed,   // The actor failed. These three bodies are pickles, and the next two are text.
  dead,     // Its process or host is gone.
  stopped,  // It was stopped on purpose.
  last = stopped,
};

/// Actors with this bit are the runtime's own lanes, which start at their first message.
inline constexpr Id lane_bit = Id{1} << 63;

/// The fixed part of every message, as it lies on the wire: little-endian, without padding.
struct Header {
  static constexpr std::uint8_t current_version = 1;

  std::uint8_t version = current_version;
  Kind kind = Kind::call;
  Outcome outcome = Outcome::value;
  std::uint8_t combine = 0;  // Whether agents may hold replies until their host's are complete.
  std::uint32_t index = 0;   // The receiver's position in the slice that was called.
  Address from;
  Address to;  // Filled in by the agents if there is a route.
  Id target = 0;
  Address reply_to;
  Id reply_port = 0;  // 0 if no reply is wanted.
  Id context = 0;     // The notebook cell that this work is for.
};

struct Message {
  Header header;
  std::optional<Route> route;  // Makes it a cast. A `control` goes to the agents of its procs.
  std::string name;            // The endpoint.
  std::string extent;          // The labels and sizes of the slice that was called.
  Body body;
};

/// The answer that the receiver of `request` gives to its reply port.
inline Message reply_to(const Header& request, Outcome outcome, Body body) {
  return {.header = {.kind = Kind::reply,
                     .outcome = outcome,
                     .index = request.index,
                     .from = request.to,
                     .to = request.reply_to,
                     .target = request.reply_port},
          .body = std::move(body)};
}
}  // namespace viceroy::wire
