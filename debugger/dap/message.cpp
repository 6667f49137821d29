#include "dap/message.hpp"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace viceroy::dap {
namespace {
constexpr int max_depth = 64;

bool nests_within(const Json& value, int depth) {
  if (!value.is_structured()) return true;
  return depth > 0 && std::all_of(value.begin(), value.end(), [&](const Json& child) {
           return nests_within(child, depth - 1);
         });
}

/// The protocol's integers have 32 bits.
bool is_integer(const Json& value) {
  return value.is_number_integer() &&
         std::abs(value.get<double>()) <= std::numeric_limits<std::int32_t>::max();
}

/// Null if the field is absent and may be.
const Json* find(const Json& object, const char* name, bool required, const char* kind,
                 bool (*fits)(const Json&)) {
  if (!object.is_object())
    throw std::invalid_argument(std::string("expected an object with \"") + name + "\"");
  const auto found = object.find(name);
  const bool absent = found == object.end() || found->is_null();
  if (absent ? required : !fits(*found))
    throw std::invalid_argument(std::string("\"") + name + "\" must be " + kind);
  return absent ? nullptr : &*found;
}

Json exception_filter(const char* name, const char* label, const char* description, bool on) {
  return {{"filter", name},
          {"label", label},
          {"description", description},
          {"default", on},
          {"supportsCondition", true},
          {"conditionDescription", "An expression, @RANKS, or @RANKS if EXPRESSION"}};
}
}  // namespace

Json parse(std::string_view body) {
  Json message = Json::parse(body, nullptr, /*allow_exceptions=*/false);
  if (message.is_discarded()) throw std::invalid_argument("the message is not valid JSON");
  if (!nests_within(message, max_depth))
    throw std::invalid_argument("the message nests deeper than " + std::to_string(max_depth));
  return message;
}

std::string serialize(const Json& message) {
  return message.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Envelope envelope_of(const Json& message) {
  Envelope envelope;
  if (message.contains("seq") && is_integer(message["seq"])) envelope.seq = message["seq"];
  if (message.contains("command") && message["command"].is_string())
    envelope.command = message["command"];
  return envelope;
}

void check_request(const Json& message) {
  if (text_field(message, "type") != "request")
    throw std::invalid_argument(R"("type" must be "request")");
  integer_field(message, "seq");
  text_field(message, "command");
  object_field(message, "arguments");
}

Json response(const Envelope& request, const Json& body) {
  return {{"type", "response"},
          {"request_seq", request.seq},
          {"command", request.command},
          {"success", true},
          {"body", body.is_null() ? Json::object() : body}};
}

Json error_response(const Envelope& request, const std::string& why) {
  Json message = response(request, nullptr);
  message["success"] = false;
  // "message" is for the client itself, and "error" for its user. A format gives braces a meaning.
  message["message"] = request.cancelled ? "cancelled" : why;
  message["body"]["error"] = {{"id", 1}, {"format", "{why}"}, {"variables", {{"why", why}}}};
  return message;
}

Json event(const std::string& name, const Json& body) {
  return {{"type", "event"}, {"event", name}, {"body", body.is_null() ? Json::object() : body}};
}

Json capabilities(const Json& arguments) {
  if (text_field(arguments, "pathFormat", "path") != "path")
    throw std::invalid_argument(R"("pathFormat" must be "path")");
  Json all;
  for (const char* name :
       {"supportsConfigurationDoneRequest", "supportsFunctionBreakpoints",
        "supportsConditionalBreakpoints", "supportsHitConditionalBreakpoints", "supportsLogPoints",
        "supportsExceptionFilterOptions", "supportsExceptionInfoRequest",
        "supportsEvaluateForHovers", "supportsClipboardContext", "supportsSetVariable",
        "supportsCompletionsRequest", "supportsModulesRequest", "supportsCancelRequest",
        "supportsSingleThreadExecutionRequests", "supportSuspendDebuggee"})
    all[name] = true;
  all["exceptionBreakpointFilters"] = {
      exception_filter("uncaught", "Uncaught Exceptions",
                       "Those that leave an endpoint or the controller's code", true),
      exception_filter("raised", "Raised Exceptions", "Each one, as it first reaches your code",
                       false)};
  return all;
}

std::int64_t integer_field(const Json& object, const char* name,
                           std::optional<std::int64_t> otherwise) {
  const Json* found = find(object, name, !otherwise, "a 32-bit integer", is_integer);
  return found ? found->get<std::int64_t>() : *otherwise;
}

std::string text_field(const Json& object, const char* name, std::optional<std::string> otherwise) {
  const Json* found = find(object, name, !otherwise, "a string",
                           [](const Json& value) { return value.is_string(); });
  return found ? found->get<std::string>() : std::move(*otherwise);
}

bool flag_field(const Json& object, const char* name, bool otherwise) {
  const Json* found = find(object, name, false, "true or false",
                           [](const Json& value) { return value.is_boolean(); });
  return found ? found->get<bool>() : otherwise;
}

const Json& list_field(const Json& object, const char* name) {
  static const Json empty = Json::array();
  const Json* found =
      find(object, name, false, "a list", [](const Json& value) { return value.is_array(); });
  return found ? *found : empty;
}

const Json& object_field(const Json& object, const char* name) {
  static const Json empty = Json::object();
  const Json* found =
      find(object, name, false, "an object", [](const Json& value) { return value.is_object(); });
  return found ? *found : empty;
}
}  // namespace viceroy::dap
