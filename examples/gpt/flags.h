#pragma once

#include <string>

struct Flags {
  std::string text;
  std::string out = {};
  int ranks = 2;
  int replicas = 1;
  int steps = 1000;
  int seed = 0;
  bool muon = false;
  bool clips = true;
  bool bf16 = false;
  bool small_state = false;
  bool step_in_backward = false;
};

/// Ends the program after `--help`. For a bad flag, it ends it with status 2 and a message, or
/// throws.
Flags parse_flags(int argc, char** argv);
