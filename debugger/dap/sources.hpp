#pragma once
#include "dap/context.hpp"

namespace viceroy::dap {
/// Translates between the client's sources and the file names that code has on the ranks. A file
/// that the client cannot open, such as a cell or one on another host, is served by reference.
class Sources {
 public:
  explicit Sources(Context& context) : context_(context) {}

  std::string file_of(const Json& source);
  /// `thread` is running the file, and so can give its text.
  Json describe(const std::string& file, const std::string& label, const session::ThreadId& thread);
  void serve(Ticket ticket, const Json& arguments);

 private:
  struct Served {
    std::string file;
    session::ThreadId holder;
  };

  Context& context_;
  std::vector<Served> served_;                // By reference, less one.
  std::map<std::string, std::string> cells_;  // The editor's address of a cell, by its file name.
};
}  // namespace viceroy::dap
