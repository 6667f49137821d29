#pragma once
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace viceroy::dap {
inline constexpr std::size_t max_header_bytes = 1024;
inline constexpr std::size_t max_body_bytes = std::size_t{16} << 20;

/// `body` behind its Content-Length header.
std::string frame(std::string_view body);

/// A message's body, or why some bytes were skipped.
struct Unframed {
  std::string body;
  std::string error;

  bool operator==(const Unframed&) const = default;
};

/// Cuts a byte stream into messages. How the stream is split into chunks changes nothing. After a
/// bad header it reports one error and picks up at the next "Content-Length", and it never holds
/// more than one message of the largest size plus what was last fed.
class Unframer {
 public:
  void feed(std::string_view bytes);
  /// Nothing until more is fed.
  std::optional<Unframed> next();

 private:
  std::string_view unread() const { return std::string_view(buffer_).substr(read_); }
  bool find_next_header();
  Unframed refuse(std::string why);

  std::string buffer_;
  std::size_t read_ = 0;
  std::optional<std::size_t> body_bytes_;  // Set between a header and the end of its body.
  bool lost_ = false;
};
}  // namespace viceroy::dap
