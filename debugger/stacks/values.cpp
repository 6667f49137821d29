#include "stacks/values.hpp"

#include <format>

namespace viceroy::stacks {
namespace {
constexpr long most_characters = 60;
constexpr long most_elements = 6;
constexpr int deepest = 2;

std::string quoted(const std::string& text, bool cut) {
  std::string result = "'";
  for (const char letter : text) {
    if (letter == '\n') {
      result += "\\n";
    } else if (static_cast<unsigned char>(letter) < ' ' || letter == '\x7f') {
      result += std::format("\\x{:02x}", static_cast<int>(letter));
    } else {
      if (letter == '\'' || letter == '\\') result += '\\';
      result += letter;
    }
  }
  return result + (cut ? "'..." : "'");
}

std::string write(CPython& python, Address object, int depth);

std::string write_contents(CPython& python, Address object, const std::string& type, int depth) {
  std::string text;
  const auto add = [&](const std::string& part) { text += text.empty() ? part : ", " + part; };
  if (type == "dict") {
    for (const auto& [key, value] : python.items(object, most_elements))
      add(write(python, key, depth) + ": " + write(python, value, depth));
  } else {
    for (const Address element : python.elements(object, most_elements))
      add(write(python, element, depth));
  }
  const long length = python.length(object);
  if (length > most_elements) add(std::format("... {} more", length - most_elements));
  if (type == "tuple") return "(" + text + (length == 1 ? ",)" : ")");
  return type == "list" ? "[" + text + "]" : "{" + text + "}";
}

std::string write(CPython& python, Address object, int depth) {
  const std::string type = python.type_name(object);
  if (type == "NoneType") return "None";
  if (type == "bool") return python.integer(object) == 0 ? "False" : "True";
  if (type == "int") {
    const auto value = python.integer(object);
    return value ? std::to_string(*value) : "<int of over 63 bits>";
  }
  if (type == "float") {
    const std::string digits = std::format("{}", python.real(object));
    if (digits == "-nan") return "nan";
    return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
  }
  if (type == "str")
    return quoted(python.text(object, most_characters), python.length(object) > most_characters);

  const bool listed = type == "tuple" || type == "list" || type == "dict";
  if (listed && depth < deepest) {
    std::string text = write_contents(python, object, type, depth + 1);
    if (text.size() <= 2 * most_characters) return text;
  }
  if (listed || type == "bytes" || type == "set" || type == "frozenset")
    return std::format("<{} of {}>", type, python.length(object));
  return "<" + type + ">";
}
}  // namespace

std::string short_value(CPython& python, Address object) {
  try {
    return write(python, object, 0);
  } catch (const Unreadable&) {
    return "<changing>";
  }
}
}  // namespace viceroy::stacks
