// What takes more ranks than a test can start. tests/python/dap has the rest, on real ranks.
#include "dap/adapter.hpp"

#include <gtest/gtest.h>

#include <condition_variable>
#include <future>
#include <mutex>
#include <nlohmann/json.hpp>

namespace viceroy::dap {
namespace {
constexpr session::MeshId trainers = 5;
constexpr int rank_count = 1000;

struct SilentRanks : session::Link {
  void send(session::MeshId, const session::RankSet& ranks, const Json& command) override {
    if (command["op"] == "query") std::call_once(once, [&] { first_asked.set_value(ranks); });
  }
  void check(session::Breakpoint&) override {}

  std::once_flag once;
  std::promise<session::RankSet> first_asked;
};

class ThousandRanks : public testing::Test {
 protected:
  void SetUp() override {
    session_.add_mesh({trainers, "trainers", "Trainer", {"hosts", "gpus"}, {125, 8}});
    for (int rank = 0; rank < rank_count; ++rank) stop(rank, rank == 777 ? 20 : 10);
  }

  void attach(bool one_thread = false) {
    const auto record = [this](const Json& message) {
      const std::lock_guard lock(mutex_);
      messages_.push_back(message);
      arrived_.notify_all();
    };
    const auto program = [](const std::string&, const Json&) { return Json::object(); };
    adapter_.emplace(session_, record, Options{.program = program, .one_thread = one_thread});
    request("attach");
    request("configurationDone");
  }

  void stop(int rank, int line) {
    session_.receive(trainers, rank,
                     {{"event", "stopped"}, {"reason", "step"}, {"file", "a.py"}, {"line", line}});
  }

  Json wait_for(const std::function<bool(const Json&)>& wanted) {
    std::unique_lock lock(mutex_);
    const auto find = [&] { return std::ranges::find_if(messages_, wanted); };
    if (!arrived_.wait_for(lock, std::chrono::minutes(1),
                           [&] { return find() != messages_.end(); }))
      throw std::runtime_error("the message did not come");
    return *find();
  }

  Json send(const std::string& text, int seq) {
    adapter_->handle(text);
    return wait_for([&](const Json& message) { return message.value("request_seq", -1) == seq; });
  }

  Json request(const std::string& command, const Json& arguments = Json::object()) {
    const Json message{
        {"seq", ++seq_}, {"type", "request"}, {"command", command}, {"arguments", arguments}};
    const Json response = send(message.dump(), seq_);
    EXPECT_EQ(response["success"], true) << response;
    return response["body"];
  }

  std::map<std::string, int> threads() {
    std::map<std::string, int> ids;
    const Json body = request("threads");
    for (const Json& thread : body["threads"]) ids[thread["name"]] = thread["id"];
    return ids;
  }

  /// The rank that is asked, in answer to a request that no rank will answer.
  std::string rank_asked_for(const std::string& command, const Json& arguments) {
    const Json message{
        {"seq", ++seq_}, {"type", "request"}, {"command", command}, {"arguments", arguments}};
    adapter_->handle(message.dump());
    auto asked = ranks_->first_asked.get_future();
    if (asked.wait_for(std::chrono::minutes(1)) == std::future_status::timeout) return "none";
    return asked.get().to_string();
  }

  std::ptrdiff_t count(const std::string& event) {
    request("threads");
    const std::lock_guard lock(mutex_);
    return std::ranges::count_if(
        messages_, [&](const Json& message) { return message.value("event", "") == event; });
  }

