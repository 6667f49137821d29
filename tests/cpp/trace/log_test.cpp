#include "trace/log.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <nlohmann/json.hpp>

#include "trace/file.hpp"
#include "trace/save.hpp"

namespace viceroy::trace {
namespace {
namespace fs = std::filesystem;
using nlohmann::json;
using Texts = std::vector<std::string>;

void add(Log& log, std::string_view text, std::uint8_t kind = 9) {
  log.append(kind, std::array{text});
}

class TraceLog : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = fs::temp_directory_path() / "trace-test-XXXXXX";
    ASSERT_NE(::mkdtemp(name.data()), nullptr);
    root = name;
  }
  void TearDown() override { fs::remove_all(root); }

  /// The first field of each record that a trace saved now holds, after the manifest.
  Texts saved(std::optional<Position> until = std::nullopt) {
    manifest = save(root / "log", root / "out.vtrace", {{"asked", true}}, until);
    const std::string file = os::Fd::open(root / "out.vtrace", O_RDONLY).read_all();
    Reader reader(file, 1 << 30);
    EXPECT_EQ(json::parse(split_fields(reader.next()->body).at(0)), manifest);
    Texts texts;
    while (const auto record = reader.next())
      texts.emplace_back(record->kind == gap_kind ? "gap" : split_fields(record->body).at(0));
    return texts;
  }

  fs::path root;
  json manifest;
};

TEST_F(TraceLog, AnIdleLogHoldsOnePage) {
  Log log(root / "log", {});
  add(log, "constructor");
  EXPECT_EQ(log.reserved(), 4096);
}

TEST_F(TraceLog, WritesOverARetiredPartUnlessItIsBeingRead) {
  const auto inode = [&](const char* name) {
    struct stat status{};
    return ::stat((root / "log" / name).c_str(), &status) == 0 ? status.st_ino : 0;
  };
  Log log(root / "log", {});
  const std::string first(1 << 20, 'a');
  const std::string second(1 << 19, 'b');
  add(log, first);
  const os::Fd held = os::Fd::open(root / "log/1-0.segment", O_RDONLY);  // So is its number.
  const auto original = inode("1-0.segment");
  log.retire_part(log.begin_part() - 1);
  add(log, second);
  EXPECT_EQ(inode("2-0.segment"), original);
  EXPECT_TRUE(saved() == (Texts{"gap", second}));

  const std::vector<Segment> read = read_log(root / "log");
  log.retire_part(log.begin_part() - 1);
  add(log, first);
  EXPECT_NE(inode("3-0.segment"), original);
  EXPECT_TRUE(read.at(0).records.ends_with(second));

  log.retire_part(log.begin_part() - 1);
  log.drop_part(3);
  EXPECT_TRUE(fs::is_empty(root / "log"));
}

TEST_F(TraceLog, SavesThePreambleThenThePartsThatAreLeft) {
  Log log(root / "log", {});
  const std::string large(100'000, 'x');
  add(log, "head");
  const std::uint32_t middle = log.begin_part();
  add(log, large);
  log.begin_part();
  add(log, "tail");
  add(log, large);
  log.append_to_preamble(manifest_kind, std::array{std::string_view(R"({"a": {"b": 1}})")});
  log.append_to_preamble(manifest_kind, std::array{std::string_view(R"({"a": {"c": 2}})")});
  log.append_to_preamble(9, std::array{std::string_view("source")});
  const std::uint64_t before = log.reserved();
  log.drop_part(middle);
  EXPECT_LT(log.reserved(), before - large.size());
  EXPECT_TRUE(saved() == (Texts{"source", "head", "gap", "tail", large}));
  EXPECT_EQ(manifest, json::parse(R"({"a": {"b": 1, "c": 2}, "asked": true})"));
  EXPECT_EQ(fs::status(root / "out.vtrace").permissions(), fs::perms(0600));
}

TEST_F(TraceLog, EndsAtAFailureThatTheActorOutlived) {
  Log log(root / "log", {});
  add(log, R"({"type": "KeyError"})", failure_kind);
  const Position failed = log.position();
  add(log, "later");
  log.begin_part();
  add(log, "later still");
  EXPECT_EQ(saved(failed).size(), 1);
  EXPECT_EQ(manifest["failure"]["type"], "KeyError");
  EXPECT_EQ(saved().size(), 3);
  EXPECT_FALSE(manifest.contains("failure"));
  log.drop_part(failed.part);
  EXPECT_THROW(saved(failed), std::runtime_error);
}

TEST_F(TraceLog, ARecordOverALimitLeavesTheLogAsItWas) {
  Log other(root / "other", {});
  add(other, std::string(3 << 20, 'x'));
  Log log(root / "log", {.budget = 3 << 20, .host_quota = 4 << 20, .host_directory = root});
  add(log, "before");
  EXPECT_THROW(add(log, std::string(3 << 20, 'x')), OverLimit);
  EXPECT_THROW(add(log, std::string(2 << 20, 'x')), OverLimit);
  add(log, "after");
  EXPECT_EQ(saved(), (Texts{"before", "after"}));
}

TEST_F(TraceLog, DiskThatCannotBeReservedIsAnError) {
  const auto fill = [&] {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit{8192, 8192};
    ::setrlimit(RLIMIT_FSIZE, &limit);
    Log log(root / "log", {});
    try {
      add(log, std::string(20'000, 'x'));
    } catch (const std::system_error&) {
      ::_exit(7);
    }
  };
  EXPECT_EXIT(fill(), testing::ExitedWithCode(7), "");
}

TEST_F(TraceLog, IsConsistentWhileItsWriterRunsAndAfterSigkill) {
  const auto [ready, tell] = os::make_pipe();
  const pid_t writer = ::fork();
  if (writer == 0) {
    Log log(root / "log", {});
    for (int count = 0;; ++count) {
      add(log, std::to_string(count));
      if (count % 5000 == 4999)
        if (const std::uint32_t part = log.begin_part(); part > 3) log.retire_part(part - 2);
      if (count == 30'000) tell.write_all("!");
    }
  }
  char byte = 0;
  ASSERT_EQ(::read(ready.get(), &byte, 1), 1);
  const auto check = [&] {
    const Texts texts = saved();
    int expected = 0;
    for (std::size_t index = 0; index < texts.size(); ++index) {
      if (texts[index] == "gap") {
        expected = std::stoi(texts.at(index + 1));
        ASSERT_EQ(expected % 5000, 0);
      } else {
        ASSERT_EQ(texts[index], std::to_string(expected++));
      }
    }
    EXPECT_GT(expected, 30'000);
  };
  for (int round = 0; round < 10; ++round) EXPECT_NO_THROW(check());
  ::kill(writer, SIGKILL);
  ::waitpid(writer, nullptr, 0);
  check();
}
}  // namespace
}  // namespace viceroy::trace
