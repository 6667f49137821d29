#include "logs/renderer.hpp"

#include <tuple>

namespace viceroy::logs {
std::vector<Text> Renderer::render(std::vector<Entry> entries,
                                   const std::map<wire::Id, std::string>& labels, bool folding) {
  std::vector<Text> texts;
  const auto write = [&](const Entry& entry, const std::string& text) {
    const bool unchanged = !labels.contains(entry.mesh);
    const Text next{entry.context, entry.stream, "", unchanged ? entry.mesh : 0,
                    unchanged ? entry.ranks.runs().at(0).begin : 0};
    const auto heading = [](const Text& of) {
      return std::tie(of.context, of.stream, of.mesh, of.rank);
    };
    if (texts.empty() || heading(texts.back()) != heading(next)) texts.push_back(next);
    texts.back().text += text;
  };
  std::vector<Entry> labelled;
  for (Entry& entry : entries) {
    if (labels.contains(entry.mesh))
      labelled.push_back(std::move(entry));
    else
      write(entry, entry.text);
  }
  if (folding) labelled = fold(std::move(labelled));
  for (const Entry& entry : labelled) {
    Cursor& cursor = cursors_.at(entry.stream - 1);
    const std::string writer = "[" + labels.at(entry.mesh) + entry.ranks.describe() + "] ";
    if (cursor.writer != writer) {
      if (entry.text == "\r") continue;
      if (!cursor.writer.empty()) write(entry, "\n");
      cursor.at_start = true;
    }
    const bool only_ends = cursor.writer == writer && (entry.text == "\n" || entry.text == "\r");
    write(entry, cursor.at_start && !only_ends ? writer + entry.text : entry.text);
    cursor.at_start = entry.text.ends_with('\r');
    cursor.writer = entry.text.ends_with('\n') ? "" : writer;
  }
  return texts;
}
}  // namespace viceroy::logs
