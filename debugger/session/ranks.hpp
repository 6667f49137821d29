#pragma once
#include <span>
#include <string>
#include <string_view>

#include "shape/rank_set.hpp"

namespace viceroy::session {
/// The ranks that `text` selects from a mesh of these dimensions; all of them if it is blank.
///
///     3    0,2    0:8:2    4:    0,1,3-7    hosts=1,gpus=0:4    gpus=(0,2)    ranks(gpus=0,2)
///
/// Slices are Python's, so they clip, and `3-7` includes 7. Anything else, an index out of range or
/// an empty selection throws `std::invalid_argument` with the cause.
shape::RankSet parse_ranks(std::string_view text, std::span<const std::string> labels,
                           std::span<const shape::Rank> sizes);

/// Throws as `parse_ranks` does if no mesh at all could make sense of `text`.
void check_rank_syntax(std::string_view text);
}  // namespace viceroy::session
