#pragma once
#include <string>

#include "stacks/cpython.hpp"

namespace viceroy::stacks {
/// An object in a few words, without running any of its code: numbers, strings and small
/// containers as Python writes them, and anything else as "<Type>". It holds no address, so that
/// equal values on two ranks read alike.
std::string short_value(CPython& python, Address object);
}  // namespace viceroy::stacks
