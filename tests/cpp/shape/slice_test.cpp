#include "shape/slice.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace viceroy::shape {
namespace {
using Ranks = std::vector<Rank>;

Slice random_slice(std::mt19937& random) {
  const auto below = [&random](Rank limit) { return static_cast<Rank>(random() % limit); };
  Ranks sizes(below(5));
  for (Rank& size : sizes) size = 1 + below(6);
  Slice slice = Slice::dense(sizes);
  for (std::size_t dim = sizes.size(); dim-- > 0;) {
    const Rank begin = below(sizes[dim]);
    slice = below(3) == 0
                ? slice.pick(dim, begin)
                : slice.narrow(dim, begin, begin + 1 + below(sizes[dim] - begin), 1 + below(3));
  }
  return slice;
}

TEST(Slice, SelectsByDimension) {
  const Slice mesh = Slice::dense({2, 4});
  EXPECT_EQ(mesh.pick(0, 1).ranks(), (Ranks{4, 5, 6, 7}));
  EXPECT_EQ(mesh.narrow(1, 1, 4, 2).ranks(), (Ranks{1, 3, 5, 7}));
  EXPECT_EQ(mesh.split(1, {2, 2}).pick(2, 1).ranks(), (Ranks{1, 3, 5, 7}));
  EXPECT_EQ(mesh.pick(1, 2).flatten(), Slice(2, {2}, {4}));
}

TEST(Slice, IndexOfInvertsAtAndFindsNothingElse) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const Slice slice = random_slice(random);
    const Ranks ranks = slice.ranks();
    ASSERT_TRUE(std::ranges::is_sorted(ranks));
    for (Rank rank = -1; rank <= ranks.back() + 8; ++rank) {
      const auto found = std::ranges::find(ranks, rank);
      ASSERT_EQ(slice.index_of(rank).value_or(std::ssize(ranks)), found - ranks.begin());
    }
  }
}

TEST(Slice, RefusesWhatIsNoMesh) {
  EXPECT_THROW(Slice::dense({4, 0}), std::invalid_argument);
  EXPECT_THROW(Slice::dense({1 << 20, 1 << 20}), std::invalid_argument);
  EXPECT_THROW(Slice(0, {2, 2}, {1, 1}), std::invalid_argument);
  EXPECT_THROW(Slice::dense({4}).pick(0, 4), std::out_of_range);
  EXPECT_THROW(Slice::dense({6}).split(0, {4, 2}), std::invalid_argument);
  EXPECT_THROW(Slice::dense({2, 4}).narrow(1, 0, 2, 1).flatten(), std::invalid_argument);
}
}  // namespace
}  // namespace viceroy::shape
