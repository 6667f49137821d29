#include "shape/slice.hpp"

#include <stdexcept>
#include <string>
#include <utility>

namespace viceroy::shape {
namespace {
using std::to_string;

void check_range(const char* what, Rank value, Rank least) {
  if (value < least || value > Slice::max_rank)
    throw std::invalid_argument(std::string("a mesh's ") + what + " must be from " +
                                to_string(least) + " to " + to_string(Slice::max_rank) + ", not " +
                                to_string(value));
}

void check_index(Rank index, Rank size) {
  if (index < 0 || index >= size)
    throw std::out_of_range("index " + to_string(index) + " is out of range for size " +
                            to_string(size));
}
}  // namespace

Slice::Slice(Rank offset, std::vector<Rank> sizes, std::vector<Rank> strides)
    : offset_(offset), sizes_(std::move(sizes)), strides_(std::move(strides)) {
  if (sizes_.size() != strides_.size() || sizes_.size() > max_dims)
    throw std::invalid_argument("a mesh has a stride for each size, and at most " +
                                to_string(max_dims) + " dimensions; got " +
                                to_string(sizes_.size()) + " sizes and " +
                                to_string(strides_.size()) + " strides");
  check_range("offset", offset_, 0);
  Rank span = 0;  // From the first rank to the last, within the dimensions seen so far.
  for (std::size_t dim = sizes_.size(); dim-- > 0;) {
    check_range("size", sizes_[dim], 1);
    check_range("stride", strides_[dim], 1);
    if (sizes_[dim] > 1 && strides_[dim] <= span)
      throw std::invalid_argument("stride " + to_string(strides_[dim]) +
                                  " overlaps the dimensions inside it");
    span += (sizes_[dim] - 1) * strides_[dim];
    check_range("last rank", offset_ + span, 0);
  }
}

Slice Slice::dense(const std::vector<Rank>& sizes) {
  std::vector<Rank> strides(sizes.size());
  Rank stride = 1;
  for (std::size_t dim = sizes.size(); dim-- > 0;) {
    check_range("size", sizes[dim], 1);
    strides[dim] = stride;
    stride *= sizes[dim];
    check_range("number of ranks", stride, 1);
  }
  return {0, sizes, std::move(strides)};
}

Rank Slice::count() const {
  Rank product = 1;
  for (const Rank size : sizes_) product *= size;
  return product;
}

Rank Slice::at(Rank index) const {
  check_index(index, count());
  Rank rank = offset_;
  for (std::size_t dim = sizes_.size(); dim-- > 0;) {
    rank += index % sizes_[dim] * strides_[dim];
    index /= sizes_[dim];
  }
  return rank;
}

std::optional<Rank> Slice::index_of(Rank rank) const {
  if (rank < offset_) return std::nullopt;
  Rank rest = rank - offset_;
  Rank index = 0;
  for (std::size_t dim = 0; dim < sizes_.size(); ++dim) {
    if (sizes_[dim] == 1) continue;
    const Rank coordinate = rest / strides_[dim];
    if (coordinate >= sizes_[dim]) return std::nullopt;
    rest %= strides_[dim];
    index = index * sizes_[dim] + coordinate;
  }
  return rest == 0 ? std::optional(index) : std::nullopt;
}

std::vector<Rank> Slice::ranks() const {
  std::vector<Rank> all(static_cast<std::size_t>(count()));
  Rank index = 0;
  for (Rank& rank : all) rank = at(index++);
  return all;
}

Slice Slice::pick(std::size_t dim, Rank index) const {
  check_index(index, sizes_.at(dim));
  return narrow(dim, index, index + 1, 1).split(dim, {});
}

Slice Slice::narrow(std::size_t dim, Rank begin, Rank end, Rank step) const {
  check_range("step", step, 1);
  check_index(begin, sizes_.at(dim));
  if (end <= begin)
    throw std::out_of_range("the range " + to_string(begin) + ":" + to_string(end) + " is empty");
  check_index(end - 1, sizes_[dim]);
  Slice result = *this;
  result.offset_ += begin * strides_[dim];
  result.sizes_[dim] = (end - begin + step - 1) / step;
  if (result.sizes_[dim] > 1) result.strides_[dim] *= step;
  return result;
}

Slice Slice::split(std::size_t dim, const std::vector<Rank>& sizes) const {
  const Slice parts = dense(sizes);
  if (parts.count() != sizes_.at(dim))
    throw std::invalid_argument("cannot split size " + to_string(sizes_[dim]) + " into " +
                                to_string(parts.count()) + " ranks");
  std::vector<Rank> new_sizes;
  std::vector<Rank> new_strides;
  for (std::size_t old = 0; old < sizes_.size(); ++old) {
    if (old != dim) {
      new_sizes.push_back(sizes_[old]);
      new_strides.push_back(strides_[old]);
      continue;
    }
    for (std::size_t part = 0; part < sizes.size(); ++part) {
      new_sizes.push_back(sizes[part]);
      new_strides.push_back(parts.strides_[part] * strides_[dim]);
    }
  }
  return {offset_, std::move(new_sizes), std::move(new_strides)};
}

Slice Slice::flatten() const {
  const Rank step = count() > 1 ? at(1) - offset_ : 1;
  Rank expected = step;
  for (std::size_t dim = sizes_.size(); dim-- > 0;) {
    if (sizes_[dim] > 1 && strides_[dim] != expected)
      throw std::invalid_argument("cannot flatten a slice whose ranks are not evenly spaced");
    expected *= sizes_[dim];
  }
  return {offset_, {count()}, {step}};
}
}  // namespace viceroy::shape
