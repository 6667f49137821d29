#pragma once
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace viceroy::shape {
using Rank = std::int64_t;

/// A strided view of ranks: the one at coordinates c is `offset + sum(c[d] * strides[d])`.
///
/// A slice is never empty and its ranks ascend in row-major order, so both directions between a
/// position and a rank are arithmetic. Bad arguments throw `std::invalid_argument` or
/// `std::out_of_range` with the offending numbers.
class Slice {
 public:
  static constexpr std::size_t max_dims = 32;
  static constexpr Rank max_rank = (Rank{1} << 31) - 1;

  /// Rank 0 alone, with no dimensions.
  Slice() = default;
  Slice(Rank offset, std::vector<Rank> sizes, std::vector<Rank> strides);
  static Slice dense(const std::vector<Rank>& sizes);

  Rank offset() const { return offset_; }
  const std::vector<Rank>& sizes() const { return sizes_; }
  const std::vector<Rank>& strides() const { return strides_; }
  Rank count() const;

  /// The rank at a row-major position.
  Rank at(Rank index) const;
  /// The position of `rank`, if the slice holds it.
  std::optional<Rank> index_of(Rank rank) const;
  std::vector<Rank> ranks() const;

  /// Fixes a dimension at `index`, and removes it.
  Slice pick(std::size_t dim, Rank index) const;
  /// Keeps every `step`th index of [begin, end) in a dimension.
  Slice narrow(std::size_t dim, Rank begin, Rank end, Rank step) const;
  /// Replaces a dimension by several whose sizes multiply to its own.
  Slice split(std::size_t dim, const std::vector<Rank>& sizes) const;
  /// The same ranks in one dimension. They must be evenly spaced.
  Slice flatten() const;

  bool operator==(const Slice&) const = default;

 private:
  Rank offset_ = 0;
  std::vector<Rank> sizes_;
  std::vector<Rank> strides_;
};
}  // namespace viceroy::shape
