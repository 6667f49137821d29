#include "wire/body.hpp"

#include <gtest/gtest.h>
#include <sys/stat.h>

namespace viceroy::wire {
namespace {
ino_t file_of(const Body& body) {
  struct stat status{};
  ::fstat(body.file().get(), &status);
  return status.st_ino;
}

TEST(Body, KeepsItsPartsAligned) {
  for (const std::size_t size : {std::size_t{5}, Body::largest_inline + 1}) {
    const std::string large(size, 'x');
    const std::vector<std::string_view> given{"a", large, "", "end"};
    const Body body(given);
    const auto parts = body.parts();
    ASSERT_EQ(parts.size(), given.size());
    for (std::size_t i = 0; i < parts.size(); ++i) {
      EXPECT_EQ(std::string_view(parts[i].data(), parts[i].size()), given[i]);
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(parts[i].data()) % Body::alignment, 0U);
    }
  }
}

TEST(Body, AFileIsWrittenAgainOnlyOnceNobodyMapsIt) {
  constexpr std::size_t size = 3 << 20;
  auto first = std::make_unique<Body>(std::string(size, 'a'));
  const ino_t file = file_of(*first);
  first->close_file();
  const Body second(std::string(size, 'b'));
  EXPECT_NE(file_of(second), file);
  EXPECT_EQ(first->text(), std::string(size, 'a'));
  first.reset();
  EXPECT_EQ(file_of(Body(std::string(size, 'c'))), file);
}

TEST(Body, RefusesSizesPastItsLimit) {
  EXPECT_THROW(Body::block_size({Body::largest, 1}), std::length_error);
  EXPECT_THROW(Body::block_size({1, ~std::uint64_t{0}}), std::length_error);
}
}  // namespace
}  // namespace viceroy::wire
