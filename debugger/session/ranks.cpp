#include "session/ranks.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <format>
#include <optional>
#include <stdexcept>
#include <vector>

namespace viceroy::session {
namespace {
using shape::Rank;
using shape::RankSet;

constexpr std::size_t max_length = 1 << 20;

struct Range {
  Rank begin = 0;
  std::optional<Rank> end;
  Rank step = 1;
  bool clips = true;
};

/// Ranges of one dimension or, with no label, of the flattened mesh.
struct Clause {
  std::string label;
  std::vector<Range> ranges;
};

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  std::vector<Clause> parse() {
    if (text_.size() > max_length) fail(std::format("at most {} characters", max_length));
    if (at_end()) return {};
    const bool wrapped = take("ranks(");
    std::vector<Clause> clauses;
    do {
      const std::size_t start = at_;
      if (std::string label = name(); !label.empty()) {
        if (!take("=")) fail("'='");
        if (!clauses.empty() && clauses.front().label.empty()) {
          at_ = start;
          fail("a number, since plain ranks and dimensions do not mix,");
        }
        clauses.push_back({std::move(label), {}});
      } else if (clauses.empty()) {
        clauses.emplace_back();
      }
      ranges(clauses.back().ranges);
    } while (take(","));
    if (wrapped && !take(")")) fail("')'");
    if (!at_end()) fail("','");
    return clauses;
  }

 private:
  void ranges(std::vector<Range>& into) {
    const bool grouped = take("(");
    do into.push_back(range());
    while (grouped && take(","));
    if (grouped && !take(")")) fail("')'");
  }

  Range range() {
    const std::optional<Rank> first = number();
    if (take(":")) {
      Range slice{.begin = first.value_or(0), .end = number()};
      if (take(":")) slice.step = number().value_or(1);
      if (slice.step == 0) fail("a step above 0");
      return slice;
    }
    const std::optional<Rank> last = first && take("-") ? number() : first;
    if (!last) fail("a number");
    if (*last < *first) fail("a range that ascends");
    return {.begin = *first, .end = *last + 1, .clips = false};
  }

  std::optional<Rank> number() {
    if (at_end() || !std::isdigit(next())) return std::nullopt;
    Rank value = 0;
    const auto [end, error] = std::from_chars(&text_[at_], text_.data() + text_.size(), value);
    if (error != std::errc{} || value > shape::Slice::max_rank) fail("a smaller number");
    at_ = end - text_.data();
    return value;
  }

  std::string name() {
    if (at_end() || std::isdigit(next())) return {};
    const std::size_t start = at_;
    while (at_ < text_.size() && (std::isalnum(next()) || next() == '_')) ++at_;
    return std::string(text_.substr(start, at_ - start));
  }

  bool take(std::string_view token) {
    if (at_end() || !text_.substr(at_).starts_with(token)) return false;
    at_ += token.size();
    return true;
  }

  /// Skips blanks.
  bool at_end() {
    while (at_ < text_.size() && std::isspace(next())) ++at_;
    return at_ == text_.size();
  }

  unsigned char next() const { return text_[at_]; }

  [[noreturn]] void fail(std::string_view expected) const {
    std::string shown(text_.substr(0, 80));
    std::ranges::replace_if(shown, [](unsigned char c) { return !std::isprint(c); }, '?');
    throw std::invalid_argument(std::format(
        "cannot read the ranks '{}': expected {} at column {}. Write them like 3 or 0,2 or 0:8:2 "
        "or hosts=1,gpus=0:4",
        shown, expected, at_ + 1));
  }

  std::string_view text_;
  std::size_t at_ = 0;
};

RankSet indices(const Clause& clause, Rank size) {
  RankSet chosen;
  for (const Range& range : clause.ranges) {
    const Rank end = std::min(range.end.value_or(size), size);
    if (!range.clips && *range.end > size)
      throw std::invalid_argument(std::format("{}{} is out of range: there are {}",
                                              clause.label.empty() ? "rank " : clause.label + "=",
                                              *range.end - 1, size));
    if (range.step == 1 && range.begin < end)
      chosen.insert({range.begin, end});
    else
      for (Rank index = range.begin; index < end; index += range.step) chosen.insert(index);
  }
  if (chosen.empty())
    throw std::invalid_argument(std::format("the slice selects none of the {} {}", size,
                                            clause.label.empty() ? "ranks" : clause.label));
  return chosen;
}

void check_labels(const std::vector<Clause>& clauses, std::span<const std::string> labels) {
  for (const Clause& clause : clauses) {
    if (std::ranges::find(labels, clause.label) == labels.end()) {
      std::string known;
      for (const std::string& label : labels) known += (known.empty() ? "" : ", ") + label;
      throw std::invalid_argument(std::format("there is no dimension '{}': the mesh has {}",
                                              clause.label, known.empty() ? "none" : known));
    }
    if (std::ranges::count(clauses, clause.label, &Clause::label) > 1)
      throw std::invalid_argument(std::format("the dimension '{}' is given twice", clause.label));
  }
}
}  // namespace

RankSet parse_ranks(std::string_view text, std::span<const std::string> labels,
                    std::span<const Rank> sizes) {
  const std::vector<Clause> clauses = Parser(text).parse();
  if (!clauses.empty() && clauses.front().label.empty())
    return indices(clauses.front(), shape::Slice::dense({sizes.begin(), sizes.end()}).count());

  check_labels(clauses, labels);
  RankSet ranks;
  ranks.insert(0);
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    const auto clause = std::ranges::find(clauses, labels[dim], &Clause::label);
    const RankSet chosen =
        indices(clause == clauses.end() ? Clause{labels[dim], {Range{}}} : *clause, sizes[dim]);
    RankSet widened;
    for (const Rank outer : ranks.ranks())
      for (const auto& [begin, end] : chosen.runs())
        widened.insert({outer * sizes[dim] + begin, outer * sizes[dim] + end});
    ranks = std::move(widened);
  }
  return ranks;
}

void check_rank_syntax(std::string_view text) { Parser(text).parse(); }
}  // namespace viceroy::session
