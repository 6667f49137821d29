#include "trace/interpose.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <thread>

namespace viceroy::trace {
namespace {
// The streams of the C++ library open their files from a shared library, as a user's libraries do.

std::string new_file(const std::string& name, const std::string& text) {
  const std::string path = testing::TempDir() + name + std::to_string(::getpid());
  std::ofstream(path) << text;
  return path;
}

std::string read(const std::string& path) {
  std::string text;
  std::ifstream(path) >> text;
  return text;
}

TEST(Interpose, RemembersWhatAWatchedThreadOpensToRead) {
  const std::string path = new_file("watched", "text");
  interpose();
  std::thread([&] {
    watch_this_thread();
    EXPECT_EQ(read(path), "text");
    read("/proc/self/stat");
    std::ofstream(path) << "new";
    std::thread([&] { EXPECT_EQ(read(path), "new"); }).join();
    EXPECT_EQ(take_opened_files(), std::vector{path});
    EXPECT_FALSE(has_opened_files());
  }).join();
  std::filesystem::remove(path);
}

TEST(Interpose, RedirectsAPathOnAnyThread) {
  const std::string path = new_file("shadow", "copy");
  redirect_paths([](const char* given, Access access) -> std::string {
    const std::string_view name = given;
    return access == Access::read && name.starts_with("/gone") ? given + 5 : given;
  });
  interpose();
  std::thread([&] { EXPECT_EQ(read("/gone" + path), "copy"); }).join();
  redirect_paths(nullptr);
  EXPECT_EQ(read("/gone" + path), "");
  std::filesystem::remove(path);
}
}  // namespace
}  // namespace viceroy::trace