  std::shared_ptr<SilentRanks> ranks_ = std::make_shared<SilentRanks>();
  session::Session session_{ranks_};
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<Json> messages_;
  int seq_ = 0;
  std::optional<Adapter> adapter_;
};

const std::string crowd = "trainers hosts=0,gpus=0 (rank 0) and 998 more";
const std::string odd_one = "trainers hosts=97,gpus=1 (rank 777)";

TEST_F(ThousandRanks, AreFourThreadsAndTwoStopsWithTheOddOneInView) {
  attach();
  const auto ids = threads();
  EXPECT_EQ(ids.size(), 4);
  for (const std::string& name : {crowd, odd_one, {"controller"}, {"trainers ranks 0-999"}})
    EXPECT_TRUE(ids.contains(name)) << name;
  EXPECT_EQ(count("stopped"), 2);
  const Json first = wait_for([](const Json& one) { return one.value("event", "") == "stopped"; });
  EXPECT_EQ(first["body"]["threadId"], ids.at(odd_one));
  EXPECT_EQ(first["body"]["preserveFocusHint"], false);
}

TEST_F(ThousandRanks, ALatecomerRenamesItsGroupWithoutStoppingItAgain) {
  session_.resume({{trainers, 5}});
  attach();
  ASSERT_EQ(count("stopped"), 2);
  stop(5, 10);
  request("configurationDone");  // Announces at once.
  EXPECT_TRUE(threads().contains(crowd));
  EXPECT_EQ(count("stopped"), 2);
  ASSERT_EQ(count("thread"), 4 + 1);
  const int whole = threads().at("trainers ranks 0-999");
  adapter_->close();
  const auto is_thread = [](const Json& one) { return one.value("event", "") == "thread"; };
  EXPECT_EQ((*std::find_if(messages_.rbegin(), messages_.rend(), is_thread))["body"]["threadId"],
            whole);
}

TEST_F(ThousandRanks, AStepMovesThoseAtTheSameLine) {
  attach();
  request("next", {{"threadId", threads().at(crowd)}});
  EXPECT_EQ(session_.moving().size(), rank_count - 1);
  EXPECT_TRUE(session_.stop({trainers, 777}));
  EXPECT_EQ(count("continued"), 1);
}

TEST_F(ThousandRanks, ASlowStepLeavesNoExtraThread) {
  attach();
  request("next", {{"threadId", threads().at(crowd)}});
  for (int rank = 1; rank < rank_count; ++rank)
    if (rank != 777) stop(rank, 11);
  request("configurationDone");
  ASSERT_TRUE(threads().contains("trainers hosts=0,gpus=1 (rank 1) and 997 more"));
  stop(0, 11);
  request("configurationDone");
  EXPECT_TRUE(threads().contains(crowd));
  EXPECT_EQ(threads().size(), 4);
}

TEST_F(ThousandRanks, OneRankCanStepAlone) {
  attach();
  request("next", {{"threadId", threads().at(crowd)}, {"singleThread", true}});
  EXPECT_EQ(session_.moving(), (std::vector<session::ThreadId>{{trainers, 0}}));
}

TEST_F(ThousandRanks, ContinueResumesEveryGroup) {
  attach();
  request("continue", {{"threadId", threads().at(odd_one)}});
  EXPECT_TRUE(session_.stops().empty());
}

TEST_F(ThousandRanks, AnyRankCanBeShown) {
  attach();
  const Json groups = request("viceroy/meshes")["meshes"][0]["groups"];
  EXPECT_EQ(groups[0]["label"], "rank 777");
  EXPECT_EQ(groups[1]["label"], "ranks 0-776,778-999");
  request("viceroy/show", {{"threadId", groups[1]["ranks"][500]["threadId"]}});
  EXPECT_TRUE(threads().contains("trainers hosts=62,gpus=4 (rank 500)"));
}

TEST_F(ThousandRanks, EachAtItsOwnLineStillListFewThreads) {
  for (int rank = 0; rank < rank_count; ++rank) stop(rank, rank + 1);
  attach();
  EXPECT_EQ(threads().size(), 2 + 8);
}

TEST_F(ThousandRanks, OneThreadTakesTheGroupsInTurn) {
  attach(/*one_thread=*/true);
  EXPECT_EQ(threads().size(), 1);
  EXPECT_EQ(count("stopped"), 1);
  request("continue", {{"threadId", 1}});
  EXPECT_EQ(session_.stops().size(), 1);
  const Json resumed =
      wait_for([](const Json& one) { return one.value("event", "") == "continued"; });
  wait_for([&](const Json& one) {
    return one.value("event", "") == "stopped" && one["seq"] > resumed["seq"];
  });
  request("continue", {{"threadId", 1}});
  EXPECT_TRUE(session_.stops().empty());
}

TEST_F(ThousandRanks, OneThreadIsItsGroupsLowestRankWhicheverStoppedFirst) {
  session_.resume({{trainers, 0}});
  attach(/*one_thread=*/true);
  ASSERT_EQ(count("stopped"), 1);
  stop(0, 10);
  request("configurationDone");
  EXPECT_EQ(count("stopped"), 2);
  EXPECT_EQ(rank_asked_for("evaluate", {{"expression", "rank"}}), "0");
}

TEST_F(ThousandRanks, OneThreadsFramesAreThoseOfALowerRankThatIsYetToBeAnnounced) {
  session_.resume({{trainers, 0}});
  attach(/*one_thread=*/true);
  ASSERT_EQ(count("stopped"), 1);
  stop(0, 10);
  EXPECT_EQ(rank_asked_for("stackTrace", {{"threadId", 1}}), "0");
}

TEST_F(ThousandRanks, ClosingAnswersWhatSilentRanksHaveNot) {
  attach(/*one_thread=*/true);
  adapter_->handle(
      R"({"seq":99,"type":"request","command":"stackTrace","arguments":{"threadId":1}})");
  adapter_->close();
  const Json last = wait_for([](const Json& one) { return one.value("request_seq", 0) == 99; });
  EXPECT_EQ(last["message"], "the debug session has ended");
  EXPECT_EQ(session_.stops().size(), rank_count);
}

TEST_F(ThousandRanks, TextThatIsNoRequestIsAnswered) {
  attach();
  EXPECT_EQ(send("{", 0)["message"], "the message is not valid JSON");
}
}  // namespace
}  // namespace viceroy::dap
