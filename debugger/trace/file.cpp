#include "trace/file.hpp"

#include <zstd.h>

#include <algorithm>
#include <array>
#include <cctype>

namespace viceroy::trace {
namespace {
constexpr std::string_view magic = "\x89VTRACE\n";
constexpr std::size_t block_size = 1 << 20;

struct FileHeader {
  std::array<char, 8> magic;
  std::uint32_t version;
  std::array<char, 20> release;  // Padded with zeros.
};

struct BlockHeader {
  std::uint32_t stored_size;  // Both sizes are 0 in the block that ends the file.
  std::uint32_t raw_size;
  std::uint64_t checksum;
};

template <typename Header>
std::string_view bytes_of(const Header& header) {
  return {reinterpret_cast<const char*>(&header), sizeof header};
}

std::string_view split_off(std::string_view& bytes, std::size_t size) {
  if (bytes.size() < size) throw Unusable("it is cut off: copy it again");
  const std::string_view front = bytes.substr(0, size);
  bytes.remove_prefix(size);
  return front;
}

template <typename Header>
Header split_off(std::string_view& bytes) {
  Header header{};
  split_off(bytes, sizeof header).copy(reinterpret_cast<char*>(&header), sizeof header);
  return header;
}

std::uint64_t checksum_of(std::string_view stored, std::uint32_t raw_size, std::uint64_t previous) {
  return hash(stored, previous + raw_size);
}

void check_version(const FileHeader& header) {
  if (header.version >= 1 && header.version <= format_version) return;
  std::string release;
  for (const char letter : header.release)
    if (std::isgraph(static_cast<unsigned char>(letter))) release += letter;
  throw Unusable("it has trace format " + std::to_string(header.version) +
                 " and this Viceroy reads up to format " + std::to_string(format_version) +
                 ": it needs Viceroy " + release);
}

void check_blocks(std::string_view blocks, std::uint64_t checksum) {
  for (std::size_t index = 0;; ++index) {
    const auto header = split_off<BlockHeader>(blocks);
    const auto damaged = [&](const char* how) {
      return Unusable("it is damaged: block " + std::to_string(index) + " " + how);
    };
    if (header.raw_size > block_size || header.stored_size > ZSTD_compressBound(block_size))
      throw damaged("has an impossible size");
    checksum = checksum_of(split_off(blocks, header.stored_size), header.raw_size, checksum);
    if (checksum != header.checksum) throw damaged("fails its checksum");
    if (header.raw_size != 0) continue;
    if (!blocks.empty()) throw damaged("ends it, yet more follows");
    return;
  }
}
}  // namespace

Writer::Writer(Sink sink, std::string_view release, std::uint32_t version)
    : sink_(std::move(sink)) {
  FileHeader header{.version = version};
  magic.copy(header.magic.data(), header.magic.size());
  release.copy(header.release.data(), header.release.size());
  checksum_ = hash(bytes_of(header));
  sink_(bytes_of(header));
}

void Writer::add(std::uint8_t kind, Fields fields) {
  encode(kind, fields, [this](std::string_view piece) { add_encoded(piece); });
}

void Writer::add_encoded(std::string_view records) {
  while (!records.empty()) {
    pending_ += split_off(records, std::min(records.size(), block_size - pending_.size()));
    if (pending_.size() == block_size) write_block();
  }
}

void Writer::prefer_speed() { level_ = -20; }

void Writer::finish() {
  if (!pending_.empty()) write_block();
  write_block();
}

void Writer::write_block() {
  std::size_t size = 0;
  if (!pending_.empty()) {
    compressed_.resize(ZSTD_compressBound(pending_.size()));
    size = ZSTD_compress(compressed_.data(), compressed_.size(), pending_.data(), pending_.size(),
                         level_);
    if (ZSTD_isError(size)) throw std::runtime_error(ZSTD_getErrorName(size));
  }
  const std::string_view stored(compressed_.data(), size);
  const auto raw_size = static_cast<std::uint32_t>(pending_.size());
  checksum_ = checksum_of(stored, raw_size, checksum_);
  sink_(bytes_of(BlockHeader{static_cast<std::uint32_t>(size), raw_size, checksum_}));
  sink_(stored);
  pending_.clear();
}

Reader::Reader(std::string_view bytes, std::uint64_t largest_record)
    : rest_(bytes), largest_record_(largest_record) {
  if (bytes.empty()) throw Unusable("it is empty");
  if (!magic.starts_with(bytes.substr(0, magic.size())))
    throw Unusable("it does not begin as a .vtrace file does");
  const auto header = split_off<FileHeader>(rest_);
  check_version(header);
  check_blocks(rest_, hash(bytes_of(header)));
}

std::optional<Record> Reader::next() {
  if (!fill()) return std::nullopt;
  std::string first;
  take(first, word_size);
  const std::uint64_t word = read_word(first);
  if (body_size_of(word) > largest_record_)
    throw Unusable("it has a record of " + std::to_string(body_size_of(word)) +
                   " bytes, and the limit on this machine is " + std::to_string(largest_record_));
  Record record{.kind = kind_of(word)};
  take(record.body, body_size_of(word));
  return record;
}

/// Whether any bytes are left to take.
bool Reader::fill() {
  if (taken_ < block_.size()) return true;
  if (rest_.empty()) return false;
  const auto header = split_off<BlockHeader>(rest_);
  const std::string_view stored = split_off(rest_, header.stored_size);
  block_.resize(header.raw_size);
  taken_ = 0;
  if (block_.empty()) return false;
  if (ZSTD_decompress(block_.data(), block_.size(), stored.data(), stored.size()) != block_.size())
    throw Unusable("it is damaged: a block does not decompress to its stated size");
  return true;
}

/// Memory grows with the bytes that are really there, not with the size that was claimed.
void Reader::take(std::string& into, std::uint64_t size) {
  while (into.size() < size) {
    if (!fill()) throw Unusable("it is damaged: its last record is incomplete");
    const std::size_t count = std::min(size - into.size(), block_.size() - taken_);
    into.append(block_, taken_, count);
    taken_ += count;
  }
}
}  // namespace viceroy::trace
