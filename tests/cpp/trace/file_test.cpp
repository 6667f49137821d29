#include "trace/file.hpp"

#include <gtest/gtest.h>

#include <array>
#include <random>

namespace viceroy::trace {
namespace {
using Contents = std::vector<std::pair<int, std::vector<std::string>>>;

std::string write(const Contents& contents, std::uint32_t version = format_version) {
  std::string file;
  Writer writer([&](std::string_view bytes) { file += bytes; }, "9.1.0", version);
  for (const auto& [kind, fields] : contents)
    writer.add(static_cast<std::uint8_t>(kind),
               std::vector<std::string_view>(fields.begin(), fields.end()));
  writer.finish();
  return file;
}

Contents read(std::string_view file, std::uint64_t largest_record = 1 << 30) {
  Contents contents;
  Reader reader(file, largest_record);
  while (const auto record = reader.next()) {
    const auto fields = split_fields(record->body);
    contents.emplace_back(record->kind, std::vector<std::string>(fields.begin(), fields.end()));
  }
  return contents;
}

std::string refusal(std::string_view file, std::uint64_t largest_record = 1 << 30) {
  try {
    read(file, largest_record);
  } catch (const Unusable& error) {
    return error.what();
  }
  return "accepted";
}

std::string noise(std::size_t size) {
  std::mt19937 random(1);
  std::string bytes(size, 0);
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

const Contents small = {{manifest_kind, {"{}"}}, {9, {"step", "", noise(200)}}, {gap_kind, {}}};

TEST(TraceFile, GivesBackRecordsThatSpanBlocks) {
  const Contents contents = {{7, {"a"}}, {8, {noise(3 << 20), "b"}}, {9, {}}};
  EXPECT_TRUE(read(write(contents)) == contents);
}

TEST(TraceFile, RefusesEveryTruncation) {
  const std::string file = write(small);
  ASSERT_EQ(read(file), small);
  EXPECT_EQ(refusal(""), "it is empty");
  for (std::size_t size = 1; size < file.size(); ++size)
    EXPECT_EQ(refusal(file.substr(0, size)), "it is cut off: copy it again") << size;
}

TEST(TraceFile, RefusesEveryFlippedBitBeforeGivingARecord) {
  const std::string file = write(small);
  for (std::size_t bit = 0; bit < file.size() * 8; ++bit) {
    std::string damaged = file;
    damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ 1 << bit % 8);
    EXPECT_THROW(Reader(damaged, 1 << 30), Unusable) << bit;
  }
}

TEST(TraceFile, RefusesBytesAfterItsEnd) {
  EXPECT_EQ(refusal(write(small) + "x"), "it is damaged: block 1 ends it, yet more follows");
}

TEST(TraceFile, NamesTheReleaseThatANewerFormatNeeds) {
  EXPECT_EQ(refusal(write(small, 3)),
            "it has trace format 3 and this Viceroy reads up to format 2: it needs Viceroy 9.1.0");
}

TEST(TraceFile, RefusesARecordOverTheMemoryLimit) {
  EXPECT_EQ(refusal(write({{9, {std::string(2000, 0)}}}), 1000),
            "it has a record of 2008 bytes, and the limit on this machine is 1000");
}

TEST(TraceFile, RefusesSizesThatLie) {
  const auto with_words = [](std::array<std::uint64_t, 2> words) {
    std::string file;
    Writer writer([&](std::string_view bytes) { file += bytes; }, "");
    writer.add_encoded({reinterpret_cast<const char*>(words.data()), sizeof words});
    writer.finish();
    return refusal(file);
  };
  EXPECT_EQ(with_words({1 << 28, 0}), "it is damaged: its last record is incomplete");
  EXPECT_EQ(with_words({8 << 8, ~0ULL}), "it is damaged: a field runs past the end of its record");
}
}  // namespace
}  // namespace viceroy::trace
