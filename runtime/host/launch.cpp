#include "host/launch.hpp"

#include <algorithm>

namespace viceroy::host {
namespace {
std::vector<std::string> strings_of(const wire::Message& request, std::size_t index) {
  const auto part = request.body.parts().at(index);
  std::vector<std::string> strings;
  for (std::string_view rest(part.data(), part.size()); rest.find('\0') != std::string_view::npos;
       rest.remove_prefix(strings.back().size() + 1))
    strings.emplace_back(rest.substr(0, rest.find('\0')));
  return strings;
}

void apply(std::string change, std::vector<std::string>& environment) {
  if (change == "-i") return environment.clear();
  const std::string name = change.substr(0, change.find('=')) + "=";
  const bool sets = change.starts_with(name);
  std::erase_if(environment, [&](const std::string& entry) {
    if (!entry.starts_with(name)) return false;
    if (name == "PYTHONPATH=") change += ":" + entry.substr(name.size());  // It finds Viceroy.
    return true;
  });
  if (sets) environment.push_back(change);
}
}  // namespace

Launch read_launch(const wire::Message& request) {
  return {request.extent,
          {strings_of(request, 1).at(0), strings_of(request, 2), strings_of(request, 3)},
          std::string(request.body.text())};
}

void move_launch(Launch& launch, const wire::Message& request, const std::string& python) {
  os::Command& command = launch.command;
  const std::string theirs = strings_of(request, 4).at(0);
  if (command.program == theirs) command.program = python;
  std::ranges::replace(command.arguments, theirs, python);
  command.environment = os::environment();
  for (const std::string& change : strings_of(request, 5)) apply(change, command.environment);
  launch.zygote_key += " moved";
  launch.moved = true;
}
}  // namespace viceroy::host
