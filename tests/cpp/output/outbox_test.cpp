#include "output/outbox.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <map>

namespace viceroy::kernel {
namespace {
class OutboxTest : public testing::Test {
 protected:
  OutboxTest() { outbox.open({out.get(), err.get()}); }

  const os::Fd out = os::Fd::memory("out");
  const os::Fd err = os::Fd::memory("err");
  const ParentPtr first = std::make_shared<Parent>("first");
  const ParentPtr second = std::make_shared<Parent>("second");
  // Read once the outbox is closed.
  std::string sent;
  std::map<std::string, std::string> by_parent;
  Outbox outbox{[this](const Parent& parent, Stream, const std::string& text) {
    sent += text;
    by_parent[parent.header] += text;
  }};
};

TEST_F(OutboxTest, KeepsTextDescriptorsAndMessagesInOrder) {
  outbox.write(first, standard_output, "a");
  err.write_all("b");
  outbox.post([this] { sent += "c"; });
  out.write_all("d");
  outbox.write(second, standard_output, "e");
  outbox.close();
  EXPECT_EQ(sent, "abcde");
}

TEST_F(OutboxTest, DescriptorsChangeOwnerBetweenWrites) {
  outbox.own_descriptors(first);
  out.write_all("one");
  outbox.own_descriptors(second);
  out.write_all("two");
  outbox.close();
  EXPECT_EQ(by_parent, (decltype(by_parent){{"first", "one"}, {"second", "two"}}));
}

TEST_F(OutboxTest, OneCellsFloodHidesNothingOfAnother) {
  outbox.write(first, standard_output, std::string(3 * FloodGate::burst_bytes, 'x'));
  outbox.write(second, standard_output, "quiet");
  outbox.close();
  EXPECT_NE(by_parent["first"].find("too much output"), std::string::npos);
  EXPECT_EQ(by_parent["second"], "quiet");
}

TEST_F(OutboxTest, ClosingGivesTheDescriptorsBack) {
  outbox.close();
  outbox.write(first, standard_output, "dropped");
  out.write_all("kept");
  lseek(out.get(), 0, SEEK_SET);
  EXPECT_EQ(out.read_all(), "kept");
  EXPECT_EQ(sent, "");
}

TEST(Capture, NeverSplitsACharacter) {
  const os::Fd file = os::Fd::memory("captured");
  Capture capture(file.get());
  std::vector<std::string> parts;
  for (const char byte : std::string_view("aé€🦋")) {
    file.write_all({&byte, 1});
    if (std::string part = capture.read(); !part.empty()) parts.push_back(part);
  }
  EXPECT_EQ(parts, (std::vector<std::string>{"a", "é", "€", "🦋"}));
}
}  // namespace
}  // namespace viceroy::kernel
