#include "actor/node.hpp"

#include <gtest/gtest.h>
#include <poll.h>
#include <sys/socket.h>

#include "actor/throttle.hpp"
#include "os/socket.hpp"

namespace viceroy::actor {
namespace {
using namespace std::chrono_literals;
using wire::Kind;
using wire::Message;
using wire::Outcome;

constexpr wire::Id actor_id = 77;
constexpr wire::Address self{9, 0, 0};

/// A node whose agent hands back what is addressed to it, and drops the rest.
class NodeTest : public testing::Test {
 protected:
  NodeTest() : NodeTest(os::make_socket_pair(SOCK_STREAM)) {}
  explicit NodeTest(std::pair<os::Fd, os::Fd> ends)
      : agent([link = transport::LocalLink(std::move(ends.second))]() mutable {
          pollfd wanted{link.fd(), POLLIN};
          for (std::vector<Message> got; link.receive(got, false); got.clear()) {
            for (Message& message : got) {
              if (message.header.kind == Kind::down) message.header.to = self;
              if (message.header.to == self) link.queue(message);
            }
            wanted.events = link.flush(false) ? POLLIN : POLLIN | POLLOUT;
            ::poll(&wanted, 1, -1);
          }
        }),
        node(std::move(ends.first), self, {}) {}

  Message next(Queue& queue, bool lead = true) {
    const auto deadline = os::Clock::now() + 60s;
    while (!node.wait(queue, deadline, lead) && os::Clock::now() < deadline) {
    }
    return node.pop(queue).value();
  }

  std::shared_ptr<Mailbox> spawn() {
    node.post({{.kind = Kind::spawn, .to = self, .target = actor_id}});
    auto mailbox = node.mailbox(next(*node.events()).header.target);
    next(*mailbox);
    return mailbox;
  }

  static Message call(std::string_view text, shape::Rank ranks = 1) {
    return {.header = {.target = actor_id},
            .route = wire::Route(self.mesh, {}, ranks, shape::Slice::dense({ranks})),
            .body = wire::Body(text)};
  }

  std::jthread agent;
  Node node;
};

TEST_F(NodeTest, ManyCallersEachGetTheirOwnRepliesInOrder) {
  constexpr int callers = 4;
  constexpr int calls = 200;
  const auto mailbox = spawn();
  const std::jthread actor([&] {
    for (int i = 0; i < callers * calls; ++i) {
      const Message message = next(*mailbox);
      node.post(wire::reply_to(message.header, Outcome::value, message.body));
    }
  });
  std::vector<std::jthread> threads;
  threads.reserve(callers);
  for (int caller = 0; caller < callers; ++caller)
    threads.emplace_back([&, caller] {
      for (int i = 0; i < calls; ++i) {
        const std::string text = std::to_string(caller * calls + i);
        const auto inbox = node.request(call(text), false);
        EXPECT_EQ(next(*inbox, caller % 2 == 0).body.text(), text);
        node.close(*inbox);
      }
    });
}

TEST_F(NodeTest, AnActorsEndFailsItsCallsPresentAndFuture) {
  const auto mailbox = spawn();
  const auto running = node.request(call("running"), false);
  next(*mailbox);
  node.end_actor(actor_id, 0, Outcome::failed, wire::Body("why"));
  EXPECT_EQ(next(*running).body.text(), "why");
  EXPECT_EQ(next(*node.request(call("late"), false)).header.outcome, Outcome::failed);
}

TEST_F(NodeTest, ADeathFailsOnlyThatRankAndLosingTheAgentTheRest) {
  const auto inbox = node.request(call("", 3), false);
  node.post({{.kind = Kind::down, .outcome = Outcome::dead}});
  EXPECT_EQ(next(*inbox).header.index, 0U);
  EXPECT_EQ(node.remaining(*inbox), 2U);
  node.disconnect();
  EXPECT_EQ(next(*inbox).header.outcome, Outcome::dead);
  EXPECT_EQ(node.remaining(*inbox), 0U);
  EXPECT_EQ(node.remaining(*node.request(call(""), false)), 0U);
}

TEST_F(NodeTest, AWakerIsToldWhichQueueIsReady) {
  const auto channel = node.open_channel();
  const auto waker = std::make_shared<Waker>();
  ASSERT_TRUE(node.arm(*channel, waker, 5));
  node.post({{.kind = Kind::reply, .to = self, .target = channel->port()}});
  pollfd wanted{waker->fd(), POLLIN};
  ASSERT_EQ(::poll(&wanted, 1, 60'000), 1);
  EXPECT_EQ(waker->take(), std::vector<std::uint64_t>{5});
  EXPECT_FALSE(node.arm(*channel, waker, 6));
}

TEST_F(NodeTest, ASenderIsHeldAtTheWindowUntilTheActorReads) {
  const auto mailbox = spawn();
  Throttle throttle(node);
  const Message message = call(std::string(4 << 20, 'x'));
  std::uint64_t sent = 0;
  for (; !throttle.admit(message); ++sent) {
    ASSERT_LE(sent * message.body.size(), Throttle::window + Throttle::stride);
    node.post(message);
  }
  EXPECT_GE(sent * message.body.size(), Throttle::window);
  const auto fence = throttle.admit(message).value().fence;
  EXPECT_EQ(node.unanswered(*fence), std::vector{self});
  for (; sent > 0; --sent) EXPECT_EQ(next(*mailbox).header.kind, Kind::call);
  ASSERT_TRUE(node.wait(*fence, os::Clock::now() + 60s, false));
  EXPECT_FALSE(throttle.admit(message));
}

TEST_F(NodeTest, AForcedSenderGetsOneMoreStride) {
  spawn();
  Throttle throttle(node);
  const Message message = call(std::string(Throttle::stride / 4, 'x'));
  while (!throttle.admit(message)) node.post(message);
  EXPECT_FALSE(throttle.admit(message, true));
  for (int more = 0; more < 3; ++more) EXPECT_FALSE(throttle.admit(message));
  EXPECT_GE(throttle.admit(message).value().queued, Throttle::window + Throttle::stride);
}

TEST_F(NodeTest, OnlyTheLatestStoppedActorsAreKnownButEveryFailedOne) {
  const auto end = [&](wire::Id actor, Outcome outcome) {
    node.post({{.kind = Kind::spawn, .to = self, .target = actor}});
    while (next(*node.events()).header.kind != Kind::spawn) {
    }
    node.end_actor(actor, 0, outcome, wire::Body("why"));
  };
  const auto ask = [&](wire::Id actor) {
    return node.request({{.target = actor}, wire::Route::to(self)}, false);
  };
  end(1, Outcome::failed);
  for (wire::Id actor = 2; actor <= Node::kept_stopped + 2; ++actor) end(actor, Outcome::stopped);
  ask(2);
  EXPECT_EQ(next(*ask(1)).header.outcome, Outcome::failed);
  EXPECT_EQ(next(*ask(3)).header.outcome, Outcome::stopped);
  EXPECT_NE(node.mailbox(2), nullptr);  // It waits for a spawn.
}
}  // namespace
}  // namespace viceroy::actor
