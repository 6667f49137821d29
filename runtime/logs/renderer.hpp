#pragma once
#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "logs/fold.hpp"

namespace viceroy::logs {
/// Text for one stream of one context.
struct Text {
  wire::Id context = 0;
  int stream = 1;
  std::string text;
  /// Who wrote it, if it passed unchanged.
  wire::Id mesh = 0;
  shape::Rank rank = 0;
};

/// Turns lines into what the controller shows. It remembers whose line is unfinished, so that a
/// progress bar redraws in place and two ranks never share a line.
class Renderer {
 public:
  /// `labels` has the meshes whose lines say who wrote them: "[<label>rank 2] ". They are folded
  /// if `folding`. The lines of other meshes pass unchanged.
  std::vector<Text> render(std::vector<Entry> entries,
                           const std::map<wire::Id, std::string>& labels, bool folding);

 private:
  struct Cursor {
    std::string writer;  // Of the unfinished line; empty if there is none.
    bool at_start = true;
  };

  std::array<Cursor, 2> cursors_;
};
}  // namespace viceroy::logs
