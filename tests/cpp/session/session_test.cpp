#include "session/session.hpp"

#include <gtest/gtest.h>

#include <future>
#include <nlohmann/json.hpp>

namespace viceroy::session {
namespace {
using nlohmann::json;
using Lines = std::vector<std::string>;

/// Keeps what the session sends, as "op mesh ranks".
struct Recorder : Link {
  void send(MeshId mesh, const RankSet& ranks, const json& command) override {
    const std::string op = command["op"];
    const std::string held = op == "hold" ? command["paused"].dump() + " " : "";
    sent.push_back(op + " " + held + std::to_string(mesh) + " " + ranks.to_string());
    last = command;
  }
  void check(Breakpoint&) override {}

  Lines sent;
  json last;
};

class SessionTest : public testing::Test {
 protected:
  SessionTest() {
    session.add_mesh({.name = "controller"});
    session.add_mesh(mesh(7));
  }
  ~SessionTest() override { session.close(); }

  static Mesh mesh(MeshId id) {
    return {.id = id,
            .name = "trainers",
            .labels = {"gpus"},
            .sizes = {4},
            .procs = 3,
            .proc_ranks = {4, 5, 6, 7}};
  }

  /// Waits for the session's thread, by way of a question that it answers itself.
  Lines sent() {
    std::promise<void> done;
    session.query(client, {{99}}, {{"op", "frames"}}, [&](auto&, auto&) { done.set_value(); });
    done.get_future().wait();
    return std::exchange(link->sent, {});
  }

  void stop(MeshId mesh, Rank rank, bool update = false) {
    session.receive(mesh, rank, {{"event", "stopped"}, {"reason", "pause"}, {"update", update}});
  }

  template <typename Kind>
  std::vector<Kind> heard() {
    sent();
    std::vector<Kind> found;
    for (const Event& event : events)
      if (const auto* each = std::get_if<Kind>(&event)) found.push_back(*each);
    return found;
  }

  std::shared_ptr<Recorder> link = std::make_shared<Recorder>();
  std::vector<Event> events;
  Session session{link};
  ClientId client = session.connect([this](const Event& event) { events.push_back(event); });
};

TEST_F(SessionTest, ABreakpointGoesOnlyToItsScope) {
  session.add_mesh(mesh(8));
  session.add_breakpoint(client, {.function = "f", .scope = {"trainers", 7, false, "gpus=1:3"}});
  EXPECT_EQ(sent(), Lines{"set_breakpoint 7 1,2"});
  session.add_breakpoint(client, {.function = "f", .scope = {"", 3, true, "0,7"}});
  EXPECT_EQ(sent(), (Lines{"set_breakpoint 7 3", "set_breakpoint 8 3"}));
}

TEST_F(SessionTest, ALaterMeshOfTheSameNameGetsIt) {
  session.add_breakpoint(client, {.function = "f", .scope = {"trainers", 7, false, "2"}});
  EXPECT_EQ(session.add_mesh(mesh(8)).at(0).at("ranks").dump(), "[[2,3]]");
  EXPECT_TRUE(session.add_mesh({.id = 9, .name = "other"}).empty());
}

TEST_F(SessionTest, OnlyAnEditorStopsTheControllerAndItsLeavingResumesJustThat) {
  const ClientId editor = session.connect({}, {.debugs_controller = true});
  session.add_breakpoint(client, {.function = "f"});
  session.add_breakpoint(editor, {.function = "g"});
  EXPECT_EQ(sent(), (Lines{"set_breakpoint 7 0-3", "set_breakpoint 0 0", "set_breakpoint 7 0-3"}));
  stop(controller_mesh, 0);
  stop(7, 1);
  session.disconnect(editor);
  ASSERT_EQ(session.stops().size(), 1);
  EXPECT_EQ(session.stops()[0].id.mesh, 7);
  ASSERT_EQ(session.breakpoints().size(), 1);
  EXPECT_EQ(session.breakpoints()[0].spec.function, "f");
}

TEST_F(SessionTest, ABadBreakpointIsRefusedAndNeverSent) {
  for (const BreakpointSpec& spec :
       std::vector<BreakpointSpec>{{},
                                   {.file = "a.py", .line = 0},
                                   {.function = "f", .hits = "%0"},
                                   {.function = "f", .scope = {.mesh = "trainers", .ranks = "9"}}})
    EXPECT_EQ(session.add_breakpoint(client, spec).state, Breakpoint::State::refused);
  EXPECT_EQ(sent(), Lines{});
}

TEST_F(SessionTest, ABreakpointIsInstalledOnceEachRankHasAnsweredOrEnded) {
  std::optional<Breakpoint> installed;
  session.add_breakpoint(client, {.file = "a.py", .line = 1, .scope = {.ranks = "0,1"}},
                         [&](const Breakpoint& breakpoint) { installed = breakpoint; });
  sent();
  const json status{{"state", "verified"}, {"line", 5}};
  session.receive(7, 0,
                  {{"event", "answer"}, {"request", link->last["request"]}, {"answer", status}});
  sent();
  EXPECT_FALSE(installed);
  session.end_rank(7, 1, "killed");
  sent();
  ASSERT_TRUE(installed);
  EXPECT_EQ(installed->spec.line, 5);
}

TEST_F(SessionTest, TimeoutsAreHeldFromTheFirstStopThroughStepsToTheLastResume) {
  stop(7, 1);
  stop(7, 2);
  EXPECT_EQ(sent(), (Lines{"hold true 0 0", "hold true 7 0-3"}));
  session.resume({{7, 1}, {7, 2}}, {.how = "next"});
  session.receive(7, 1, {{"event", "step_ended"}});
  stop(7, 2);
  EXPECT_EQ(sent(), Lines{"resume 7 1,2"});
  session.resume({{7, 2}});
  EXPECT_EQ(sent(), (Lines{"resume 7 2", "hold false 0 0", "hold false 7 0-3"}));
}

TEST_F(SessionTest, AnUpdateThatCrossesAResumeMakesNoStop) {
  stop(7, 1);
  session.resume({{7, 1}});
  stop(7, 1, true);
  EXPECT_TRUE(session.stops().empty());
}

TEST_F(SessionTest, ADeathFailsOpenQuestionsAndARespawnUndoesIt) {
  stop(7, 1);
  json answer;
  session.query(client, {{7, 1}}, {{"op", "frames"}},
                [&](auto&, const json& given) { answer = given; });
  session.end_rank(7, 1, "killed by SIGKILL");
  EXPECT_TRUE(heard<Ended>().at(0).was_stopped);
  EXPECT_EQ(answer["error"], "it has ended: killed by SIGKILL");
  EXPECT_TRUE(session.stops().empty());

  session.end_rank(7, 2, "killed by SIGKILL");
  session.add_mesh(mesh(7), RankSet(std::array<Rank, 1>{1}));
  EXPECT_FALSE(session.ended(7, 1));
  EXPECT_TRUE(session.ended(7, 2));
}

TEST_F(SessionTest, ABrokenConditionIsReportedOnceForAllRanks) {
  const BreakpointId id = session.add_breakpoint(client, {.function = "f"}).id;
  for (Rank rank = 0; rank < 4; ++rank)
    session.receive(7, rank,
                    {{"event", "logged"}, {"breakpoint", id}, {"text", "no"}, {"error", true}});
  EXPECT_EQ(heard<Logged>().size(), 1);
}
}  // namespace
}  // namespace viceroy::session
