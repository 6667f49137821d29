#pragma once
#include <cstdint>
#include <stdexcept>
#include <string>
#include <system_error>

namespace viceroy::rdma {
enum class Cause : std::uint8_t {
  failed,
  timed_out,
  dropped,      // The owner has no such buffer.
  gone,         // The peer hung up, or nothing answers at its address.
  unreachable,  // The handle has no address that works from here.
  unsuitable,   // This back end cannot serve these peers, but the next one may.
};

class Error : public std::runtime_error {
 public:
  Error(Cause cause, const std::string& text) : std::runtime_error(text), cause_(cause) {}
  /// Any other exception counts as `Cause::failed`.
  static Error of(const std::exception& thrown) {
    const auto* own = dynamic_cast<const Error*>(&thrown);
    return own != nullptr ? *own : Error(Cause::failed, thrown.what());
  }
  Cause cause() const { return cause_; }

 private:
  Cause cause_;
};

inline std::string describe_errno(int code) { return std::generic_category().message(code); }
}  // namespace viceroy::rdma
