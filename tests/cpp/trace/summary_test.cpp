#include "trace/summary.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "trace/record.hpp"

namespace viceroy::trace {
namespace {
TEST(TraceSummary, AgreesWithPlainSumsAndTheHashAtAnyLengthAndAlignment) {
  std::vector<float> all(10'000);
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = static_cast<float>(i % 7) - 2;
  for (const std::size_t count : {0, 1, 7, 8, 9, 2047, 2048, 2049, 9999}) {
    const auto numbers = std::span<const float>(all).subspan(1, count);
    double sum = 0;
    double squares = 0;
    for (const float number : numbers) {
      sum += number;
      squares += number * number;
    }
    const Summary summary = summarize(numbers);
    EXPECT_EQ(summary.sum, sum);
    EXPECT_EQ(summary.norm, std::sqrt(squares));
    EXPECT_EQ(summary.hash,
              hash({reinterpret_cast<const char*>(numbers.data()), numbers.size_bytes()}));
  }
  all[5000] = NAN;
  EXPECT_TRUE(std::isnan(summarize(all).sum));
}

TEST(Summary, ASampleSeesBothEndsOfAnyLength) {
  for (const std::size_t size : {1U, 1024U, 1025U, 1U << 20}) {
    const std::string bytes(size, 'a');
    EXPECT_NE(hash_sample("b" + bytes.substr(1)), hash_sample(bytes));
    EXPECT_NE(hash_sample(std::string(size - std::min<std::size_t>(size, 32), 'a')
                              .append(std::min<std::size_t>(size, 32), 'b')),
              hash_sample(bytes));
  }
}
}  // namespace
}  // namespace viceroy::trace
