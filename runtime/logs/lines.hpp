#pragma once
#include <string>
#include <string_view>
#include <vector>

#include "wire/route.hpp"

namespace viceroy::logs {
/// What a proc writes into its own pipes to say that the output after it is for another context.
/// Being in band, it cannot be overtaken by the text before it.
std::string context_marker(wire::Id context);

struct Line {
  wire::Id context = 0;
  std::string text;  // With its "\n" or "\r", unless it was cut off.
};

/// Cuts one pipe's bytes into lines, and takes the markers out.
class LineSplitter {
 public:
  static constexpr std::size_t longest_line = 64 << 10;

  void feed(std::string_view bytes, std::vector<Line>& lines);
  bool has_partial() const { return !partial_.empty(); }
  /// Gives up waiting for the end of the last line.
  void flush(std::vector<Line>& lines);

 private:
  void end_line(std::vector<Line>& lines);

  std::string partial_;
  wire::Id context_ = 0;
};
}  // namespace viceroy::logs
