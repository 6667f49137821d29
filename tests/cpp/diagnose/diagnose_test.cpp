// Jobs that one machine cannot run: on GPUs, on many hosts, and with thousands of ranks.
#include "diagnose/diagnose.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <csignal>
#include <random>

#include "diagnose/ring_text.hpp"

namespace viceroy::diagnose {
namespace {
using Ranks = std::vector<Rank>;
using Name = decltype(Entry::name);
using Detail = decltype(Entry::detail);

constexpr std::uint32_t kWorld = 1;
constexpr std::uint32_t kTrainLine = 1;

/// A mesh whose ranks are all in the endpoint "train", with a world group.
class DiagnoseTest : public testing::Test {
 protected:
  void make_mesh(Rank size, bool on_device) {
    on_device_ = on_device;
    job = {.focus = "trainers"};
    job.sites.push_back({.frames = {{.place = "train.py:14", .source = "loss.backward()"}}});
    for (Rank rank = 0; rank < size; ++rank) {
      Proc proc{.mesh = "trainers", .rank = rank, .host = "node" + std::to_string(rank / 8)};
      proc.now = 1000;
      proc.actors.push_back({.mesh = "trainers", .rank = rank, .endpoint = "train", .seconds = 5});
      proc.actors[0].thread = {.frames = {{.place = "train.py:20"}}, .ran = true};
      job.procs.push_back(proc);
    }
    add_group({0, size});
  }

  std::uint32_t add_group(RankSet::Run ranks, Rank stride = 1) {
    const auto subject = static_cast<std::uint32_t>(job.groups.size());
    Group group{.name = std::to_string(subject - 1), .address = "node0:29500", .timeout = 600};
    if (subject == kWorld) group.name = "world";
    group.world_size = std::ssize(job.procs);
    for (Rank rank = ranks.begin; rank < ranks.end; rank += stride) {
      group.ranks.insert(rank);
      proc(rank).ledger.groups.push_back(
          {.subject = subject, .peer = static_cast<int>(rank), .state = State::finished});
    }
    job.groups.push_back(group);
    return subject;
  }

  Proc& proc(Rank rank) { return job.procs.at(static_cast<std::size_t>(rank)); }

  Entry& all_reduce(Rank rank, State state, double begun, double ended = 0,
                    std::uint32_t group = kWorld) {
    Ledger& ledger = proc(rank).ledger;
    Entry& making = *std::ranges::find(ledger.groups, group, &Entry::subject);
    return ledger.collectives.emplace_back(
        Entry{.sequence = ++making.sequence,
              .begun = begun,
              .ended = ended,
              .device_seconds = static_cast<float>(ended - begun),
              .subject = group,
              .site = kTrainLine,
              .state = state,
              .on_device = on_device_,
              .name = Name("all_reduce"),
              .detail = Detail("float32[4]")});
  }

  /// Steps in which each rank works for `work(rank, step)` and then waits for the last.
  template <typename Work>
  void train(int steps, Work work) {
    double time = 900;
    for (int step = 0; step < steps; ++step) {
      std::vector<double> arrivals;
      arrivals.reserve(job.procs.size());
      for (const Proc& each : job.procs) arrivals.push_back(time + work(each.rank, step));
      time = std::ranges::max(arrivals) + 0.001;
      for (const Proc& each : job.procs) {
        const double clock = 0.7 * static_cast<double>(each.rank / 8);  // NOLINT: by host.
        all_reduce(each.rank, State::finished,
                   arrivals[static_cast<std::size_t>(each.rank)] + clock, time + clock);
      }
    }
  }

  void expect_first(Kind kind, const Ranks& culprits, const std::vector<std::string>& phrases) {
    findings = diagnose(job).findings;
    ASSERT_FALSE(findings.empty());
    const Finding& first = findings[0];
    EXPECT_EQ(first.kind, kind) << first.message;
    Ranks ranks;
    for (const Proc* culprit : first.culprits) ranks.push_back(culprit->rank);
    EXPECT_EQ(ranks, culprits) << first.message;
    for (const std::string& phrase : phrases)
      EXPECT_NE(first.message.find(phrase), std::string::npos) << first.message;
  }

  Evidence job;
  std::vector<Finding> findings;

