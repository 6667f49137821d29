#include "host/oom_kills.hpp"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

namespace viceroy::host {
namespace {
bool none_dying() { return false; }
bool one_dying() { return true; }

TEST(OomKills, EachKillExplainsOneDeath) {
  OomKills kills(7);
  EXPECT_FALSE(kills.claim(7));
  EXPECT_TRUE(kills.claim(9));
  kills.expire(9, none_dying);
  EXPECT_TRUE(kills.claim(9));
  EXPECT_FALSE(kills.claim(9));
}

TEST(OomKills, AKillOfAnotherProcessExplainsNoLaterDeath) {
  OomKills kills(0);
  kills.expire(1, none_dying);
  kills.expire(1, none_dying);
  EXPECT_FALSE(kills.claim(1));
  EXPECT_TRUE(kills.claim(2));
}

TEST(OomKills, AKillIsKeptWhileAProcIsDying) {
  OomKills kills(0);
  for (int second = 0; second < 60; ++second) kills.expire(1, one_dying);
  EXPECT_TRUE(kills.claim(1));
}

TEST(OomKills, AProcessIsBeingKilledUntilItIsReaped) {
  const pid_t child = ::fork();
  if (child == 0)
    while (true) ::pause();
  ASSERT_GT(child, 0);
  EXPECT_FALSE(is_being_killed(child));
  ::kill(child, SIGKILL);
  siginfo_t ended{};
  ::waitid(P_PID, child, &ended, WEXITED | WNOWAIT);
  EXPECT_TRUE(is_being_killed(child));
  ::waitpid(child, nullptr, 0);
  EXPECT_FALSE(is_being_killed(child));
}
}  // namespace
}  // namespace viceroy::host
