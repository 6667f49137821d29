#include "dap/framing.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace viceroy::dap {
namespace {
using Texts = std::vector<std::string>;

/// Each body, and "!" for each error.
Texts unframe(std::string_view stream, std::size_t chunk) {
  Unframer unframer;
  Texts found;
  for (std::size_t at = 0; at < stream.size(); at += chunk) {
    unframer.feed(stream.substr(at, chunk));
    while (auto next = unframer.next()) found.push_back(next->error.empty() ? next->body : "!");
  }
  return found;
}

void expect_in_any_chunks(const std::string& stream, const Texts& expected) {
  for (const std::size_t chunk : {1, 2, 7, 16, 100'000})
    EXPECT_EQ(unframe(stream, chunk), expected) << "in chunks of " << chunk;
}

TEST(Framing, CountsBytesNotCharacters) { EXPECT_EQ(frame("é"), "Content-Length: 2\r\n\r\né"); }

TEST(Framing, BodiesMayBeEmptyOrLookLikeHeaders) {
  expect_in_any_chunks(frame("") + frame(frame("a")) + frame("b"), {"", frame("a"), "b"});
}

TEST(Framing, OtherFieldsAreIgnored) {
  expect_in_any_chunks("A: b\r\nContent-Length:1\r\nC: d\r\n\r\nx", {"x"});
}

TEST(Framing, ABadLengthCostsOnlyItsOwnMessage) {
  for (const std::string length : {"", "-1", "1x", "0x1", "99999999999999999999999", "16777217"})
    expect_in_any_chunks("Content-Length: " + length + "\r\n\r\n{}" + frame("ok"), {"!", "ok"});
}

TEST(Framing, PicksUpAfterJunk) {
  expect_in_any_chunks("junk" + frame("ok"), {"!", "ok"});
  expect_in_any_chunks(std::string(5000, 'x') + frame("ok"), {"!", "ok"});
}

TEST(Framing, AnEndlessHeaderIsRefusedBeforeItEnds) {
  expect_in_any_chunks(std::string(max_header_bytes, 'x'), {"!"});
}

TEST(Framing, ACutMessageGivesNothing) { expect_in_any_chunks("Content-Length: 5\r\n\r\nabc", {}); }
}  // namespace
}  // namespace viceroy::dap
