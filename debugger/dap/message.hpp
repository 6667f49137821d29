#pragma once
#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

/// The envelopes of the protocol, and checked access to what a client wrote in them. Whatever is
/// malformed throws `std::invalid_argument` with the field's name.
namespace viceroy::dap {
using Json = nlohmann::json;

/// What a response repeats of its request.
struct Envelope {
  std::int64_t seq = 0;
  std::string command;
  bool cancelled = false;
};

/// Refuses nesting so deep that copying the value would overflow the stack.
Json parse(std::string_view body);
/// Bytes that are not UTF-8 are replaced.
std::string serialize(const Json& message);

/// As much as can be read, so that even a malformed request can be answered.
Envelope envelope_of(const Json& message);
void check_request(const Json& message);

/// These have no "seq": it is given as they are sent.
Json response(const Envelope& request, const Json& body);
Json error_response(const Envelope& request, const std::string& why);
Json event(const std::string& name, const Json& body);

/// The answer to "initialize", given its arguments.
Json capabilities(const Json& arguments);

/// With no `otherwise`, the field is required. Null counts as absent.
std::int64_t integer_field(const Json& object, const char* name,
                           std::optional<std::int64_t> otherwise = {});
std::string text_field(const Json& object, const char* name,
                       std::optional<std::string> otherwise = {});
bool flag_field(const Json& object, const char* name, bool otherwise = false);
/// Empty if absent.
const Json& list_field(const Json& object, const char* name);
const Json& object_field(const Json& object, const char* name);
}  // namespace viceroy::dap
