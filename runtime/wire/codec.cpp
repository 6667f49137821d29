#include "wire/codec.hpp"

#include <bit>
#include <type_traits>

namespace viceroy::wire {
namespace {
static_assert(std::endian::native == std::endian::little);
static_assert(std::has_unique_object_representations_v<Header> && sizeof(Header) == 80);

template <typename Wire, typename Value>
void put(std::string& bytes, const Value& value) {
  const auto converted = static_cast<Wire>(value);
  bytes.append(reinterpret_cast<const char*>(&converted), sizeof converted);
}

template <typename Wire, typename List>
void put_list(std::string& bytes, const List& list) {
  put<std::uint32_t>(bytes, list.size());
  for (const auto item : list) put<Wire>(bytes, item);
}

void put_text(std::string& bytes, const std::string& text) {
  put<std::uint32_t>(bytes, text.size());
  bytes += text;
}

void put_slice(std::string& bytes, const shape::Slice& slice) {
  put<std::uint32_t>(bytes, slice.offset());
  put_list<std::uint32_t>(bytes, slice.sizes());
  put_list<std::uint32_t>(bytes, slice.strides());
}

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}
  bool done() const { return rest_.empty(); }

  template <typename Wire>
  Wire get() {
    Wire value;
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  template <typename Wire, typename Value>
  std::vector<Value> get_list() {
    Reader items(take(get<std::uint32_t>() * sizeof(Wire)));
    std::vector<Value> list;
    while (!items.done()) list.push_back(items.get<Wire>());
    return list;
  }

  std::string_view get_text() { return take(get<std::uint32_t>()); }

  shape::Slice get_slice() {
    return {get<std::uint32_t>(), get_list<std::uint32_t, shape::Rank>(),
            get_list<std::uint32_t, shape::Rank>()};
  }

 private:
  std::string_view take(std::size_t count) {
    if (count > rest_.size()) throw Malformed("a message is cut short");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
};
}  // namespace

void encode(const Message& message, std::string& bytes) {
  const std::size_t start = bytes.size();
  put<Header>(bytes, message.header);
  put<std::uint8_t>(bytes, message.route.has_value());
  if (message.route) {
    put<Id>(bytes, message.route->mesh());
    put_slice(bytes, message.route->hosts());
    put<std::uint32_t>(bytes, message.route->per_host());
    put_slice(bytes, message.route->ranks());
  }
  put_text(bytes, message.name);
  put_text(bytes, message.extent);
  put_list<std::uint64_t>(bytes, message.body.sizes());
  if (bytes.size() - start > largest_envelope) {
    bytes.resize(start);
    throw std::length_error("a message cannot hold more than 8 million buffers");
  }
}

Envelope decode(std::string_view bytes) try {
  if (const int version = Reader(bytes).get<std::uint8_t>(); version != Header::current_version)
    throw Malformed("the peer speaks protocol version " + std::to_string(version) +
                    ", and this Viceroy version " + std::to_string(Header::current_version));
  Reader reader(bytes);
  Message message{.header = reader.get<Header>()};
  const auto has_route = reader.get<std::uint8_t>();
  if (message.header.kind > Kind::last || message.header.outcome > Outcome::last || has_route > 1)
    throw Malformed("a message is of no known kind");
  if (has_route != 0)
    message.route = Route{reader.get<Id>(), reader.get_slice(), reader.get<std::uint32_t>(),
                          reader.get_slice()};
  message.name = reader.get_text();
  message.extent = reader.get_text();
  auto sizes = reader.get_list<std::uint64_t, std::uint64_t>();
  Body::block_size(sizes);
  if (!reader.done()) throw Malformed("a message has bytes after its end");
  return {std::move(message), std::move(sizes)};
} catch (const std::logic_error& error) {
  throw Malformed(error.what());
}
}  // namespace viceroy::wire
