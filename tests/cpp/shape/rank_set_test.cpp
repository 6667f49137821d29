#include "shape/rank_set.hpp"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace viceroy::shape {
namespace {
TEST(RankSet, ReadsAsRuns) {
  EXPECT_EQ(RankSet(std::vector<Rank>{7, 0, 3, 1, 5, 4, 6, 3}).describe(), "ranks 0,1,3-7");
  EXPECT_EQ(RankSet(std::vector<Rank>{2}).describe(), "rank 2");
  EXPECT_EQ(RankSet().describe(), "no rank");
}

TEST(RankSet, AgreesWithASet) {
  std::mt19937 random(2);
  RankSet runs;
  std::set<Rank> plain;
  for (int step = 0; step < 200; ++step) {
    const auto begin = static_cast<Rank>(random() % 600);
    const auto end = begin + static_cast<Rank>(random() % 5);
    runs.insert({begin, end});
    for (Rank rank = begin; rank < end; ++rank) plain.insert(rank);
    const std::vector<Rank> expected(plain.begin(), plain.end());
    ASSERT_EQ(runs.ranks(), expected);
    ASSERT_EQ(runs, RankSet(expected));
    ASSERT_EQ(runs.contains(end), plain.contains(end));
  }
}
}  // namespace
}  // namespace viceroy::shape
