#include <gtest/gtest.h>

#include <random>
#include <sstream>

#include "stacks/differences.hpp"
#include "stacks/fold.hpp"
#include "stacks/tree.hpp"

namespace viceroy::stacks {
namespace {
const Folders folders{"/env/lib/site-packages/viceroy/", "/env/lib/"};

/// Each word is a frame, whose first letter says whose: Viceroy's, the standard library's, torch's,
/// a native library's, or the user's. "word:7" is at line 7.
Stack stack_of(const std::string& words, Stack stack = {}) {
  const std::map<char, std::string> files{{'v', folders.viceroy + "x.py"},
                                          {'s', "/env/lib/threading.py"},
                                          {'B', "/env/lib/multiprocessing/process.py"},
                                          {'t', "/env/lib/site-packages/torch/x.py"},
                                          {'n', "/lib/libc.so"},
                                          {'u', "train.py"}};
  std::istringstream stream(words);
  for (std::string word; stream >> word;) {
    const std::size_t colon = word.find(':');
    const int line = colon == std::string::npos ? 1 : std::stoi(word.substr(colon + 1));
    stack.frames.push_back({word.substr(0, colon), files.at(word[0]), line, word[0] == 'n'});
  }
  return stack;
}

std::string folded(const std::string& words, Kind kind = Kind::thread) {
  Stack stack = stack_of(words, {.kind = kind});
  fold(stack, folders);
  std::string text = stack.hosted ? "hosted:" : "";
  for (const Frame& frame : stack.frames) text += " " + frame.function;
  return text;
}

TEST(Fold, KeepsWhatTheUserRuns) {
  EXPECT_EQ(folded("s1 v1 s2 v2 u1 s3 t1 v3 s4 n1 t2"), "hosted: u1 s3 t1 n1 t2");
  EXPECT_EQ(folded("s1 v1 u1 v2 s2"), "hosted: u1");
  EXPECT_EQ(folded("s1 v1 s2 n1"), "hosted:");
  EXPECT_EQ(folded("s1 s2 u1 s3"), " u1 s3");
  EXPECT_EQ(folded("s1 s2"), " s1 s2");
  EXPECT_EQ(folded("v1 u1 t1 BaseProcess._bootstrap s1 t2 u2", Kind::child), " t2 u2");
}

TEST(Fold, KeepsLocalsWithTheirFrames) {
  Stack stack = stack_of("v1 u1 v2 u2", {.locals = {{0, "a"}, {1, "b"}, {2, "c"}, {3, "d"}}});
  fold(stack, folders);
  EXPECT_EQ(stack.locals, (std::vector<Local>{{0, "b"}, {1, "d"}}));
}

TEST(Lead, IsTheGilKeeperOrElseAnEndpoint) {
  const std::vector<pid_t> actors{7};
  ProcStacks proc{.stacks = {stack_of("u1", {.tid = 5}), stack_of("", {.tid = 7, .hosted = true}),
                             stack_of("u2", {.kind = Kind::task, .tid = 7})}};
  EXPECT_EQ(lead(proc, actors), nullptr);
  proc.stacks.push_back(stack_of("u3", {.kind = Kind::task, .tid = 7, .hosted = true}));
  EXPECT_EQ(lead(proc, actors), &proc.stacks[3]);
  proc.stacks[1] = stack_of("u4", {.tid = 7});
  EXPECT_EQ(lead(proc, actors), &proc.stacks[1]);
  proc.stacks[0].state = State::holding_gil;
  EXPECT_EQ(lead(proc, actors), &proc.stacks[0]);
}

/// Each group with its counts, in a form that does not depend on how nodes were numbered.
auto contents(const Merged& merged) {
  std::map<std::tuple<bool, std::string, State, std::vector<Frame>>, std::map<Rank, long>> found;
  for (const auto& [key, group] : merged.groups)
    for (const Rank rank : group.ranks.ranks())
      found[{key.lead, key.name, key.state, merged.tree.frames(key.node)}][rank] =
          group.count(rank);
  return found;
}

TEST(Merged, IsTheSameHoweverRanksAreSpreadOverAgents) {
  std::mt19937 random(1);
  const auto any_stack = [&] {
    std::string words;
    for (auto depth = random() % 3 + 1; depth > 0; --depth) words += random() % 2 ? "u1 " : "u2 ";
    return stack_of(words, {.state = static_cast<State>(random() % 4)});
  };
  Merged whole;
  std::vector<Merged> agents(5);
  for (int sample = 0; sample < 400; ++sample) {
    const ProcStacks proc{.stacks = {any_stack(), any_stack()}};
    whole.add(sample % 50, proc, &proc.stacks[0]);
    agents[random() % agents.size()].add(sample % 50, proc, &proc.stacks[0]);
  }
  Merged joined;
  for (const Merged& agent : agents) joined.merge(agent);
  EXPECT_EQ(contents(joined), contents(whole));
  EXPECT_EQ(joined.tree.nodes().size(), 2 + 4 + 8);
}

TEST(Merged, DoesNotSplitGroupsByHelperThreadsOrByPolling) {
  Merged merged;
  for (Rank rank = 0; rank < 4; ++rank) {
    ProcStacks proc{.stacks = {stack_of("u1", {.state = rank ? State::waiting : State::running})}};
    if (rank % 2) proc.stacks.push_back(stack_of("u2", {.name = "Thread-" + std::to_string(rank)}));
    merged.add(rank, proc, &proc.stacks[0]);
  }
  ASSERT_EQ(merged.groups.size(), 2);
  EXPECT_EQ(merged.groups.begin()->first.name, "Thread-#");
  EXPECT_EQ(merged.groups.begin()->second.ranks.to_string(), "1,3");
  EXPECT_EQ(merged.groups.rbegin()->second.ranks.to_string(), "0-3");
  EXPECT_EQ(merged.groups.rbegin()->second.running.to_string(), "0");
}

void sample(Merged& profile, Rank rank, const std::string& words, int times) {
  const Stack stack = stack_of(words);
  while (times-- > 0) profile.add_lead(rank, {}, &stack);
}

TEST(Differences, NameTheFunctionWhenTimeIsSpreadOverItsLines) {
  Merged profile;
  for (Rank rank = 0; rank < 8; ++rank) {
    sample(profile, rank, "u_step:1 t_forward", 100);
    if (rank != 5) sample(profile, rank, "u_step:3 t_reduce", 100);
  }
  sample(profile, 5, "u_step:2 u_load:10", 50);
  sample(profile, 5, "u_step:2 u_load:11", 50);
  const auto found = find_differences(profile);
  ASSERT_EQ(found.size(), 1);
  EXPECT_EQ(found[0].ranks.to_string(), "5");
  EXPECT_EQ(found[0].frames, stack_of("u_step:2 u_load:0").frames);
  EXPECT_DOUBLE_EQ(found[0].share, 0.5);
  EXPECT_DOUBLE_EQ(found[0].others_share, 0);
}

TEST(Differences, DescribeBothSidesOfTwoRanks) {
  Merged profile;
  sample(profile, 0, "u_step:3", 50);
  sample(profile, 1, "", 50);
  const auto found = find_differences(profile);
  ASSERT_EQ(found.size(), 2);
  EXPECT_EQ(found[0].frames.size() + found[1].frames.size(), 1);
}

TEST(Differences, AreNotFoundInSamplingNoise) {
  std::mt19937 random(2);
  Merged profile;
  for (Rank rank = 0; rank < 256; ++rank)
    for (int time = 0; time < 100; ++time)
      sample(profile, rank, "u_step:" + std::to_string(random() % 4 + 1), 1);
  EXPECT_TRUE(find_differences(profile).empty());
}
}  // namespace
}  // namespace viceroy::stacks
