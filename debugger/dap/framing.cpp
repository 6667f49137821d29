#include "dap/framing.hpp"

#include <algorithm>
#include <charconv>
#include <utility>

namespace viceroy::dap {
namespace {
constexpr std::string_view length_field = "Content-Length:";
constexpr std::string_view line_end = "\r\n";
constexpr std::string_view header_end = "\r\n\r\n";

std::optional<std::size_t> content_length(std::string_view header) {
  while (!header.starts_with(length_field)) {
    const std::size_t end = header.find(line_end);
    if (end == std::string_view::npos) return std::nullopt;
    header.remove_prefix(end + line_end.size());
  }
  std::string_view digits = header.substr(0, header.find(line_end)).substr(length_field.size());
  while (digits.starts_with(' ')) digits.remove_prefix(1);
  std::size_t length = 0;
  const char* const end = std::to_address(digits.end());
  const auto [stop, error] = std::from_chars(std::to_address(digits.begin()), end, length);
  if (error != std::errc() || stop != end) return std::nullopt;
  return length;
}
}  // namespace

std::string frame(std::string_view body) {
  std::string framed = std::string(length_field) + " " + std::to_string(body.size());
  return framed.append(header_end).append(body);
}

void Unframer::feed(std::string_view bytes) {
  buffer_.erase(0, std::exchange(read_, 0));
  buffer_.append(bytes);
}

std::optional<Unframed> Unframer::next() {
  if (lost_ && !find_next_header()) return std::nullopt;
  if (!body_bytes_) {
    const std::size_t end = unread().substr(0, max_header_bytes).find(header_end);
    if (end == std::string_view::npos) {
      if (unread().size() < max_header_bytes) return std::nullopt;
      return refuse("the header does not end within " + std::to_string(max_header_bytes) +
                    " bytes");
    }
    const auto length = content_length(unread().substr(0, end));
    if (!length) return refuse("the header has no valid Content-Length");
    if (*length > max_body_bytes) {
      return refuse("a message of " + std::to_string(*length) + " bytes is over the limit of " +
                    std::to_string(max_body_bytes));
    }
    body_bytes_ = length;
    read_ += end + header_end.size();
  }
  if (unread().size() < *body_bytes_) return std::nullopt;
  Unframed message{.body = std::string(unread().substr(0, *body_bytes_))};
  read_ += message.body.size();
  body_bytes_.reset();
  return message;
}

bool Unframer::find_next_header() {
  const std::size_t found = unread().find(length_field);
  lost_ = found == std::string_view::npos;
  // The end of what has come may be the start of the field's name.
  read_ += lost_ ? unread().size() - std::min(unread().size(), length_field.size()) : found;
  return !lost_;
}

Unframed Unframer::refuse(std::string why) {
  // Only one byte is dropped, since a good header may follow the junk with nothing between them.
  ++read_;
  lost_ = true;
  return {.error = std::move(why)};
}
}  // namespace viceroy::dap
