#include <cstdlib>

#include "host/program.hpp"

int main(int argc, char** argv) {
  // Without static destructors, since the thread of a service may still be running.
  std::_Exit(viceroy::host::run_agent({argv + 1, argv + argc}));
}
