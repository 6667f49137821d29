#include "transport/local_link.hpp"

#include <gtest/gtest.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <random>
#include <thread>

#include "os/socket.hpp"
#include "wire/codec.hpp"

namespace viceroy::transport {
namespace {
using wire::Message;

/// Bodies on both sides of the size that is sent as a file.
std::vector<Message> assorted() {
  std::mt19937 random(3);
  std::vector<Message> messages;
  for (std::uint32_t i = 0; i < 120; ++i) {
    const std::size_t size = i % 3 == 0 ? random() % (2 * wire::Body::largest_inline) : i - 1;
    messages.push_back({.header = {.index = i},
                        .body = wire::Body(std::string(size, static_cast<char>('a' + i % 26)))});
  }
  return messages;
}

bool readable(int fd) {
  pollfd wanted{fd, POLLIN};
  return ::poll(&wanted, 1, 60'000) == 1;
}

void expect_same(const std::vector<Message>& got, const std::vector<Message>& sent) {
  ASSERT_EQ(got.size(), sent.size());
  for (std::size_t i = 0; i < sent.size(); ++i) {
    EXPECT_EQ(got[i].header.index, i);
    EXPECT_TRUE(got[i].body.text() == sent[i].body.text()) << i;
  }
}

TEST(LocalLink, DeliversInOrderAndThenTellsOfTheClose) {
  auto [near, far] = os::make_socket_pair(SOCK_STREAM);
  std::jthread writer([socket = std::move(near)]() mutable {
    LocalLink link(std::move(socket));
    for (const Message& message : assorted()) link.queue(message);
    link.flush(true);
  });
  LocalLink link(std::move(far));
  std::vector<Message> got;
  while (readable(link.fd()) && link.receive(got, false)) {
  }
  expect_same(got, assorted());
}

TEST(LocalLink, RefusesGarbage) {
  auto [near, far] = os::make_socket_pair(SOCK_STREAM);
  near.write_all("GET / HTTP/1.1\r\n");
  std::vector<Message> got;
  EXPECT_THROW(LocalLink(std::move(far)).receive(got, true), wire::Malformed);
}
}  // namespace
}  // namespace viceroy::transport
