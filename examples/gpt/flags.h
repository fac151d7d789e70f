#pragma once

#include <string>

struct Flags {
  std::string text;
  std::string out = {};
  int ranks = 2;
  int steps = 1000;
  int seed = 0;
  bool help = false;
};

/// Throws `std::invalid_argument` with a sentence for the user.
Flags parse_flags(int argc, char** argv);

const char* usage();
