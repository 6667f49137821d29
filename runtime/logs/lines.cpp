#include "logs/lines.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <utility>

namespace viceroy::logs {
namespace {
using namespace std::string_view_literals;
constexpr auto marker = "\0viceroy-context:"sv;

/// The length of `text` less a UTF-8 character that is cut off at its end.
std::size_t whole_characters(std::string_view text) {
  for (std::size_t back = 1; back <= std::min<std::size_t>(3, text.size()); ++back) {
    const auto leading = std::countl_one(static_cast<unsigned char>(text[text.size() - back]));
    if (leading != 1) return std::cmp_greater(leading, back) ? text.size() - back : text.size();
  }
  return text.size();
}
}  // namespace

std::string context_marker(wire::Id context) {
  return std::string(marker) + std::to_string(context) + '\n';
}

void LineSplitter::feed(std::string_view bytes, std::vector<Line>& lines) {
  while (!bytes.empty()) {
    std::size_t end = bytes.substr(0, longest_line).find_first_of("\n\r");
    const bool ended = end != std::string_view::npos;
    if (ended && bytes.substr(end).starts_with("\r\n")) ++end;
    const std::string_view piece = bytes.substr(0, ended ? end + 1 : longest_line);
    partial_ += piece;
    bytes.remove_prefix(piece.size());
    if (ended)
      end_line(lines);
    else if (partial_.size() >= longest_line)
      flush(lines);
  }
}

void LineSplitter::end_line(std::vector<Line>& lines) {
  std::string text = std::exchange(partial_, {});
  const wire::Id context = context_;
  if (const std::size_t start = text.find(marker); start != std::string::npos) {
    std::from_chars(text.data() + start + marker.size(), text.data() + text.size(), context_);
    text.resize(start);
  }
  if (!text.empty()) lines.push_back({context, std::move(text)});
}

void LineSplitter::flush(std::vector<Line>& lines) {
  // Keep back what may be the start of a marker.
  std::size_t end = whole_characters(partial_);
  if (const std::size_t start = partial_.rfind('\0'); start != std::string::npos) {
    const std::string_view rest = std::string_view(partial_).substr(start);
    if (marker.starts_with(rest.substr(0, marker.size())) && rest.size() <= marker.size() + 20)
      end = start;
  }
  if (end > 0) lines.push_back({context_, partial_.substr(0, end)});
  partial_.erase(0, end);
}
}  // namespace viceroy::logs
