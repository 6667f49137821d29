#pragma once
#include <chrono>
#include <cstdint>
#include <string>

namespace viceroy::transport {
/// How a greeting went.
struct Greeted {
  enum class Outcome : std::uint8_t {
    answered,
    absent,    // The machine says that nothing listens there.
    silent,    // It may yet answer.
    rejected,  // It never will.
  };

  Outcome outcome = Outcome::silent;
  std::string text;      // The answer, or why there is none.
  std::string endpoint;  // Numeric, where it answered.
};

/// Puts one question to the agent at `address` (`tcp://HOST:PORT` or `ipc://PATH`), on a connection
/// of its own. It blocks, for about `patience` at each step.
///
/// ZeroMQ redials in silence whatever went wrong, so this first knocks with a plain socket.
Greeted greet(const std::string& address, const std::string& key, const std::string& question,
              std::chrono::milliseconds patience);
}  // namespace viceroy::transport