 private:
  bool on_device_ = false;
};

TEST_F(DiagnoseTest, BlamesTheStreamThatIsBehindThoughItsPythonIsFurthestAhead) {
  make_mesh(4, true);
  for (Rank rank = 0; rank < 4; ++rank) all_reduce(rank, State::finished, 979, 980);
  for (const Rank rank : {0, 1, 3}) all_reduce(rank, State::waiting, 981);
  for (int queued = 0; queued < 5; ++queued) all_reduce(2, State::issued, 981);
  expect_first(Kind::stuck, {2}, {"all_reduce #2", "stream", "train.py:14"});
  EXPECT_EQ(findings.size(), 1);
}

TEST_F(DiagnoseTest, BlamesTheNetworkWhenAllEnteredAndNoneFinished) {
  make_mesh(4, true);
  for (Rank rank = 0; rank < 4; ++rank) all_reduce(rank, State::waiting, 940);
  expect_first(Kind::stuck, {}, {"network or the driver"});
  proc(3).ledger.collectives[0].begun = 999;  // It has only just arrived.
  EXPECT_TRUE(diagnose(job).findings.empty());
}

TEST_F(DiagnoseTest, BlamesARankThatWasStoppedBeforeItCouldWriteItsEntry) {
  make_mesh(4, false);
  for (Rank rank = 0; rank < 4; ++rank) all_reduce(rank, State::waiting, 940);
  proc(1).ledger.collectives.clear();
  proc(1).frozen = true;
  expect_first(Kind::frozen, {1}, {"Ranks 0,2,3 have waited"});
  EXPECT_EQ(findings.size(), 1);
}

TEST_F(DiagnoseTest, WorkQueuedBehindARunningStreamIsHealthy) {
  make_mesh(4, true);
  for (Rank rank = 0; rank < 4; ++rank) {
    all_reduce(rank, State::finished, 999, 999.9);
    all_reduce(rank, State::issued, 995);
  }
  EXPECT_TRUE(diagnose(job).findings.empty());
}

TEST_F(DiagnoseTest, GivesTheAllocatorsFiguresOfARankThatRanOutOfMemory) {
  make_mesh(4, true);
  for (const Rank rank : {0, 2, 3}) all_reduce(rank, State::waiting, 990);
  proc(1).actors[0].endpoint = "";
  proc(1).ledger.calls.push_back({.state = State::failed, .name = Name("train")});
  proc(1).ledger.errors.push_back({.site = kTrainLine,
                                   .name = Name("raised"),
                                   .detail = Detail("CUDA out of memory (78.0 GiB in tensors)")});
  expect_first(Kind::missing_from_collective, {1}, {"78.0 GiB in tensors", "failed in train"});
}

TEST_F(DiagnoseTest, DoesNotBlameTheLineThatNoticedADeviceSideAssert) {
  make_mesh(4, true);
  for (const Rank rank : {0, 2, 3}) all_reduce(rank, State::waiting, 990);
  proc(1).ledger.alarms.push_back(
      {.site = kTrainLine, .name = Name("device"), .detail = Detail("a device-side assert")});
  expect_first(Kind::dead, {1}, {"device-side assert", "an earlier one", "CUDA_LAUNCH_BLOCKING"});
}

TEST_F(DiagnoseTest, AnXidErrorExplainsACollectiveThatAllEntered) {
  make_mesh(16, true);
  for (Rank rank = 0; rank < 16; ++rank) all_reduce(rank, State::waiting, 900);
  proc(9).ledger.alarms.push_back({.name = Name("device"), .detail = Detail("Xid 79")});
  expect_first(Kind::dead, {9}, {"Xid 79", "host node1", "Ranks 0-8,10-15 have waited"});
  EXPECT_EQ(findings.size(), 1);
}

TEST_F(DiagnoseTest, FoldsAbortsUnderTheRankThatWasKilledForMemory) {
  make_mesh(4, true);
  for (const Rank rank : {0, 1, 2}) {
    all_reduce(rank, State::waiting, 990);
    proc(rank).death = {.signal = SIGABRT, .time = 995};
  }
  proc(3).death = {.signal = SIGKILL, .time = 991, .peak_memory = 60L << 30, .oom_killer = true};
  expect_first(Kind::dead, {3},
               {"SIGKILL", "OOM killer", "60 GiB", "Ranks 0-2 failed because of it"});
  EXPECT_EQ(findings.size(), 1);
}

TEST_F(DiagnoseTest, FollowsAChainOfSubgroupsToItsRootAmongThousandsOfRanks) {
  constexpr Rank size = 2048;
  constexpr Rank culprit = 1337;
  make_mesh(size, true);
  for (Rank first = 0; first < size; first += 8) {
    const std::uint32_t group = add_group({first, first + 8});
    const bool held = first / 8 == culprit / 8;
    for (Rank rank = first; rank < first + 8; ++rank) {
      if (rank != culprit)
        all_reduce(rank, held ? State::waiting : State::finished, 980, 981, group);
      if (!held) all_reduce(rank, State::waiting, 982);
    }
  }
  proc(culprit).actors[0].endpoint = "";
  expect_first(Kind::missing_from_collective, {culprit}, {"group of ranks 1336-1343"});
  ASSERT_EQ(findings.size(), 1);
  EXPECT_EQ(findings[0].victims.size(), size - 1);
}

TEST_F(DiagnoseTest, FindsAStragglerWhateverTheHostsClocksSay) {
  for (const bool on_device : {false, true}) {
    make_mesh(32, on_device);
    train(20, [](Rank rank, int) { return rank == 19 ? 0.13 : 0.1; });
    expect_first(Kind::straggler, {19}, {"30 ms a step", "23%"});
  }
}

TEST_F(DiagnoseTest, DoesNotBlameARankThatIsLateBecauseItWaitedInAnotherGroup) {
  make_mesh(4, false);
  const std::array pairs{add_group({0, 2}), add_group({2, 4})};
  const std::array columns{add_group({0, 4}, 2), add_group({1, 4}, 2)};
  for (int step = 0; step < 20; ++step) {
    const double start = 900 + 0.151 * step;
    for (const std::size_t rank : {0U, 1U, 2U, 3U}) {
      const double paired = start + (rank < 2 ? 0.1 : 0.15);
      all_reduce(static_cast<Rank>(rank), State::finished, start + (rank == 3 ? 0.15 : 0.1), paired,
                 pairs[rank / 2]);
      all_reduce(static_cast<Rank>(rank), State::finished, paired, start + 0.151,
                 columns[rank % 2]);
    }
  }
  expect_first(Kind::straggler, {3}, {"group of ranks 2,3"});
  EXPECT_EQ(findings.size(), 1);
}

TEST_F(DiagnoseTest, WaitingForACpuIsAFaultOnlyWhereOneRankAloneDoesIt) {
  const auto starve = [&](Rank rank, double seconds_a_step) {
    double total = 0;
    for (Entry& entry : proc(rank).ledger.collectives) entry.starved = total += seconds_a_step;
  };
  make_mesh(4, false);
  train(30, [](Rank rank, int) { return rank == 1 ? 0.2 : 0.15; });
  starve(1, 0.1);
  expect_first(Kind::straggler, {1}, {"waiting for a CPU"});
  for (const Rank rank : {0, 2, 3}) starve(rank, 0.05);
  EXPECT_TRUE(diagnose(job).findings.empty());
}

TEST_F(DiagnoseTest, ALongCallIntoCOnEveryRankIsWorkUntilItIsVeryLong) {
  make_mesh(4, false);
  for (Proc& each : job.procs) each.actors[0].thread.holds_gil = true;
  EXPECT_TRUE(diagnose(job).findings.empty());
  for (Proc& each : job.procs) each.actors[0].seconds = 100;
  expect_first(Kind::stuck, {}, {"holding the GIL at train.py:20"});
}

TEST_F(DiagnoseTest, AFewStepsAreEnoughOnlyOnAQuietHost) {
  make_mesh(4, false);
  train(8, [](Rank rank, int) { return rank == 0 ? 0.025 : 0.005; });
  expect_first(Kind::straggler, {0}, {"20 ms a step"});
  double total = 0;
  for (Entry& entry : proc(0).ledger.collectives) entry.starved = total += 0.05;
  EXPECT_TRUE(diagnose(job).findings.empty());
}

TEST_F(DiagnoseTest, JitterAndOneLongStepAreNoStraggler) {
  for (const Rank size : {2, 3, 8, 64}) {
    for (unsigned seed = 0; seed < 20; ++seed) {
      std::mt19937 random(seed);
      std::normal_distribution<double> work(0.1, 0.005);
      make_mesh(size, seed % 2 == 0);
      train(30,
            [&](Rank rank, int step) { return work(random) + (rank == 0 && step == 9 ? 20 : 0); });
      for (const Finding& finding : diagnose(job).findings) ADD_FAILURE() << finding.message;
    }
  }
}

TEST_F(DiagnoseTest, JobsThatShareAPortOnDifferentHostsAreKeptApart) {
  make_mesh(2, false);
  for (const Rank rank : {0, 1}) all_reduce(rank, State::finished, 990, 991);
  for (const Rank rank : {0, 1}) {
    Proc other = proc(rank);
    other.mesh = "others";
    other.proc_mesh_id = 1;
    other.ledger.collectives[0].detail = Detail("int64[9]");
    job.procs.push_back(other);
  }
  EXPECT_TRUE(diagnose(job).findings.empty());
}

TEST_F(DiagnoseTest, RanksInOnlyOneOfTwoGroupsHaveNoSayInTheirOrder) {
  make_mesh(8, false);
  const std::uint32_t few = add_group({0, 4}), many = add_group({1, 8});
  for (Rank rank = 0; rank < 8; ++rank)
    all_reduce(rank, State::waiting, 990, 0, rank < 4 && rank != 2 ? few : many);
  expect_first(Kind::call_cycle, {2}, {"another order"});
  EXPECT_EQ(findings.size(), 1);
}

TEST_F(DiagnoseTest, OfAnAllToAllsPairsTheRankThatIsInAllIsBlamed) {
  make_mesh(4, true);
  for (Rank rank = 0; rank < 4; ++rank) {
    Entry& entry = all_reduce(rank, State::finished, 990, 991);
    entry.name = Name("all_to_all");
    entry.sent = entry.received = {2, 2, 2, 2};
  }
  EXPECT_TRUE(diagnose(job).findings.empty());
  proc(1).ledger.collectives[0].received = {3, 2, 2, 1};
  expect_first(Kind::collective_mismatch, {1}, {"rank 0 sent 2 elements", "expected 3"});
}

TEST_F(DiagnoseTest, AJobInWhichNothingMovesIsAFindingOnceThatHasLasted) {
  make_mesh(4, false);
  for (Proc& each : job.procs) {
    each.watched = 1.5;
    each.actors[0].thread = {.frames = {{.place = "train.py:20", .doing = Doing::sleeping}}};
  }
  EXPECT_TRUE(diagnose(job).still && diagnose(job).findings.empty());
  for (Proc& each : job.procs) each.actors[0].seconds = 40;
  expect_first(Kind::stuck, {}, {"ranks 0-3 are asleep at train.py:20"});
  proc(3).actors[0].thread.ran = true;
  EXPECT_TRUE(diagnose(job).findings.empty());
}

TEST_F(DiagnoseTest, AWorldIsNotShortOfRanksWhileAChildMayBecomeOne) {
  make_mesh(3, false);
  job.procs.resize(1);
  proc(0).watched = 1.5;
  proc(0).actors[0].seconds = 100;
  proc(0).ledger.groups[0] = {.begun = 950,
                              .subject = kWorld,
                              .peer = 0,
                              .state = State::waiting,
                              .name = Name("init_process_group")};
  expect_first(Kind::missing_from_collective, {}, {"world_size=3", "ranks 1,2 have not"});
  proc(0).children = {{.ran = true}};
  EXPECT_TRUE(diagnose(job).findings.empty());
}

TEST_F(DiagnoseTest, AThreadThatListensHoldsNobodyUpUntilItIsJoined) {
  make_mesh(2, false);
  proc(1).actors[0].endpoint = "";
  proc(1).actors[0].thread = {};
  proc(0).threads = {{.frames = {{.place = "train.py:14"}}, .id = 7, .name = "listener"}};
  proc(0).ledger.collectives.push_back({.begun = 900,
                                        .subject = kWorld,
                                        .peer = 1,
                                        .thread = 7,
                                        .state = State::waiting,
                                        .name = Name("recv")});
  EXPECT_TRUE(diagnose(job).findings.empty());
  proc(0).actors[0].thread.awaits = 7;
  expect_first(Kind::missing_from_collective, {1}, {"recv from rank 1", "thread `listener`"});
}

TEST(DiagnoseJsonTest, ReadsRingsWithEscapesAndFieldsThatItDoesNotKnow) {
  const WithoutRings parts = take_rings(
      R"({"a": "\"ledger\": {", "ledger": {"definitions": [{"b": "]}"}], "errors": [)"
      R"([1, 2.5, 3e0, 0, 0, 0, 4, 5, 6, -1, 7, 2, false, "x", "\u00d7\"", 8, "", [9], [], 1, ["]"]])"
      R"(]}, "c": {"ledger": null}})");
  EXPECT_EQ(parts.text,
            R"({"a": "\"ledger\": {", "ledger": {"definitions": [{"b": "]}"}], "errors":0}, )"
            R"("c": {"ledger": null}})");
  const Entry& entry = parts.rings.at(0).at(0);
  EXPECT_EQ(entry.detail.view(), "×\"");
  EXPECT_EQ(entry.begun, 2.5);
  EXPECT_EQ(entry.sent, std::vector<std::int64_t>{9});
}

TEST(DiagnoseJsonTest, RefusesEvidenceThatIsNotWhole) {
  EXPECT_TRUE(diagnose_json(R"({"frames": []})").starts_with(R"({"findings":[],)"));
  EXPECT_THROW(
      diagnose_json(R"({"frames": [], "procs": [{"now": {"ledger": {"groups": [[1]]}}}]})"),
      std::exception);
}
}  // namespace
}  // namespace viceroy::diagnose
