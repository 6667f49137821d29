#include "wire/codec.hpp"

#include <gtest/gtest.h>

namespace viceroy::wire {
namespace {
using shape::Slice;

std::string envelope_for(shape::Rank hosts) {
  const std::vector<std::string_view> parts{"pickle", "", "buffer"};
  std::string bytes;
  encode({{.kind = Kind::spawn, .index = 3, .target = 9},
          Route(7, Slice::dense({hosts}), 8, Slice::dense({hosts, 8})),
          "step",
          "{}",
          Body(parts)},
         bytes);
  return bytes;
}

TEST(Codec, DecodesWhatItEncodes) {
  const auto [message, sizes] = decode(envelope_for(2));
  EXPECT_EQ(message.header.kind, Kind::spawn);
  EXPECT_EQ(message.header.index, 3U);
  EXPECT_EQ(message.route->at(9), (Address{7, 1, 9}));
  EXPECT_EQ(message.name, "step");
  EXPECT_EQ(sizes, (Body::Sizes{6, 0, 6}));
}

TEST(Codec, ACastIsAsSmallForAnyNumberOfRanks) {
  EXPECT_EQ(envelope_for(1).size(), envelope_for(12'500).size());
}

TEST(Codec, RefusesEveryTruncationAndAnyExcess) {
  const std::string bytes = envelope_for(2);
  for (std::size_t size = 0; size < bytes.size(); ++size)
    EXPECT_THROW(decode(bytes.substr(0, size)), Malformed) << size;
  EXPECT_THROW(decode(bytes + 'x'), Malformed);
}

TEST(Codec, NamesTheVersionOfAPeer) {
  try {
    decode("\x09");
    FAIL();
  } catch (const Malformed& error) {
    EXPECT_NE(std::string(error.what()).find("protocol version 9"), std::string::npos);
  }
}

TEST(Route, SplitsASliceAmongItsHosts) {
  const Route route(7, Slice(3, {3}, {2}), 4, Slice::dense({3, 4}).narrow(0, 0, 3, 2).pick(1, 1));
  const auto spans = route.spans();
  ASSERT_EQ(spans.size(), 2U);
  EXPECT_EQ(std::tie(spans[1].host, spans[1].begin, spans[1].end), std::tuple(7U, 1, 2));
  EXPECT_EQ(route.span_of(5).begin, route.span_of(5).end);
  EXPECT_THROW(Route(7, Slice(), 4, Slice::dense({5})), std::invalid_argument);
}
}  // namespace
}  // namespace viceroy::wire
