#include <cstdint>
#include <string>
#include <string_view>

#include "trace/file.hpp"

namespace {
using namespace viceroy::trace;

void read_all(std::string_view bytes) {
  try {
    Reader reader(bytes, 16 << 20);
    while (const auto record = reader.next()) split_fields(record->body);
  } catch (const Unusable&) {  // NOLINT(bugprone-empty-catch): refusal is a right answer.
  }
}
}  // namespace

extern "C" int LLVMFuzzerTestOneInput(  // NOLINT(readability-identifier-naming)
    const std::uint8_t* data, std::size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  read_all(input);

  // A fuzzer cannot guess checksums, so the input also stands as the records of a sound file.
  std::string file;
  Writer writer([&](std::string_view bytes) { file += bytes; }, "fuzz");
  writer.add_encoded(input);
  writer.finish();
  read_all(file);
  return 0;
}
